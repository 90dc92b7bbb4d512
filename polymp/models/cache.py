"""The keys and values that an attention layer has seen, kept while text is generated."""

from __future__ import annotations

from polymp import Tensor, ops


class KeyValueCache:
    """One layer's `[batch, heads, length, width]` keys and values."""

    def __init__(self) -> None:
        self.position = 0
        """How many tokens have come before, which a sliding window may since have forgotten."""
        self._kept: tuple[Tensor, Tensor] | None = None

    def extend(self, key: Tensor, value: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """Add new tokens' keys and values, and return them after those that they may still see."""
        self.position += key.shape[2]
        if self._kept is not None:
            old_key, old_value = self._kept
            if window is not None and (start := old_key.shape[2] - (window - 1)) > 0:
                old_key, old_value = (ops.narrow(x, 2, start, window - 1) for x in self._kept)
            key, value = ops.cat([old_key, key], 2), ops.cat([old_value, value], 2)
        self._kept = key, value
        return key, value
