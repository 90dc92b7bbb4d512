"""Splitting a transformers model over the tensor ranks, by the plan that comes with it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from polymp.distributed.mesh import Mesh
from polymp.distributed.tensor_parallel import shared_by_positions
from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module
from polymp.native import selecting, walking
from polymp.native.patching import Patches, wrap_for_good
from polymp.native.splits import check_divisible
from polymp.parallel.parallelize import Style, parallelize

_STYLES: dict[str, Style] = {
    "colwise": "column",
    "rowwise": "row",
    "colwise_gather_output": "column_gather",
    "rowwise_split_input": "row_split",
}
_SUMMED = "replicated_with_grad_allreduce"  # a norm that each rank applies to its own heads
_LEFT_WHOLE = "embedding_rowwise"
# GPT-2 ships no plan. Its queries, keys and values share one weight, so each rank takes them all.
_GPT2 = {
    "attn.c_attn": "colwise_gather_output",
    "attn.c_proj": "rowwise_split_input",
    "mlp.c_fc": "colwise",
    "mlp.c_proj": "rowwise",
}


def split_by_own_plan(model: Module, mesh: Mesh) -> None:
    """Split a model that has a plan, unless it is split already. It is collective."""
    slots = walking.slots(model)
    if mesh.tp_size == 1 or any(slot.split for slot in slots) or not (plan := _plan_of(model)):
        return
    if mesh.sequence_parallel:
        raise SetupError(
            f"The plan that comes with {type(model).__name__} is not for sequence parallel. Give "
            'polymp.parallelize a plan with "sequence" blocks, or leave sequence_parallel out.'
        )
    layers: dict[str, Any] = dict(walking.walk(model))
    named = {n: style for n in layers for key, style in plan.items() if selecting.matches(n, key)}
    uses, styles = Counter(id(slot.tensor) for slot in slots), dict[str, Style]()
    for name, style in named.items():
        layer, parent = layers[name], layers[name.rpartition(".")[0]]
        if style not in (*_STYLES, _SUMMED, _LEFT_WHOLE):
            raise SetupError(
                f"The model's own plan makes {name} {style!r}, which polymp cannot do. Name the "
                "layers to split with polymp.parallelize."
            )
        if style == "colwise" and (width := getattr(parent, "head_dim", None)):
            check_divisible(name, {"heads": layer.out_features // width}, mesh.tp_size)
        # An output head is right unsplit too, so a tied or odd one stays whole.
        stays_whole = name.rpartition(".")[2] == "lm_head" and (
            uses[id(layer.weight)] > 1 or layer.weight.shape[0] % mesh.tp_size
        )
        if style in _STYLES and not stays_whole:
            styles[name] = _STYLES[style]
    parallelize(model, styles)
    for layer in (layers[name] for name, style in named.items() if style == _SUMMED):
        patches = Patches(layer, functools.partial(_sum_gradients, mesh.tp_group))
        wrap_for_good(layer, functools.partial(_run_with, patches))


def _plan_of(model: Module) -> dict[str, str]:
    is_gpt2 = getattr(getattr(model, "config", None), "model_type", None) == "gpt2"
    return _GPT2 if is_gpt2 else getattr(model, "tp_plan", None) or {}


def _sum_gradients(group: Collectives, patches: Patches) -> None:
    summed = functools.partial(shared_by_positions, group=group, sequence_parallel=True)
    patches.convert_parameters(patches.model, summed)


def _run_with(patches: Patches, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with patches:
        return forward(*args, **kwargs)
