"""FP8 on PyTorch: emulated in place, or through the scaled matmul."""

from __future__ import annotations

import torch
from torch.nn import functional

from polymp.interfaces.fp8 import Format
from polymp.numerics.fp8_emulation import EmulatedFp8
from polymp_torch import private, products
from polymp_torch.tracing import is_tracing

_EXPONENT_BITS = 0x7F800000
_CACHED_ELEMENTS = 2**16
_ALIGNMENT = 16


class TorchEmulatedFp8(EmulatedFp8):
    def amax(self, x: torch.Tensor) -> torch.Tensor:
        if is_tracing():  # this form fuses with the cast
            return x.abs().amax().float().reshape(1)
        if x.is_cpu:
            return torch.stack(x.aminmax()).abs().amax(0, keepdim=True).float()
        return torch.linalg.vector_norm(x, torch.inf).float().reshape(1)

    def encode(self, x: torch.Tensor, scale: torch.Tensor, format: Format) -> torch.Tensor:
        """Several times as fast on a CPU as a cast to FP8 and back, which is not vectorised."""
        if is_tracing():
            return _round_(x.float() * scale, format)
        x = x.contiguous()
        result = torch.empty_like(x, dtype=torch.float32)
        for part, target in zip(_chunks(x), _chunks(result), strict=True):
            _round_(torch.mul(part, scale, out=target), format)
        return result

    def rounded(
        self, x: torch.Tensor, scale: torch.Tensor, factor: torch.Tensor, format: Format
    ) -> torch.Tensor:
        if is_tracing():
            return self.encode(x, scale, format) * factor
        for part in _chunks(x):
            _round_(part.mul_(scale), format).mul_(factor)
        return x

    def matmul(
        self, a: torch.Tensor, b: torch.Tensor, factor: torch.Tensor, dtype: str
    ) -> torch.Tensor:
        with torch.autocast(a.device.type, enabled=False), products.intercepting(False):
            return (a @ b).mul_(factor).to(getattr(torch, dtype))

    def pack(self, flat: torch.Tensor, format: Format) -> torch.Tensor:
        return flat.to(getattr(torch, format.name)).view(torch.int32)

    def unpack(self, words: torch.Tensor, format: Format) -> torch.Tensor:
        return words.view(getattr(torch, format.name)).float()


class TorchNativeFp8(TorchEmulatedFp8):
    emulated = False

    def encode(self, x: torch.Tensor, scale: torch.Tensor, format: Format) -> torch.Tensor:
        return (x * scale).clamp_(-format.largest, format.largest).to(getattr(torch, format.name))

    def decode(self, encoded: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return encoded.float().mul_(factor)

    def rounded(
        self, x: torch.Tensor, scale: torch.Tensor, factor: torch.Tensor, format: Format
    ) -> torch.Tensor:
        if is_tracing():  # a compiler may drop a cast to FP8 and back
            return _round_(x * scale, format) * factor
        return self.decode(self.encode(x, scale, format), factor)

    def matmul(
        self, a: torch.Tensor, b: torch.Tensor, factor: torch.Tensor, dtype: str
    ) -> torch.Tensor:
        wanted, rows = getattr(torch, dtype), a.flatten(0, -2)
        summed_in = torch.float32 if a.is_cpu else wanted  # the CPU computes in the result's dtype
        with torch.autocast(a.device.type, enabled=False):
            product = private.scaled_mm(_aligned(rows), _aligned(b.T).T, factor, summed_in)
        unpadded = product[: rows.shape[0], : b.shape[1]]  # `len` would fix a compiler's free size
        return unpadded.to(wanted).contiguous().view(*a.shape[:-1], -1)


def _chunks(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """On a CPU, small enough to stay in the cache over several passes."""
    size = _CACHED_ELEMENTS * torch.get_num_threads() if x.is_cpu else x.numel()
    return x.view(-1).split(size)


def _round_(x: torch.Tensor, format: Format) -> torch.Tensor:
    x.clamp_(-format.largest, format.largest)
    binade = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    binade.clamp_(min=format.smallest_normal)
    shift = 1.5 * 2.0 ** (23 - format.mantissa_bits)
    return x.add_(binade, alpha=shift).sub_(binade, alpha=shift)


def _aligned(matrix: torch.Tensor) -> torch.Tensor:
    """Row-major, and padded with zeros to the sizes that the kernel takes."""
    rows, columns = (-size % _ALIGNMENT for size in matrix.shape)
    if is_tracing() and not (rows or columns):  # so that the transpose fuses with the cast
        return matrix.contiguous()
    codes = matrix.view(torch.uint8)
    if rows or columns:
        codes = functional.pad(codes, (0, columns, 0, rows))
    return codes.contiguous().view(matrix.dtype)
