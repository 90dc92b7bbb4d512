"""What is special about transformers' models: their plans, their cache and their checkpointing.

It goes by their attributes, and never imports the library.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from polymp.distributed.mesh import Mesh
from polymp.distributed.tensor_parallel import sums_gradient_over_sequence_ranks
from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module, Tensor
from polymp.native import selecting, walking
from polymp.native.patching import Patches, wrap_for_good
from polymp.native.roles import Roles, sublayers
from polymp.native.splits import check_divisible
from polymp.parallel.parallelize import Style, parallelize
from polymp.registry import backend

_STYLES: dict[str, Style] = {
    "colwise": "column",
    "packed_colwise": "column_halves",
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
_FROM_EVERY_BLOCK = ("output_hidden_states", "output_attentions", "output_router_logits")


def turn_off_cache(patches: Patches) -> None:
    """A model fills a key-value cache even in training, unless its config says not to."""
    configs = (vars(layer).get("config") for layer in walking.distinct_layers(patches.model))
    for config in {id(each): each for each in configs}.values():
        if getattr(config, "use_cache", False) is True:
            patches.override(config, "use_cache", False)


def turn_off_checkpointing(patches: Patches, block: Module) -> bool:
    """Undo `gradient_checkpointing_enable` for one block, and tell whether it was on."""
    if is_on := vars(block).get("gradient_checkpointing") is True:
        patches.override(block, "gradient_checkpointing", False)
    return is_on


def is_cache(value: object) -> bool:
    return hasattr(value, "get_seq_length")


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
    roles = Roles(model)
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
        stays_whole = roles[layer].role == "head" and (
            uses[id(layer.weight)] > 1 or layer.weight.shape[0] % mesh.tp_size
        )
        if style in _STYLES and not stays_whole:
            styles[name] = _STYLES[style]
    parallelize(model, styles)
    for layer in (layers[name] for name, style in named.items() if style == _SUMMED):
        patches = Patches(layer, functools.partial(_sum_gradients, mesh.tp_group))
        wrap_for_good(layer, functools.partial(_run_with, patches))


def _plan_of(model: Module) -> dict[str, str]:
    return _GPT2 if _is_gpt2(model) else getattr(model, "tp_plan", None) or {}


def _is_gpt2(model: Module) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) == "gpt2"


def _sum_gradients(group: Collectives, patches: Patches) -> None:
    summed = functools.partial(
        sums_gradient_over_sequence_ranks, group=group, sequence_parallel=True
    )
    patches.convert_parameters(patches.model, summed)


def _run_with(patches: Patches, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with patches:
        return forward(*args, **kwargs)


class _Reached(BaseException):
    """Leaves the model's `forward` with the next stage's input."""


class TransformersPipelineSplit:
    """A model's embeddings, its blocks and the layers after them, shared out over the stages.

    Every stage runs the model's own `forward`, and so makes its own masks and rotations. There the
    earlier stages' blocks return what this stage has received, and the next stage's first block
    ends the call.
    """

    def __init__(self, model: Any, count: int) -> None:
        base, self._config = model.base_model, model.config
        names = {id(layer): name for name, layer in walking.walk(model)}
        inner = _with_weights(base)
        lists = [each for each in inner if not walking.is_callable(each)]
        at = inner.index(lists[0]) if lists else 0
        self._tables, after = inner[:at], inner[at + 1 :]
        outer = [] if base is model else [x for x in _with_weights(model) if x is not base]
        odd = [*lists[1:], *(x for x in self._tables if not hasattr(x, "embedding_dim"))]
        if odd or not lists:
            raise SetupError(
                f"pp is {count}, but {names[id((odd or [base])[0])] or 'the model'} is neither an "
                "embedding nor the one list of blocks. Give the model a method "
                "pipeline_stages(count) that returns each stage's list of layers."
            )
        self._blocks = _with_weights(lists[0])
        if len(self._blocks) < count:
            raise SetupError(
                f"pp is {count}, but {names[id(lists[0])]} has only {len(self._blocks)} blocks."
            )
        self._bounds = [len(self._blocks) * stage // count for stage in range(count + 1)]
        self.chains = [self._blocks[start:stop] for start, stop in itertools.pairwise(self._bounds)]
        self.chains[0][:0] = self._tables
        self.chains[-1] += [*after, *outer]
        self._received: Any = None

    @staticmethod
    def of(model: Module, count: int) -> TransformersPipelineSplit | None:
        """Cut a model whose makers say that only the hidden state passes between its blocks."""
        config = getattr(model, "config", None)
        has_plan = _is_gpt2(model) or getattr(config, "base_model_pp_plan", None)
        return (
            TransformersPipelineSplit(model, count)
            if has_plan and hasattr(model, "base_model")
            else None
        )

    def patch(self, patches: Patches, stage: int) -> None:
        start, stop = self._bounds[stage : stage + 2]
        for table in self._tables if stage else ():
            patches.wrap(table, functools.partial(_blank_rows, table))
            _silence_hooks(patches, table)
        for number, block in enumerate(self._blocks):
            if not start <= number < stop:
                patches.wrap(block, self._give_received if number < start else _stop)
                _silence_hooks(patches, block)
                turn_off_checkpointing(patches, block)  # it would cut the gradient

    def run(
        self,
        forward: Callable[..., Any],
        received: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        for option in _FROM_EVERY_BLOCK:
            if kwargs.get(option, getattr(self._config, option, None)):
                raise SetupError(f"{option} needs every block, but a stage runs only its own.")
        self._received = received
        try:
            return forward(*args, **kwargs)
        except _Reached as reached:
            return reached.args[0]
        finally:
            self._received = None

    def _give_received(self, *_: object, **__: object) -> Any:
        return self._received


def _silence_hooks(patches: Patches, layer: Module) -> None:
    """They run on the layer's own stage."""
    for name, table in backend().modules.hook_tables(layer).items():
        patches.override(layer, name, type(table)())


def _with_weights(layer: Module) -> list[Module]:
    return list(filter(walking.parameter_slots, sublayers(layer)))


def _blank_rows(table: Any, _: object, ids: Tensor, /, *__: object) -> Tensor:
    tensors = backend().tensors
    return tensors.full([*ids.shape, table.embedding_dim], 0, "float32", tensors.device(ids))


def _stop(_: object, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise _Reached(args[0] if args else kwargs["hidden_states"])
