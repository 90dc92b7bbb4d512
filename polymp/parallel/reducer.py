"""Summing gradients over ranks, bucket by bucket, while the backward pass goes on."""

from __future__ import annotations

from collections.abc import Sequence

from polymp.errors import PolympError
from polymp.interfaces.runtime import Wait
from polymp.interfaces.types import Tensor
from polymp.native.arrays import to_numpy
from polymp.native.buckets import Bucket
from polymp.parallel.gradient_hooks import (
    LateGradients,
    SpentGradient,
    awaited_members,
    true_anywhere,
    watch_gradients,
)
from polymp.parallel.gradient_norm import squared_norm
from polymp.parallel.summation import Summation
from polymp.registry import backend


class GradientReducer:
    """Collects gradients in flat buckets, and sums each bucket over ranks once it is complete.

    It owns the buckets' memory and the gradient hooks. A step runs from `begin` to `finish`.
    Buckets are sent strictly in order, so ranks may compute their gradients in any order. A
    parameter is addressed by its bucket's `number` and its `index` among that bucket's members.

    There are two ways to reset the gradients for a step. After `zero`, each `.grad` is a view of
    its bucket, and the framework accumulates there. After `clear`, each `.grad` is None, and a hook
    copies each new gradient into its bucket while it is still in the cache. That saves the pass
    over memory which fills the buckets with zeros.
    """

    def __init__(self, buckets: Sequence[Bucket], summation: Summation, divisor: float) -> None:
        self.buckets = buckets
        self._moves_gradients, self._spent = False, SpentGradient()
        self._summation, self._divisor = summation, divisor
        group = summation.group
        # The group may have memory that it sums faster, such as shared memory.
        fp32 = [each for each in buckets if (each.dtype, each.device) == ("float32", group.device)]
        fast = dict(zip(fp32, group.allocate([each.size for each in fp32]), strict=True))
        self.flats = [fast[each] if each in fast else each.allocate() for each in buckets]
        self._views = [
            [bucket.view(flat, index) for index in range(len(bucket.members))]
            for bucket, flat in zip(buckets, self.flats, strict=True)
        ]
        self._passes: int | None = None
        self._waits: list[Wait] = []
        self._reset_counts()
        watch_gradients(buckets, self._before_gradient, self._on_gradient)

    def gradient(self, number: int, index: int) -> Tensor:
        """Return the view of a bucket that holds one member's gradient."""
        return self.buckets[number].view(self.flats[number], index)

    def fits(self, number: int, index: int) -> bool:
        """Whether a member still has the shape that its place in the bucket was made for."""
        bucket = self.buckets[number]
        return tuple(bucket.members[index].shape) == bucket.shapes[index]

    def end_pass(self) -> None:
        """Free the last gradient of a backward pass, for which no later hook comes."""
        self._spent.free()

    def begin(self, passes: int) -> None:
        """Start a step, in which a bucket is sent after this many backward passes."""
        self._passes = passes
        self._reset_counts()

    def stop(self) -> None:
        """Wait for the buckets that were sent, and ignore gradients until the next `begin`."""
        waits, self._waits, self._passes = self._waits, [], None
        for wait in waits:
            wait()

    def clear(self) -> None:
        """Set each `.grad` to None, and from here on move new gradients into their buckets."""
        self._moves_gradients = True
        for bucket in self.buckets:
            for parameter in bucket.members:
                backend().autograd.set_grad(parameter, None)

    def zero(self) -> None:
        """Fill the buckets with zeros, and make each `.grad` a view of one if it can be."""
        tensors = backend().tensors
        for number, bucket in enumerate(self.buckets):
            tensors.zero_(self.flats[number])
            for index, parameter in enumerate(bucket.members):
                is_plain = self.fits(number, index) and tensors.is_contiguous(parameter)
                can_view = is_plain and not self._is_widened(number, index)
                memory = self.gradient(number, index) if can_view else None
                backend().autograd.set_grad(parameter, memory)

    def finish(self) -> list[list[bool]]:
        """Send the remaining buckets, and wait for all sums.

        Returns:
            For each member of each bucket, whether any rank computed a gradient for it.
        """
        self._spent.free()
        while len(self._waits) < len(self.buckets):
            self._send_next()
        passes = self._passes or 0
        used = [list(map(bool, counts)) for counts in self._gradient_counts]
        # This overlaps with the buckets' sums.
        late, *used = true_anywhere([self._late.flags(), *used], self._summation.group)
        self.stop()
        for number, summed in self._late.sums(late, self._summation, self._divisor):
            backend().tensors.add_(self.flats[number], summed)
        # Not raised in the hook, since Paddle would replace the error with a meaningless one.
        most = max(map(max, self._pass_counts), default=0)
        if most > passes:
            raise PolympError(
                f"This step had {most} backward passes, but its gradients were sent after "
                f"{passes}. Set accumulation_steps to the passes in a step, and finish() each step."
            )
        return used

    def _reset_counts(self) -> None:
        self._gradient_counts = [[0] * len(bucket.members) for bucket in self.buckets]
        self._pass_counts = [[0] * len(bucket.members) for bucket in self.buckets]
        """The user's own passes, without those that reentrant checkpointing nests inside them."""
        self._awaited, self._late = list[set[int]](), LateGradients(self.buckets)

    def _before_gradient(self, number: int, index: int) -> None:
        """Keep the framework from adding to memory that is on its way, or has another shape."""
        if self._passes is None:
            return
        self._spent.free()
        autograd, parameter = backend().autograd, self.buckets[number].members[index]
        if not self.fits(number, index):
            gradient = autograd.grad(parameter)
            if gradient is not None and tuple(gradient.shape) != tuple(parameter.shape):
                autograd.set_grad(parameter, None)
        elif number < len(self._waits):
            autograd.set_grad(parameter, None)

    def _on_gradient(self, number: int, index: int) -> None:
        if self._passes is None or not self.fits(number, index):
            return
        autograd, parameter = backend().autograd, self.buckets[number].members[index]
        self._gradient_counts[number][index] += 1
        count = self._gradient_counts[number][index]
        if not (self._moves_gradients or autograd.is_in_nested_backward()):
            self._pass_counts[number][index] += 1
        if number < len(self._waits):
            if (gradient := autograd.grad(parameter)) is not None:
                self._late.add(number, index, gradient)
            self._spent.hold(parameter)
            return
        if self._hook_moves(number, index):
            self._move_in(number, index, first=count == 1)
        if count == self._passes and self._summation.group.size > 1:
            # Found only now, since weights may be unfrozen between `begin` and the passes.
            self._awaited = self._awaited or awaited_members(self.buckets)
            self._awaited[number].discard(index)
            while len(self._waits) < len(self.buckets) and not self._awaited[len(self._waits)]:
                self._send_next()

    def _hook_moves(self, number: int, index: int) -> bool:
        """Whether the hook must move a member's gradient into its bucket."""
        return self._moves_gradients or self._is_widened(number, index)

    def _is_widened(self, number: int, index: int) -> bool:
        """Whether a half-precision member has a float32 bucket, which its `.grad` cannot view."""
        bucket = self.buckets[number]
        return backend().tensors.dtype(bucket.members[index]) != bucket.dtype

    def _move_in(self, number: int, index: int, first: bool) -> None:
        tensors, memory = backend().tensors, self._views[number][index]
        parameter = self.buckets[number].members[index]
        if (gradient := backend().autograd.grad(parameter)) is None:
            gradient = tensors.full(memory.shape, 0, tensors.dtype(memory), tensors.device(memory))
        (tensors.copy_ if first else tensors.add_)(memory, gradient)
        if self._moves_gradients:
            self._spent.hold(parameter)
        else:
            tensors.zero_(gradient)

    def _holds_gradient(self, memory: Tensor) -> bool:
        """After `zero`, even a parameter that was not used has a `.grad`, of zeros."""
        return self._moves_gradients or bool(to_numpy(squared_norm([memory])).any())

    def _send_next(self) -> None:
        tensors, number = backend().tensors, len(self._waits)
        for index, parameter in enumerate(self.buckets[number].members):
            if self._gradient_counts[number][index] and self._hook_moves(number, index):
                continue
            memory, gradient = self._views[number][index], backend().autograd.grad(parameter)
            # After an optimizer's own zero_grad(), `.grad` may be None or lie outside the bucket.
            if gradient is None or not self.fits(number, index):
                tensors.zero_(memory)
                continue
            if not tensors.same_memory(gradient, memory):
                tensors.copy_(memory, gradient)
            # A gradient that no hook has reported: see `watch_gradients`.
            if not self._gradient_counts[number][index] and self._holds_gradient(memory):
                self._gradient_counts[number][index] = 1
        sizes = self.buckets[number].sizes
        self._waits.append(self._summation.start_(self.flats[number], sizes, self._divisor))
