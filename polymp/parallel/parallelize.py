"""Splitting the linear layers of an existing model."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar, cast, get_args

from polymp import nn, ops
from polymp.distributed.mesh import current_mesh
from polymp.distributed.tensor_parallel import sums_gradient_over_sequence_ranks
from polymp.errors import SetupError, check_choice
from polymp.interfaces.modules import PortableLayer
from polymp.interfaces.tensor_parallel import Split
from polymp.interfaces.types import Module, Tensor
from polymp.native import deferring, placeholders, selecting, walking
from polymp.native.arrays import tensor, to_numpy
from polymp.native.patching import Patches, is_wrapped, wrap_for_good
from polymp.native.placeholders import Placeholder
from polymp.native.roles import is_conv1d
from polymp.native.splits import check_divisible, even_split, local_shape, local_shard
from polymp.parallel import plan_check
from polymp.registry import backend

Style: TypeAlias = Literal[
    "column", "column_gather", "column_halves", "column_thirds", "row", "row_split", "sequence"
]
_Model = TypeVar("_Model", bound=Module)
_PACKED_PARTS = {"column_halves": 2, "column_thirds": 3}


def parallelize(model: _Model, plan: Mapping[str, Style]) -> _Model:
    """Split a model's linear layers over the mesh's tensor ranks, in place. It is collective.

    Parameters keep their names, their layout and their identity, and start from the first tensor
    rank's values. The model's first call, or a trainer's first step, raises `SetupError` if the
    plan changes its results.

    Args:
        model: A native or polymp model. It is also what this returns.
        plan: Maps patterns for layer names to styles. "column" and "row" make
            `ColumnParallelLinear` and `RowParallelLinear`; "column_gather" gathers the output, and
            "row_split" splits a whole input. "column_halves" and "column_thirds" are for a weight
            that packs several, such as a gate and its values: each rank gets its features of each.
            Under sequence parallel, "sequence" names the blocks that work on split positions: a
            block's first argument is split on the way in, and its result is gathered.

    Raises:
        SetupError: A pattern matches nothing, or a layer is no plain linear, has a hook or a tied
            weight, or cannot be split evenly. The model is then unchanged.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4))
        >>> polymp.parallelize(model, {"0": "column", "2": "row"}) is model
        True
    """
    walking.check_module(model)
    mesh = current_mesh()
    styles = _styles(model, plan)
    named = dict(walking.walk(model))
    blocks = [name for name, style in styles.items() if style == "sequence"]
    if mesh.sequence_parallel and not blocks:
        raise SetupError('The mesh is sequence parallel, but the plan has no "sequence" block.')
    if nested := [name for name in blocks if _is_inside(name, blocks)]:
        raise SetupError(f'{nested[0]} is a "sequence" block inside another.')
    uses = Counter(id(slot.tensor) for slot in walking.slots(model))
    linears = {name: style for name, style in styles.items() if style != "sequence"}
    splits = {name: _splits(name, named[name], style, uses) for name, style in linears.items()}
    if mesh.tp_size == 1:
        return model
    deferring.move_filled_(model, mesh.device)
    for name, style in linears.items():
        in_block = mesh.sequence_parallel and _is_inside(name, blocks)
        parent, _, key = name.rpartition(".")
        setattr(named[parent], key, _parallel_linear(named[name], style, splits[name], in_block))
    for name in blocks if mesh.sequence_parallel else ():
        patches = Patches(named[name], _sum_gradients_over_positions)
        wrap_for_good(named[name], functools.partial(_run_on_positions, patches))
    plan_check.check_at_first_call(model)
    return model


def _styles(model: Module, plan: Mapping[str, Style]) -> dict[str, Style]:
    if not plan:
        raise SetupError("The plan is empty; it must map name patterns to styles.")
    styles: dict[str, Style] = {}
    for pattern, style in plan.items():
        check_choice(f"The style of {pattern!r}", style, get_args(Style))
        for name, layer in selecting.select(model, pattern, "plan").items():
            for part in _parts_to_split(name, layer, style):
                if styles.setdefault(part, style) != style:
                    raise SetupError(f"The plan makes {name} both {styles[part]!r} and {style!r}.")
    return styles


def _parts_to_split(name: str, layer: Module, style: Style) -> list[str]:
    """The layer itself or, if it has an adapter, its linear and the matrix on the split side."""
    if "_adapted" not in backend().modules.children(layer) or style == "sequence":
        return [name]
    return [f"{name}._adapted", f"{name}.lora_{'B' if style.startswith('column') else 'A'}"]


def _is_inside(name: str, blocks: list[str]) -> bool:
    return any(name.startswith(f"{block}.") for block in blocks)


def _is_transposed(layer: Module) -> bool:
    from polymp.nn.lora import is_transposed  # importing it binds the backend

    return is_transposed(layer)


def _splits(name: str, layer: Any, style: Style, uses: Counter[int]) -> dict[str, Split]:
    linears = nn.Linear, nn.TransposedLinear, backend().modules.linear
    if type(layer) not in linears and not is_conv1d(layer):
        raise SetupError(f"The plan splits {name}, a {type(layer).__name__}, not a plain Linear.")
    has_own_forward = is_wrapped(layer) and not deferring.unfilled(layer)  # which guards it
    has_hooks = any(backend().modules.hook_tables(layer).values())
    if (has_hooks or has_own_forward) and current_mesh().tp_size > 1:
        raise SetupError(
            f"{name} has a hook or a replaced forward, which would see only one rank's shard once "
            "it is split. Put that on a layer around it, or add it after the split."
        )
    if uses[id(layer.weight)] > 1:
        raise SetupError(f"The plan splits {name}, whose weight is tied to another layer's.")
    group, by_output = current_mesh().tp_group, style.startswith("column")
    dim = int(by_output == _is_transposed(layer))
    features = "output features" if by_output else "input features"
    if (parts := _PACKED_PARTS.get(style, 1)) > 1:
        sizes = {f"{features} in each of {parts} parts": layer.weight.shape[dim] // parts}
        check_divisible(name, sizes, group.size)
    splits = {"weight": even_split(name, features, layer.weight.shape[dim], dim, group)}
    if by_output and layer.bias is not None:
        splits["bias"] = even_split(name, features, layer.bias.shape[0], 0, group)
    return splits


def _parallel_linear(layer: Any, style: Style, splits: dict[str, Split], in_block: bool) -> Module:
    tensors, mesh = backend().tensors, current_mesh()
    sizes = tuple(layer.weight.shape)[:: 1 if _is_transposed(layer) else -1]
    with mesh.random.without_initial_weights():
        parallel: Any = (
            nn.ColumnParallelLinear(*sizes, gather_output=style == "column_gather")
            if style.startswith("column")
            else nn.RowParallelLinear(*sizes, split_input=style == "row_split")
        )
    parallel.sequence_parallel, parallel.transposed = in_block, _is_transposed(layer)
    parallel.transposed_everywhere = isinstance(layer, nn.TransposedLinear) or is_conv1d(layer)
    parallel.packed_parts, parallel.is_planned = _PACKED_PARTS.get(style, 1), True
    parallel.splits, parallel.training = splits, layer.training
    parallel.weight, parallel.bias = layer.weight, layer.bias
    for key, own in backend().modules.parameters(layer).items():
        if own is not None:
            tensors.set_storage_(own, _own_part(own, splits.get(key)))
    deferring.guard(parallel)
    result: Module = parallel
    return result


def _own_part(whole: Tensor, split: Split | None) -> Tensor:
    tensors, mesh = backend().tensors, current_mesh()
    dtype, shape = tensors.dtype(whole), tuple(whole.shape)
    if (memory := placeholders.of(whole)) is None:
        return tensor(local_shard(to_numpy(mesh.tp_group.broadcast(whole)), split), dtype)
    make = memory.make
    part = placeholders.float32(
        local_shape(shape, split), lambda: local_shard(make().reshape(shape), split)
    )
    cast(Placeholder, placeholders.of(part)).random_states = memory.random_states
    return part


def _run_on_positions(
    patches: Patches, forward: Callable[..., Tensor], /, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if plan_check.is_undivided.get():
        return forward(x, *args, **kwargs)
    with patches:
        return ops.gather_sequence(forward(ops.split_sequence(x), *args, **kwargs))


def _sum_gradients_over_positions(patches: Patches) -> None:
    """In a "sequence" block each rank sees some positions, and so a part of each gradient."""
    group = current_mesh().tp_group
    summed = functools.partial(
        sums_gradient_over_sequence_ranks, group=group, sequence_parallel=True
    )
    for layer in walking.distinct_layers(patches.model):
        if not (isinstance(layer, PortableLayer) and layer.sequence_parallel):
            patches.convert_parameters(layer, summed)
