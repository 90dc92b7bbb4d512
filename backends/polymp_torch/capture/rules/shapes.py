"""Rules for casts, views and indexing."""

from __future__ import annotations

import sys
from typing import Any

from polymp.porting.capture.emitter import NoRule
from polymp.porting.capture.graph import Variable
from polymp.porting.capture.refusals import ON_VALUES, NotPortable
from polymp_torch.capture.emitter import Emitter
from polymp_torch.capture.rules.table import rename, rule

rename(swapaxes="transpose", swapdims="transpose")


@rule("alias clone contiguous lift_fresh positive resolve_conj resolve_neg view_of")
def unchanged(emit: Emitter, x: Variable, *_: Any) -> Variable:
    return x


@rule("to _to_copy type_as convert_element_type")
def cast(emit: Emitter, x: Variable, *_: Any) -> Variable:
    return emit.cast(x, emit.result.dtype)


@rule("view reshape _unsafe_view _reshape_alias view_as reshape_as unflatten ravel")
def reshape(emit: Emitter, x: Variable, *others: Any) -> Variable:
    if others and isinstance(others[0], str):
        raise NotPortable("A view of a tensor's bits as another dtype")
    return reshaped(emit, x, emit.result.shape)


def reshaped(emit: Emitter, x: Variable, shape: tuple[Any, ...]) -> Variable:
    """Leave the first size that changes to be inferred.

    Where features become heads or the reverse, that is the size which tensor parallel divides.
    """
    if x.shape == shape:
        return x
    changed = [d for d, n in enumerate(shape) if x.shape[: d + 1] != shape[: d + 1] and n != 1]
    inferred = changed[:1] if 0 not in shape else []
    sizes = [-1 if dim in inferred else size for dim, size in enumerate(shape)]
    return emit.reshape(x, sizes, into=Variable(shape, x.dtype))


@rule("squeeze")
def squeeze(emit: Emitter, x: Variable, dim: Any = None) -> Variable:
    if isinstance(dim, int) and x.ndim:
        return emit.squeeze(x, dim)
    return reshaped(emit, x, emit.result.shape)


@rule("flatten")
def flatten(emit: Emitter, x: Variable, *_: Any) -> Variable:
    is_trivial = x.ndim <= 1 or x.shape == emit.result.shape
    return reshaped(emit, x, emit.result.shape) if is_trivial else emit.alike("flatten")


@rule("expand expand_as broadcast_to")
def expand(emit: Emitter, x: Variable, *_: Any) -> Variable:
    return expanded(emit, x, emit.result.shape)


def expanded(emit: Emitter, x: Variable, shape: tuple[Any, ...]) -> Variable:
    if x.shape == shape:
        return x
    before = (None,) * (len(shape) - x.ndim) + x.shape
    sizes = [-1 if old == new else new for old, new in zip(before, shape, strict=True)]
    return emit.expand(x, sizes, into=Variable(shape, x.dtype))


@rule("broadcast_in_dim")
def broadcast_in_dim(emit: Emitter, x: Variable, shape: Any, dims: Any) -> Variable:
    kept = dict(zip(dims, x.shape, strict=True))
    return expanded(
        emit, reshaped(emit, x, tuple(kept.get(d, 1) for d in range(len(shape)))), shape
    )


@rule("copy")
def copy(emit: Emitter, x: Variable, source: Variable, *_: Any) -> Variable:
    return expanded(emit, emit.cast(source, x.dtype), x.shape)


@rule("t mT")
def transpose_matrix(emit: Emitter, x: Variable) -> Variable:
    return emit.transpose(x, -2, -1) if x.ndim > 1 else x


@rule("numpy_T")
def reverse_dims(emit: Emitter, x: Variable) -> Variable:
    return emit.permute(x, list(reversed(range(x.ndim))))


@rule("slice")
def slice_of(emit: Emitter, x: Variable, dim: int, start: Any, end: Any, step: Any) -> Variable:
    end = None if end in (sys.maxsize, x.shape[dim]) else end
    if start in (None, 0) and end is None and step == 1:
        return x
    return emit.slice(x, dim, None if start == 0 else start, end, step)


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def split(emit: Emitter, x: Variable, sizes: Any, dim: int) -> Any:
    return emit.split(x, sizes, dim, into=emit.result)


@rule("unbind")
def unbind(emit: Emitter, x: Variable, dim: int) -> Any:
    return tuple(emit.select(x, dim, index) for index in range(len(emit.result)))


@rule("cat concat concatenate")
def cat(emit: Emitter, tensors: Any, dim: int) -> Variable:
    filled = [emit.cast(x, emit.result.dtype) for x in tensors if 0 not in x.shape]
    if not filled:
        return emit.zeros(emit.result.shape, emit.result.dtype)
    return filled[0] if len(filled) == 1 else emit.cat(filled, dim)


@rule("stack")
def stack(emit: Emitter, tensors: Any, dim: int) -> Variable:
    return emit.stack([emit.cast(x, emit.result.dtype) for x in tensors], dim)


@rule("index _unsafe_index")
def index(emit: Emitter, x: Variable, indices: Any) -> Variable:
    if any(each is not None and each.dtype in ("bool", "uint8") for each in indices):
        raise NotPortable("Indexing with a boolean mask", ON_VALUES)
    return emit.index(x, indices)


@rule("index_put _unsafe_index_put")
def index_put(emit: Emitter, x: Variable, indices: Any, values: Variable, add: bool) -> Variable:
    masks = [each for each in indices if each is not None and each.dtype == "bool"]
    if not masks:
        return emit.index_put(x, indices, values, add)
    if sum(each is not None for each in indices) > 1 or any(size != 1 for size in values.shape):
        raise NotPortable("Assigning several values through a boolean mask", ON_VALUES)
    before = indices.index(masks[0])
    shape = (*masks[0].shape, *[1] * (x.ndim - before - masks[0].ndim))
    values = reshaped(emit, values, ())
    return emit.where(reshaped(emit, masks[0], shape), emit.add(x, values) if add else values, x)


@rule("repeat_interleave")
def repeat_interleave(emit: Emitter, x: Variable, repeats: Any = None, *_: Any) -> Variable:
    if "dim" not in emit.arguments or isinstance(repeats, Variable):
        raise NoRule
    return emit.repeat_interleave(x, repeats, emit.arguments["dim"])


@rule("pad constant_pad_nd")
def pad(emit: Emitter, x: Variable, amounts: Any, *_: Any) -> Variable:
    if all(amount == 0 for amount in amounts):
        return x
    return emit.pad(
        x, amounts, emit.arguments.get("mode", "constant"), emit.arguments["value"] or 0
    )


@rule("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(emit: Emitter, x: Variable, amounts: Any) -> Variable:
    return emit.pad(x, amounts, "reflect")


@rule("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(emit: Emitter, x: Variable, amounts: Any) -> Variable:
    return emit.pad(x, amounts, "replicate")
