"""Running passes through pipeline stages, one forward and one backward in turn."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from polymp.distributed import messages
from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module, Tensor
from polymp.native.patching import Patches
from polymp.parallel.bypasses import Bypasses
from polymp.parallel.outputs import from_last_stage
from polymp.parallel.stages import Stages
from polymp.registry import backend

CALL_ONCE = "Under pipeline parallel, loss_fn must call the model exactly once."


@dataclass(frozen=True)
class MicroBatch:
    """How to run one micro-batch forward, and then backward."""

    forward: Callable[[], Tensor]
    """Calls the model, and returns what to differentiate."""
    backward: Callable[[Callable[[], None]], None]
    """Takes a function that runs the backward pass, and calls it."""


class _StageEnd(BaseException):
    """Leaves the user's loss function, whose `except Exception` must not catch it."""


class Pipeline:
    """Schedules micro-batches on this rank's stage, and passes tensors to its neighbours.

    Every stage calls the user's loss function, in which the model runs only that stage's layers.
    On all but the last stage, the function is left right after that call. With one stage, this is
    plain gradient accumulation.
    """

    def __init__(self, model: Module, stages: Stages, group: Collectives, loss_fn: object) -> None:
        self._model, self._stages, self._group = model, stages, group
        self._bypasses = Bypasses(model, stages, loss_fn)
        self._is_first, self._is_last = group.rank == 0, group.rank == group.size - 1
        self._received: Any = None
        self._draws: Any = None
        """How far keyed dropout has come in this pass, on its way from one stage to the next."""
        self._calls, self._returns_everywhere = 0, False

    def patch(self, patches: Patches) -> None:
        """Declare that calling the model runs only this rank's stage."""
        if self._group.size > 1:
            patches.wrap(self._model, self._run_stage, transparent=True)
            if not self._is_first:
                first = self._stages.chains[self._group.rank][0]
                patches.wrap(first, self._enter_stage, transparent=True)
            for layer in self._stages.foreign_layers():
                patches.wrap(layer, _refuse_foreign_layer)
            if self._stages.cut:
                self._stages.cut.patch(patches, self._group.rank)

    @contextlib.contextmanager
    def returning_everywhere(self) -> Iterator[None]:
        """Make each call of the model go through all stages, and return its output on each."""
        self._returns_everywhere = True
        try:
            yield
        finally:
            self._returns_everywhere = False

    def evaluate(self, passes: Sequence[MicroBatch]) -> None:
        for each in passes:
            self._forward(each, self._receive_activations())

    def train(self, passes: Sequence[MicroBatch]) -> None:
        """Run each micro-batch forward and backward, one of each in turn.

        At most as many micro-batches hold activations as there are stages from this one on.
        Sends may block. Two neighbours always agree on which of them sends next, because a stage
        takes its next input before it returns a gradient.
        """
        if self._group.size == 1:
            self._train(passes)
            return
        with self._bypasses.refusing(self._group):
            self._train(passes)

    def _train(self, passes: Sequence[MicroBatch]) -> None:
        ahead = self._group.size - 1 - self._group.rank
        alive: deque[tuple[MicroBatch, Any, Any]] = deque()
        inputs = self._receive_activations() if passes else None
        for number, each in enumerate(passes, 1):
            alive.append((each, inputs, self._forward(each, inputs)))
            finished = self._backward(*alive.popleft()) if len(alive) > ahead else None
            inputs = self._receive_activations() if number < len(passes) else None
            self._send_gradients(finished)
        while alive:
            self._send_gradients(self._backward(*alive.popleft()))

    def _forward(self, one_pass: MicroBatch, inputs: Any) -> Any:
        self._received, self._calls = inputs, 0
        try:
            loss = one_pass.forward()
        except _StageEnd as end:
            (outputs,) = end.args
        else:
            if self._group.size > 1 and not self._calls:
                raise SetupError(CALL_ONCE)
            return loss
        finally:
            self._received = None
        self._send_activations(outputs)
        return outputs

    def _run_stage(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._returns_everywhere:
            outputs = self._run_layers(forward, self._receive_activations(), args, kwargs)
            if not self._is_last:
                self._send_activations(outputs)
            return from_last_stage(outputs, self._group)
        self._calls += 1
        if self._calls > 1:
            raise SetupError(CALL_ONCE)
        outputs = self._run_layers(forward, self._received, args, kwargs)
        if not self._is_last:
            random = current_mesh().random
            self._draws = random.keyed and (random.keyed.counts, random.split)
            raise _StageEnd(outputs)
        return outputs

    def _enter_stage(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        random = current_mesh().random
        if random.keyed and self._draws:
            (random.keyed.counts, random.split), self._draws = self._draws, None
        return forward(*args, **kwargs)

    def _run_layers(
        self,
        forward: Callable[..., Any],
        received: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if self._stages.cut:
            return self._stages.cut.run(forward, received, args, kwargs)
        return self._stages.run(self._group.rank, received, args, kwargs)

    def _backward(self, one_pass: MicroBatch, inputs: Any, outputs: Any) -> Any:
        if self._is_last:
            tensors = backend().tensors
            one = tensors.full(outputs.shape, 1, tensors.dtype(outputs), tensors.device(outputs))
            received: Sequence[Any] = [one]
        else:
            received, _ = self._receive(self._group.rank + 1)
        pairs = [
            pair for pair in zip(_listed(outputs), received, strict=True) if pair[1] is not None
        ]
        run = functools.partial(backend().autograd.backward, *zip(*pairs, strict=True))
        one_pass.backward(run if pairs else lambda: None)
        return inputs

    def _send_activations(self, outputs: Any) -> None:
        if not all(map(backend().tensors.is_tensor, _listed(outputs))):
            raise SetupError(
                f"Stage {self._group.rank} ends in a {type(outputs).__name__}; only a tensor or a "
                "tuple of tensors can pass to the next."
            )
        needed = [backend().autograd.requires_grad(each) for each in _listed(outputs)]
        notes, self._draws = [isinstance(outputs, tuple), needed, self._draws], None
        self._send(self._group.rank + 1, _listed(outputs), notes)

    def _receive_activations(self) -> Any:
        if self._is_first:
            return None
        received, (is_tuple, needed, self._draws) = self._receive(self._group.rank - 1)
        for each, needs_gradient in zip(received, needed, strict=True):
            backend().autograd.set_requires_grad(each, needs_gradient)
        return tuple(received) if is_tuple else received[0]

    def _send_gradients(self, inputs: Any) -> None:
        if inputs is not None:
            gradients = [backend().autograd.grad(each) for each in _listed(inputs)]
            self._send(self._group.rank - 1, gradients, [])

    def _send(self, stage: int, tensors: Sequence[Tensor | None], notes: list[Any]) -> None:
        dtype = backend().tensors.dtype
        described = [None if each is None else [list(each.shape), dtype(each)] for each in tensors]
        messages.send([described, notes], stage, self._group)
        for each in tensors:
            if each is not None:
                self._group.send(each, stage)

    def _receive(self, stage: int) -> tuple[list[Any], list[Any]]:
        described, notes = messages.receive(stage, self._group)
        return [each and self._group.receive(each[0], each[1], stage) for each in described], notes


def sum_over_stages_(gradient: Tensor, holders: Sequence[int], group: Collectives) -> None:
    """Give each copy of a tied weight the sum of their gradients, equal bit for bit."""
    tensors, (first, *others) = backend().tensors, holders
    like = gradient.shape, tensors.dtype(gradient)
    if group.rank != first:
        group.send(gradient, first)
        tensors.copy_(gradient, group.receive(*like, first))
        return
    for stage in others:
        tensors.add_(gradient, group.receive(*like, stage))
    for stage in others:
        group.send(gradient, stage)


def _refuse_foreign_layer(*_: object, **__: object) -> NoReturn:
    raise SetupError(
        "A layer was called whose weights are on another pipeline stage. Call the model itself, "
        "or the copy that trainer.whole_model() gives."
    )


def _listed(activations: Any) -> list[Any]:
    return list(activations) if isinstance(activations, tuple) else [activations]
