"""Keeping the replicas of a model equal."""

from __future__ import annotations

import hashlib
import itertools
import math
import zlib
from collections.abc import Mapping, Sequence

from polymp.distributed.mesh import Mesh
from polymp.distributed.messages import all_gather_json
from polymp.errors import SetupError
from polymp.interfaces.all_reduce import DEFAULT_BUCKET_BYTES
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module, Shape, Tensor
from polymp.native import walking
from polymp.native.arrays import form_of, is_floating, numel
from polymp.native.buckets import Bucket, plan_buckets
from polymp.registry import backend


def fingerprint(value: object) -> int:
    """Hash a value's `repr`. Unlike `hash`, this gives the same number in every process."""
    return zlib.crc32(repr(value).encode())


def check_same_model(
    model: Module, group: Collectives, whole_shapes: Mapping[int, Shape] | None = None
) -> None:
    """Raise on every rank if the ranks' models differ, naming the first layer or tensor at odds.

    `whole_shapes` has those of the sharded parameters, by their `id`.
    """
    if group.size == 1:
        return
    requires_grad, dtype = backend().autograd.requires_grad, backend().tensors.dtype
    parts = [
        f"{name or 'the model'}, a {type(layer).__name__}" for name, layer in walking.walk(model)
    ]
    for slot in walking.slots(model):
        if slot.persistent:  # the others may be caches, which depend on a rank's batches
            shape = tuple((whole_shapes or {}).get(id(slot.tensor), slot.tensor.shape))
            frozen = ", frozen" if slot.is_parameter and not requires_grad(slot.tensor) else ""
            parts.append(f"{slot.name} of shape {shape} in {dtype(slot.tensor)}{frozen}")
    if len(set(all_gather_json(fingerprint(parts), group))) == 1:
        return
    first, *others = all_gather_json(parts, group)
    for rank, other_parts in enumerate(others, 1):
        for part, other_part in itertools.zip_longest(first, other_parts, fillvalue="nothing"):
            if part != other_part:
                raise SetupError(
                    f"The ranks hold different models: where rank 0 has {part}, rank {rank} has "
                    f"{other_part}."
                )


def check_same_parameters(parameters: Sequence[Tensor], group: Collectives) -> None:
    """Raise on every rank if the ranks' lists of parameters differ in anything but values."""
    if group.size == 1:
        return
    dtype, requires_grad = backend().tensors.dtype, backend().autograd.requires_grad
    layout = [
        (tuple(parameter.shape), dtype(parameter), requires_grad(parameter))
        for parameter in parameters
    ]
    summaries = all_gather_json([len(layout), fingerprint(layout)], group)
    for rank, summary in enumerate(summaries):
        if summary != summaries[0]:
            raise SetupError(
                f"The ranks hold different models: rank 0 has {summaries[0][0]} parameters and "
                f"rank {rank} has {summary[0]}, and their shapes, dtypes or frozen flags differ."
            )


def copy_from_first_rank(parameters: Sequence[Tensor], group: Collectives) -> None:
    """Broadcast parameters from the group's first rank, after checking that the layouts match."""
    if group.size == 1:
        return
    check_same_parameters(parameters, group)
    for bucket in plan_buckets(filter(numel, parameters), DEFAULT_BUCKET_BYTES // 8):
        bucket.unpack_(group.broadcast(bucket.pack()))


def check_parallel_layers(model: Module, mesh: Mesh) -> None:
    """Refuse a model that is not split over the mesh's tensor ranks."""
    parameters = walking.parameter_slots(model)
    groups = {slot.split.group: slot.name for slot in parameters if slot.split}
    if mesh.tp_size > 1 and not groups:
        raise SetupError(
            f"tp is {mesh.tp_size}, but the model has no parallel layer. Build it from polymp.nn's "
            "parallel layers, or split it with polymp.parallelize."
        )
    for group, name in groups.items():
        if group is not mesh.tp_group and max(group.size, mesh.tp_size) > 1:
            raise SetupError(
                f"{name} is split over other ranks than the mesh's tensor group. Call polymp.init "
                "before building the model."
            )


def align_parameters(parameters: Sequence[walking.Slot], mesh: Mesh) -> None:
    """Give each weight, on every rank that holds it, the value on the first such rank."""
    copy_from_first_rank([slot.tensor for slot in parameters], mesh.dp_group)
    copy_from_first_rank([slot.tensor for slot in parameters], mesh.pp_group)
    copy_from_first_rank([slot.tensor for slot in parameters if not slot.split], mesh.tp_group)


def floating_buffers(model: Module) -> list[Tensor]:
    return [slot.tensor for slot in _floating_slots(model)]


def common_buffers(model: Module, group: Collectives) -> list[Tensor]:
    """List the floating buffers, less the caches that only some ranks have in one shape."""
    own = {
        f"{slot.name} {form_of(slot.tensor)[:2]}": slot.tensor for slot in _floating_slots(model)
    }
    if len(set(all_gather_json(fingerprint([*own]), group))) == 1:
        return list(own.values())
    first, *others = all_gather_json([*own], group)
    return [own[form] for form in first if all(form in other for other in others)]


def _floating_slots(model: Module) -> list[walking.Slot]:
    found, is_dense = walking.slots(model, parameters=False), backend().tensors.is_dense
    return [
        slot
        for slot in walking.distinct(found)
        if is_floating(slot.tensor) and numel(slot.tensor) and is_dense(slot.tensor)
    ]


def checksum(buffers: Sequence[Tensor]) -> int | None:
    """Hash the buffers' bytes, or return None if the host cannot read one without a copy."""
    tensors, digest = backend().tensors, hashlib.blake2b(digest_size=8)
    for buffer in buffers:
        if not tensors.is_contiguous(buffer) or (values := tensors.host_view(buffer)) is None:
            return None
        digest.update(values.view("u1").data)
    return int.from_bytes(digest.digest(), "little")


def average_buffers(buffers: Sequence[Tensor], group: Collectives) -> None:
    """Average buffers over the group in one all-reduce. Values that agree keep every bit."""
    if group.size == 1 or not buffers:
        return
    tensors, kernels = backend().tensors, backend().kernels
    bucket = Bucket(buffers, "float64")
    flat = bucket.pack()
    # Equal float32 values sum exactly in float64. To the same end, a float64 value travels in two
    # parts: its rounding to float32, and the remainder.
    if any(tensors.dtype(buffer) == "float64" for buffer in buffers):
        high = tensors.cast(tensors.cast(flat, "float32"), "float64")
        high = kernels.where(kernels.elementwise("abs", high) < math.inf, high, bucket.allocate())
        parts = group.all_reduce(kernels.concat([high, flat - high], 0))
    else:
        parts = group.all_reduce(flat)
    # Dividing by a Python number would multiply by its reciprocal, which is not exact.
    parts = parts / tensors.full([1], group.size, "float64", bucket.device)
    if parts.shape[0] > bucket.size:
        parts = parts[: bucket.size] + parts[bucket.size :]
    bucket.unpack_(parts)
