"""FP8 emulated in float32 arithmetic, which rounds exactly and needs no FP8 dtype."""

from __future__ import annotations

import functools

import numpy as np

from polymp.interfaces.fp8 import Format, Fp8Kernels
from polymp.interfaces.types import Array, Tensor
from polymp.native.arrays import numpy_dtype
from polymp.registry import backend


class EmulatedFp8(Fp8Kernels):
    """FP8 kernels for any backend. An encoded tensor holds its rounded values in float32."""

    emulated = True

    def amax(self, x: Tensor) -> Tensor:
        kernels, dims = backend().kernels, range(x.ndim)
        sizes = kernels.elementwise("abs", backend().tensors.cast(x, "float32"))
        # A maximum may pass over a NaN. A sum of zeros does not, and cannot overflow.
        nan_or_zero = kernels.reduce("sum", sizes * 0.0, dims, False)
        return kernels.reshape(kernels.reduce("amax", sizes, dims, False) + nan_or_zero, [1])

    def encode(self, x: Tensor, scale: Tensor, format: Format) -> Tensor:
        kernels = backend().kernels
        scaled = _times(backend().tensors.cast(x, "float32"), scale)
        sizes = kernels.clamp(kernels.elementwise("abs", scaled), 0.0, format.largest)
        # Near `shift`, float32 values lie as far apart as the format's do near `sizes`, so
        # subtracting it and adding it back rounds to the format.
        shift = kernels.clamp(sizes, 1.5 * format.smallest_normal, format.largest)
        shift = shift * 2.0 ** (23 - format.mantissa_bits)
        return ((sizes - shift) + shift) * kernels.elementwise("sign", scaled)

    def decode(self, encoded: Tensor, factor: Tensor) -> Tensor:
        return _times(encoded, factor)

    def matmul(self, a: Tensor, b: Tensor, factor: Tensor, dtype: str) -> Tensor:
        tensors, kernels = backend().tensors, backend().kernels
        with kernels.autocast(tensors.device(a), None):
            return tensors.cast(_times(kernels.matmul(a, b), factor), dtype)

    def pack(self, flat: Tensor, format: Format) -> Tensor:
        tensors = backend().tensors
        codes = tensors.to_numpy(flat).astype(numpy_dtype(format.name))
        return tensors.from_numpy(codes.view(np.int32), tensors.device(flat))

    def unpack(self, words: Tensor, format: Format) -> Tensor:
        tensors = backend().tensors
        values = _values_by_code(format)[tensors.to_numpy(words).view(np.uint8)]
        return tensors.from_numpy(values, tensors.device(words))


def _times(x: Tensor, factor: Tensor) -> Tensor:
    """Give the factor as many dimensions as `x`, or OneFlow's graph redistributes `x`."""
    return x * backend().kernels.reshape(factor, [1] * x.ndim)


@functools.cache
def _values_by_code(format: Format) -> Array:
    codes = np.arange(256, dtype=np.uint8).view(numpy_dtype(format.name))
    return np.asarray(codes, np.float32)
