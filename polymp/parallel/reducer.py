"""Summing gradients over ranks, bucket by bucket, while the backward pass goes on."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

from polymp.errors import PolympError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.runtime import Wait
from polymp.interfaces.types import Tensor
from polymp.native.arrays import tensor, to_numpy
from polymp.native.buckets import Bucket
from polymp.parallel.summation import Summation
from polymp.registry import backend


class GradientReducer:
    """Owns the buckets' memory and the hooks. A step runs from `begin` to `finish`.

    Buckets are sent strictly in order, so ranks may get their gradients in any order.

    After `zero`, each `.grad` lies in its bucket. After `clear` there is none: a gradient is moved
    in as it comes, while it is in the cache, which spares a pass of zeros.
    """

    def __init__(self, buckets: Sequence[Bucket], summation: Summation, divisor: float) -> None:
        self.buckets = buckets
        self._moves, self._spent = False, SpentGradient()
        self._summation, self._divisor = summation, divisor
        group = summation.group
        usual = [each for each in buckets if (each.dtype, each.device) == ("float32", group.device)]
        fast = dict(zip(usual, group.allocate([each.size for each in usual]), strict=True))
        self.flats = [fast[each] if each in fast else each.allocate() for each in buckets]
        self._views = [
            [bucket.view(flat, index) for index in range(len(bucket.members))]
            for bucket, flat in zip(buckets, self.flats, strict=True)
        ]
        self._passes: int | None = None
        self._waits: list[Wait] = []
        self._arrivals = [[0] * len(bucket.members) for bucket in buckets]
        self._missing = [len(bucket.members) for bucket in buckets]
        watch_gradients(buckets, self._on_gradient)

    def gradient(self, number: int, index: int) -> Tensor:
        """The memory of a bucket's member."""
        return self.buckets[number].view(self.flats[number], index)

    def end_pass(self) -> None:
        self._spent.free()

    def begin(self, passes: int) -> None:
        """Expect this many backward passes."""
        self._passes = passes
        self._arrivals = [[0] * len(bucket.members) for bucket in self.buckets]
        self._missing = [len(bucket.members) for bucket in self.buckets]

    def stop(self) -> None:
        """Let what was sent arrive, and ignore gradients until the next `begin`."""
        waits, self._waits, self._passes = self._waits, [], None
        for wait in waits:
            wait()

    def clear(self) -> None:
        self._moves = True
        for bucket in self.buckets:
            for parameter in bucket.members:
                backend().autograd.set_grad(parameter, None)

    def zero(self) -> None:
        for number, bucket in enumerate(self.buckets):
            backend().tensors.zero_(self.flats[number])
            for index, parameter in enumerate(bucket.members):
                memory = None if self._is_widened(number, index) else self.gradient(number, index)
                backend().autograd.set_grad(parameter, memory)

    def finish(self) -> list[list[bool]]:
        """Send the rest and wait. Returns, by bucket, which members any rank has used."""
        while len(self._waits) < len(self.buckets):
            self._send_next()
        passes, used = self._passes or 0, [list(map(bool, counts)) for counts in self._arrivals]
        used = used_anywhere(used, self._summation.group)  # while the buckets are on their way
        self.stop()
        # Not raised in the hook, since Paddle would replace the error with a meaningless one.
        if (most := max(map(max, self._arrivals), default=0)) > passes:
            raise PolympError(
                f"This step had {most} backward passes, but its gradients were sent after "
                f"{passes}. Set accumulation_steps to the passes in a step, and finish() each step."
            )
        return used

    def _on_gradient(self, number: int, index: int) -> None:
        if self._passes is None:
            return
        self._arrivals[number][index] += 1
        arrivals = self._arrivals[number][index]
        if self._moves or self._is_widened(number, index):
            self._move_in(number, index, first=arrivals == 1)
        if arrivals == self._passes:
            self._missing[number] -= 1
            while len(self._waits) < len(self.buckets) and not self._missing[len(self._waits)]:
                self._send_next()

    def _is_widened(self, number: int, index: int) -> bool:
        bucket = self.buckets[number]
        return backend().tensors.dtype(bucket.members[index]) != bucket.dtype

    def _move_in(self, number: int, index: int, first: bool) -> None:
        tensors, memory = backend().tensors, self._views[number][index]
        parameter = self.buckets[number].members[index]
        if (gradient := backend().autograd.grad(parameter)) is None:
            gradient = tensors.full(memory.shape, 0, tensors.dtype(memory), tensors.device(memory))
        (tensors.copy_ if first else tensors.add_)(memory, gradient)
        if self._moves:
            self._spent.hold(parameter)
        else:
            tensors.zero_(gradient)

    def _send_next(self) -> None:
        tensors, number = backend().tensors, len(self._waits)
        for index, parameter in enumerate(self.buckets[number].members):
            if self._arrivals[number][index] and (self._moves or self._is_widened(number, index)):
                continue
            memory, gradient = self._views[number][index], backend().autograd.grad(parameter)
            # An optimizer's own zero_grad() takes the gradient out of the bucket.
            if gradient is None:
                tensors.zero_(memory)
            elif not tensors.same_memory(gradient, memory):
                tensors.copy_(memory, gradient)
        sizes = self.buckets[number].sizes
        self._waits.append(self._summation.start_(self.flats[number], sizes, self._divisor))


class SpentGradient:
    """Frees each gradient one hook late, since OneFlow crashes if that happens inside its own."""

    _parameter: Tensor | None = None

    def hold(self, parameter: Tensor) -> None:
        self.free()
        self._parameter = parameter

    def free(self) -> None:
        if self._parameter is not None:
            backend().autograd.set_grad(self._parameter, None)
        self._parameter = None


def watch_gradients(buckets: Sequence[Bucket], method: Callable[[int, int], None]) -> None:
    """Call `method(bucket's number, member's index)` for each gradient, while its object lives."""
    reference = weakref.WeakMethod(method)  # not every framework can remove a hook

    def notify(number: int, index: int) -> None:
        if (alive := reference()) is not None:
            alive(number, index)

    for number, bucket in enumerate(buckets):
        for index, parameter in enumerate(bucket.members):
            backend().autograd.on_grad(parameter, functools.partial(notify, number, index))


def used_anywhere(used: list[list[bool]], group: Collectives) -> list[list[bool]]:
    """By bucket, which members any rank has used, given which this one has."""
    flags = [flag for bucket in used for flag in bucket]
    if group.size == 1 or not flags:
        return used
    counts = group.on_host.all_reduce(tensor(flags, "int32", group.on_host.device))
    if all(flags):  # then the answer is known without waiting for a card
        return used
    answers = iter((to_numpy(counts) > 0).tolist())
    return [[next(answers) for _ in bucket] for bucket in used]
