"""What a Llama keeps from one token to the next while it generates text."""

from __future__ import annotations

from polymp import Tensor, backend, ops


class KeyValueCache:
    """Each attention layer's `[batch, heads, length, width]` keys and values."""

    rotation: tuple[Tensor, Tensor]
    """The cosines and sines for the tokens now being read, which all layers share."""

    def __init__(self) -> None:
        self.position = 0
        """How many tokens have come before, which a sliding window may since have forgotten."""
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def rotated(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate the new tokens' queries and keys in one call, since each call costs time."""
        kernels, heads = backend().kernels, query.shape[1]
        both = ops.rotary(kernels.concat([query, key], 1), *self.rotation)
        return kernels.narrow(both, 1, 0, heads), kernels.narrow(both, 1, heads, key.shape[1])

    def extend(
        self, layer: object, key: Tensor, value: Tensor, window: int | None
    ) -> tuple[Tensor, Tensor]:
        """Add new tokens' keys and values, and return them after those that they may still see."""
        if window != 1 and (old := self._kept.get(id(layer))):
            key, value = _joined(old[0], key, window), _joined(old[1], value, window)
        self._kept[id(layer)] = key, value
        return key, value


def _joined(old: Tensor, new: Tensor, window: int | None) -> Tensor:
    if window is not None and old.shape[2] >= window:
        old = ops.narrow(old, 2, old.shape[2] - (window - 1), window - 1)
    return backend().kernels.concat([old, new], 2)
