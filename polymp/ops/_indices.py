"""Checking ids and labels, which out of range abort a framework or silently select nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.registry import backend


class DeferredIndexChecks:
    """A step on a device or in a graph cannot stop to read indices, so it makes them harmless."""

    def __init__(self) -> None:
        self.offenders: list[Tensor] = []
        """Scalars, each an index out of range or 0."""
        self._ranges: list[tuple[str, int]] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        self.offenders, self._ranges = [], []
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
        self._ranges.append((what, count))
        return harmless

    def complaint(self, offenders: Sequence[float]) -> str | None:
        """Given the values of `offenders`."""
        found = zip(self._ranges, offenders, strict=True)
        return next((_complaint(what, int(at), count) for (what, count), at in found if at), None)


_deferred: ContextVar[DeferredIndexChecks | None] = ContextVar("polymp_indices", default=None)


def checked_indices(what: str, indices: Tensor, count: int) -> Tensor:
    """The int64 indices to go on with."""
    tensors = backend().tensors
    is_traced, checks = backend().runtime.is_tracing(), _deferred.get()
    if 0 in indices.shape or (is_traced and not checks):
        return indices
    if checks and (is_traced or tensors.device(indices) != "cpu"):
        return checks.defer(what, indices, count)
    values = tensors.to_numpy(indices)
    if (outside := values[(values < 0) | (values >= count)]).size:
        raise SetupError(_complaint(what, outside[0], count))
    return indices


def _complaint(what: str, index: int, count: int) -> str:
    return f"{what} is {index}; it must be from 0 to {count - 1}."
