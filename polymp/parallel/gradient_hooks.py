"""What the reducers share: hooks on the members of buckets, and gradients that arrive late."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.native.arrays import tensor, to_numpy
from polymp.native.buckets import Bucket
from polymp.parallel.summation import Summation
from polymp.registry import backend

Hook: TypeAlias = Callable[[int, int], None]
"""Takes a bucket's number, and a parameter's index among that bucket's members."""


def watch_gradients(buckets: Sequence[Bucket], before: Hook, after: Hook) -> None:
    """Call the hooks around each accumulation of a member's gradient, even if it is frozen now.

    Both must be bound methods. The calls end when their object is garbage-collected. OneFlow also
    drops a tensor's hooks when it is frozen or its `.data` is replaced, so after a pass the caller
    must look for gradients that were not reported.
    """
    autograd = backend().autograd
    # Weak, since not every framework can remove a hook.
    weak_before, weak_after = weakref.WeakMethod(before), weakref.WeakMethod(after)

    def notify(hook: weakref.WeakMethod[Hook], number: int, index: int, *_: object) -> None:
        if (alive := hook()) is not None:
            alive(number, index)

    for number, bucket in enumerate(buckets):
        for index, parameter in enumerate(bucket.members):
            trains = autograd.requires_grad(parameter)
            autograd.set_requires_grad(parameter, True)  # a frozen tensor takes no hook
            autograd.observe(parameter, functools.partial(notify, weak_before, number, index))
            autograd.on_grad(parameter, functools.partial(notify, weak_after, number, index))
            autograd.set_requires_grad(parameter, trains)


def awaited_members(buckets: Sequence[Bucket]) -> list[set[int]]:
    """Return, for each bucket, the indices of the members that are not frozen."""
    trains = backend().autograd.requires_grad
    return [{n for n, each in enumerate(bucket.members) if trains(each)} for bucket in buckets]


class SpentGradient:
    """Frees a gradient that has been copied to its bucket, just before the next one arrives.

    OneFlow crashes if a parameter's gradient is freed in the hook that follows its accumulation.
    """

    _parameter: Tensor | None = None

    def hold(self, parameter: Tensor) -> None:
        self._parameter = parameter

    def free(self) -> None:
        if self._parameter is not None:
            backend().autograd.set_grad(self._parameter, None)
        self._parameter = None


class LateGradients:
    """Collects the gradients that arrive after their bucket was sent, for a second sum.

    Under reentrant checkpointing, a block that runs twice gets two gradients in one backward pass,
    and nothing says of the first that it is not the last.
    """

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets, self._flats = buckets, dict[int, Tensor]()

    def add(self, number: int, index: int, gradient: Tensor) -> None:
        bucket = self._buckets[number]
        if number not in self._flats:
            self._flats[number] = bucket.allocate()
        backend().tensors.add_(bucket.view(self._flats[number], index), gradient)

    def flags(self) -> list[bool]:
        """Whether each bucket has late gradients on this rank."""
        return [number in self._flats for number in range(len(self._buckets))]

    def sums(
        self, anywhere: Sequence[bool], summation: Summation, divisor: float = 1
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield the number and the sum of each bucket that has late gradients on any rank."""
        for number, bucket in enumerate(self._buckets):
            if anywhere[number]:
                flat = self._flats.pop(number) if number in self._flats else bucket.allocate()
                summation.start_(flat, bucket.sizes, divisor)()
                yield number, flat


def true_anywhere(rows: list[list[bool]], group: Collectives) -> list[list[bool]]:
    """Combine the ranks' rows of flags with a logical or."""
    flags = [flag for row in rows for flag in row]
    if group.size == 1 or not flags:
        return rows
    counts = group.on_host.all_reduce(tensor(flags, "int32", group.on_host.device))
    answers = iter((to_numpy(counts) > 0).tolist())
    return [[next(answers) for _ in row] for row in rows]
