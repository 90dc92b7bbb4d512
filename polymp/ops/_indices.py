"""Checking ids and labels, which out of range abort a framework or silently select nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.registry import backend


class DeferredIndexChecks:
    """Checks ids and labels without waiting for the device.

    An index out of range is replaced by 0 and noted in a tensor, which the host reads at the end
    of the step, before any weight changes.
    """

    def __init__(self, always: bool = False) -> None:
        self.always = always
        """Whether to defer on a CPU too, where reading an index is otherwise free."""
        self.offenders: list[Tensor] = []
        """Scalars, each an index out of range or 0."""
        self.ranges: list[tuple[str, int]] = []
        """For each offender, what the indices are and how many values they may take."""

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        self.offenders, self.ranges = [], []
        token = _deferred.set(self)
        try:
            yield
        finally:
            _deferred.reset(token)

    def defer(self, what: str, indices: Tensor, count: int) -> Tensor:
        kernels = backend().kernels
        harmless = indices * backend().tensors.cast((indices >= 0) & (indices < count), "int64")
        outside = kernels.reshape(backend().tensors.cast(indices - harmless, "float64"), [-1])
        low, high = (kernels.reduce(extreme, outside, [0], True) for extreme in ("amin", "amax"))
        self.offenders.append(kernels.where(low < 0, low, high))
        self.ranges.append((what, count))
        return harmless

    def complaint(self, offenders: Sequence[float]) -> str | None:
        """The error message for the first bad index, given the values of `offenders`."""
        found = zip(self.ranges, offenders, strict=True)
        return next((_complaint(what, int(at), count) for (what, count), at in found if at), None)


_deferred: ContextVar[DeferredIndexChecks | None] = ContextVar("polymp_indices", default=None)


def checked_indices(what: str, indices: Tensor, count: int) -> Tensor:
    """Check int64 indices against `count`, now or deferred, and return those to go on with."""
    tensors = backend().tensors
    is_traced, checks = backend().runtime.is_tracing(), _deferred.get()
    if 0 in indices.shape or (is_traced and not checks):
        return indices
    if checks and (is_traced or checks.always or tensors.device(indices) != "cpu"):
        return checks.defer(what, indices, count)
    values = tensors.to_numpy(indices)
    if (outside := values[(values < 0) | (values >= count)]).size:
        raise SetupError(_complaint(what, outside[0], count))
    return indices


def _complaint(what: str, index: int, count: int) -> str:
    return f"{what} is {index}; it must be from 0 to {count - 1}."
