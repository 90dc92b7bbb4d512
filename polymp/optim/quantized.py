"""AdamW's moments in one byte an element, with a float32 scale for each block.

A code is the fourth root of a value over its block's largest, which keeps nine orders of magnitude.
A step moves the second moment by far less than one code. Rounding is therefore dithered, which lets
a moment follow its true value on average, and the first one decay to zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from polymp import ops
from polymp.interfaces.kernels import OptimizerUpdate
from polymp.interfaces.types import Array, Tensor
from polymp.native.arrays import nbytes, numel, tensor
from polymp.registry import backend

BLOCK = 256
SMALLEST = 4096
"""A shard of fewer elements, such as a bias, keeps float32 moments."""
# On a CPU a chunk stays in the cache. On a card, its temporary tensors must stay small.
_CPU_BLOCKS, _CARD_BLOCKS = 2**10, 2**16
_TINY = 1e-37

_NUMPY = SimpleNamespace(
    sqrt=np.sqrt,
    sign=np.sign,
    largest=lambda x: x.max(1, keepdims=True),
    at_least=np.maximum,
    cast=lambda x, dtype: x.astype(dtype),
    copy_=functools.partial(np.copyto, casting="unsafe"),
)
_TENSORS = SimpleNamespace(
    sqrt=ops.sqrt,
    sign=ops.sign,
    largest=lambda x: ops.amax(x, 1, keepdim=True),
    at_least=lambda x, low: ops.clamp(x, min=low),
    cast=ops.astype,
    copy_=lambda target, x: backend().tensors.copy_(target, ops.astype(x, ops.dtype(target))),
)


@dataclass(frozen=True)
class Quantized:
    """One moment of a flat shard of `size` elements. The last block is padded."""

    codes: Tensor
    scales: Tensor
    size: int
    is_signed: bool

    @staticmethod
    def of(values: Tensor, is_signed: bool) -> Quantized:
        """Round to the nearest codes, which gives back those that `values` were decoded from."""
        tensors, size = backend().tensors, numel(values)
        blocks, device = -(-size // BLOCK), tensors.device(values)
        padded = tensors.full([blocks * BLOCK], 0, "float32", device)
        tensors.copy_(tensors.view(padded, 0, [size]), values)
        codes = tensors.full([blocks * BLOCK], 0, "int8" if is_signed else "uint8", device)
        self = Quantized(codes, tensors.full([blocks], 0, "float32", device), size, is_signed)
        for chunk, source in zip(self.chunks(), _chunks(padded, BLOCK), strict=True):
            chunk.encode(source, 0.5)
        return self

    @property
    def nbytes(self) -> int:
        return nbytes(self.codes) + nbytes(self.scales)

    def decoded(self) -> Tensor:
        tensors = backend().tensors
        padded = tensors.full([numel(self.codes)], 0, "float32", tensors.device(self.codes))
        for chunk, target in zip(self.chunks(), _chunks(padded, BLOCK), strict=True):
            chunk.math.copy_(target, chunk.decode())
        return tensors.clone(tensors.view(padded, 0, [self.size]))

    def chunks(self) -> Iterator[_Chunk]:
        parts = zip(_chunks(self.codes, BLOCK), _chunks(self.scales, 1), strict=True)
        return (_Chunk(codes, scales, self.is_signed) for codes, scales in parts)


@dataclass(frozen=True)
class _Chunk:
    """Some blocks, a row each: NumPy's views of a CPU's tensors, or else tensors."""

    codes: Any
    scales: Any
    is_signed: bool

    @property
    def math(self) -> SimpleNamespace:
        return _NUMPY if isinstance(self.codes, np.ndarray) else _TENSORS

    @property
    def _top(self) -> int:
        return 127 if self.is_signed else 255

    def decode(self) -> Any:
        x = self.math.cast(self.codes, "float32")
        x /= self._top
        x *= abs(x) if self.is_signed else x
        x *= abs(x) if self.is_signed else x
        x *= self.scales
        return x

    def encode(self, values: Any, dither: Any) -> None:
        """Storing a code cuts its fraction off, so adding a dither in (0, 1) rounds it."""
        math, x = self.math, abs(values) if self.is_signed else values
        math.copy_(self.scales, largest := math.largest(x))
        x = math.sqrt(math.sqrt(x / math.at_least(largest, _TINY)))
        x *= self._top
        x += dither
        # A second moment of 0 would leave only eps to divide the rest of the first one by.
        math.copy_(self.codes, x * math.sign(values) if self.is_signed else math.at_least(x, 1))


def update_quantized_(update: OptimizerUpdate, apply: Callable[[OptimizerUpdate], None]) -> None:
    """Run a float32 update on each chunk in turn, so that no moment is ever whole."""
    tensors = backend().tensors
    dither = _dither(update.step, tensors.device(update.weights[0]))
    for weight, gradient, moments in zip(
        update.weights, update.gradients, update.moments, strict=True
    ):
        start = 0
        both: Any = moments
        for chunks in zip(*(each.chunks() for each in both), strict=True):
            wide, blocks = [each.decode() for each in chunks], chunks[0].codes.shape[0]
            length = min(blocks * BLOCK, numel(weight) - start)
            own = (tensors.over_host(x) if isinstance(x, np.ndarray) else x for x in wide)
            parts = [[tensors.view(each, start, [length])] for each in (weight, gradient)]
            flat = [tensors.view(each, 0, [length]) for each in own]
            apply(replace(update, weights=parts[0], gradients=parts[1], moments=[flat]))
            for chunk, values in zip(chunks, wide, strict=True):
                chunk.encode(values, dither)
            start += length


def _chunks(flat: Tensor, width: int) -> list[Any]:
    tensors, blocks = backend().tensors, numel(flat) // width
    if (host := tensors.host_view(flat)) is not None:
        return np.split(host.reshape(-1, width), range(_CPU_BLOCKS, blocks, _CPU_BLOCKS))
    spans = ((at, min(_CARD_BLOCKS, blocks - at)) for at in range(0, blocks, _CARD_BLOCKS))
    return [tensors.view(flat, at * width, [count, width]) for at, count in spans]


def _dither(step: int, device: str) -> Array | Tensor:
    """For each place in a block. It depends only on the step, so a resumed run repeats it."""
    values = np.random.default_rng(step).uniform(0.001, 0.999, BLOCK).astype(np.float32)
    return values if device == "cpu" else tensor(values[None], "float32", device)
