"""Cutting a transformers decoder into pipeline stages, with no change to its code.

Every stage runs the model's own `forward`, and so makes its own masks and rotations. There the
earlier stages' blocks return what this stage has received, and the next stage's first block ends
the call.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from polymp.errors import SetupError
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.patching import Patches
from polymp.registry import backend

_FROM_EVERY_BLOCK = ("output_hidden_states", "output_attentions", "output_router_logits")


class _Reached(BaseException):
    """Leaves the model's `forward` with the next stage's input."""


class StockCut:
    """A model's embeddings, its blocks and the layers after them, shared out over the stages."""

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
    def of(model: Module, count: int) -> StockCut | None:
        """Cut a model whose makers say that only the hidden state passes between its blocks."""
        config = getattr(model, "config", None)
        is_gpt2 = getattr(config, "model_type", None) == "gpt2"
        has_plan = is_gpt2 or getattr(config, "base_model_pp_plan", None)
        return StockCut(model, count) if has_plan and hasattr(model, "base_model") else None

    def patch(self, patches: Patches, stage: int) -> None:
        start, stop = self._bounds[stage : stage + 2]
        for table in self._tables if stage else ():
            patches.wrap(table, functools.partial(_blank_rows, table))
        for number, block in enumerate(self._blocks):
            if not start <= number < stop:
                patches.wrap(block, self._give_received if number < start else _stop)
                if getattr(block, "gradient_checkpointing", False):  # it would cut the gradient
                    patches.override(block, "gradient_checkpointing", False)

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


def _with_weights(layer: Module) -> list[Module]:
    children = backend().modules.children(layer).values()
    return [each for each in children if each is not None and walking.parameter_slots(each)]


def _blank_rows(table: Any, _: object, ids: Tensor, /, *__: object) -> Tensor:
    tensors = backend().tensors
    return tensors.full([*ids.shape, table.embedding_dim], 0, "float32", tensors.device(ids))


def _stop(_: object, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise _Reached(args[0] if args else kwargs["hidden_states"])
