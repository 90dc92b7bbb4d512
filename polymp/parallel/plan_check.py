"""Proving, before a model's first use, that a plan of `parallelize` leaves its results alone.

A plan is right only if the code between a column layer and the next row layer treats the features
of each rank by themselves. With every column's output gathered, the same shards compute what the
whole model would, so that needs no whole weights.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from polymp import nn, ops
from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import all_gather_json
from polymp.errors import CollectiveError, SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.patching import Patches
from polymp.ops.parallel import logits_are_whole
from polymp.parallel.trials import Samples, first_difference, sampled, trial
from polymp.registry import backend
from polymp.support.tree import tree_map

is_undivided = ContextVar("polymp_undivided", default=False)
_is_checking = ContextVar("polymp_checking", default=False)
_pending: weakref.WeakSet[_FirstCall] = weakref.WeakSet()
_ADVICE = (
    "Between a column layer and the next row layer each rank has only its own features, so that "
    'code must not mix them or fix their number. Use "column_halves" or "column_thirds" for a '
    'packed weight, or else "column_gather" and "row_split".'
)


def is_planned(layer: Module) -> bool:
    """Whether `parallelize` has made this layer."""
    return vars(layer).get("is_planned") is True


def check_plan(model: Module, run: Callable[[Samples], object], group: Collectives) -> None:
    """Refuse a model whose row layers get other inputs than they would whole. It is collective.

    `run` calls the model in a `trial`, and may add samples of its own to the list that it gets.
    """
    try:
        with _undivided(model):
            expected = _samples(model, run)
    except Exception as error:
        is_awaited = group.size > current_mesh().tp_size and current_mesh().pp_size > 1
        if is_awaited or isinstance(error, CollectiveError):
            raise
        return  # the code was written for shards, or the real call will report its own fault
    try:
        found = _samples(model, run)
    except CollectiveError:
        raise
    except Exception as error:
        raise SetupError(f"The model runs whole, but not split: {error}\n{_ADVICE}") from error
    if name := next(filter(None, all_gather_json(first_difference(found, expected), group)), None):
        is_random = first_difference(found, _samples(model, run))
        if not any(all_gather_json(is_random, group)):
            raise SetupError(f"Splitting the model changes {name}. {_ADVICE}")


def check_at_first_call(model: Module) -> None:
    """For a loop without a trainer, which may call the model or only some of its layers."""
    skip_first_call_check(model)
    for layer in walking.distinct_layers(model):
        if not is_planned(layer) and any(map(is_planned, walking.distinct_layers(layer))):
            _pending.add(_FirstCall(layer))


def skip_first_call_check(model: Module) -> None:
    layers = set(map(id, walking.distinct_layers(model)))
    for each in [each for each in _pending if id(each.patches.model) in layers]:
        _pending.remove(each)
        each.patches.__exit__()


class _FirstCall:
    """Stays on a layer until a call of it, or of a layer around it, has passed the check."""

    def __init__(self, layer: Module) -> None:
        self.patches = Patches(layer, lambda own: own.wrap(layer, self._call, transparent=True))
        self.patches.__enter__()

    def _call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        layer, tensors, whole = self.patches.model, backend().tensors, Samples()

        def run(samples: Samples) -> None:
            # The layer may change its arguments in place.
            own = tree_map(
                lambda x: tensors.clone(x) if tensors.is_tensor(x) else x, (args, kwargs)
            )
            with trial(layer, own):
                outputs = sampled("the output", forward(*own[0], **own[1]))
            whole[:] = whole or outputs  # an output that stays split is the loop's own business
            samples += [
                a if a.shape == b.shape else b for a, b in zip(outputs, whole, strict=False)
            ]

        if self in _pending and not _is_checking.get():
            with _setting(_is_checking):
                check_plan(layer, run, current_mesh().tp_group)
            skip_first_call_check(layer)
        return forward(*args, **kwargs)


def _samples(model: Module, run: Callable[[Samples], object]) -> Samples:
    """Some of this rank's features of each row layer's input."""
    samples: Samples = []

    def note(name: str, layer: Any, forward: Callable[..., Any], /, x: Tensor) -> Any:
        size, rank = x.shape[-1] // layer.group.size, layer.group.rank
        own = ops.split(x, size, -1)[rank] if layer.split_input else x
        samples.extend(sampled(f"the input of {name}", own))
        return forward(x)

    def watch(patches: Patches) -> None:
        for name, layer in walking.walk(model):
            if isinstance(layer, nn.RowParallelLinear):
                patches.wrap(layer, functools.partial(note, name, layer))

    with Patches(model, watch):
        run(samples)
    return samples


@contextlib.contextmanager
def _undivided(model: Module) -> Iterator[None]:
    """Give the code around the split linears whole activations, as it had before the split."""

    def patch(patches: Patches) -> None:
        for layer in walking.distinct_layers(model):
            if isinstance(layer, nn.ColumnParallelLinear):
                patches.override(layer, "gather_output", True)
            elif isinstance(layer, nn.RowParallelLinear):
                patches.override(layer, "split_input", True)
            if is_planned(layer):
                patches.override(layer, "sequence_parallel", False)

    with Patches(model, patch), _setting(is_undivided), _setting(logits_are_whole):
        yield


@contextlib.contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)
