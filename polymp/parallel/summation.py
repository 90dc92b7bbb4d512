"""The ways to sum a flat bucket of gradients over ranks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.fp8 import E4M3
from polymp.interfaces.runtime import Wait
from polymp.interfaces.types import Tensor
from polymp.numerics.fp8_recipe import FP8, inverse_of, scales_from
from polymp.registry import backend

_BYTES_PER_WORD = 4  # FP8 values travel packed into 32-bit words


class Summation:
    """Sums a flat bucket over the ranks of a group, in the bucket's own dtype.

    With `scatter`, each rank needs only its own shard of the sum, as in a reduce-scatter.
    """

    is_elementwise = True
    """Whether the sums are the same however the gradients are laid out in the bucket."""

    def __init__(self, group: Collectives, scatter: bool) -> None:
        self.group, self._scatter = group, scatter

    def start_(self, flat: Tensor, sizes: Sequence[int], divisor: float = 1) -> Wait:
        """Start replacing `flat` with its sum over ranks, divided by `divisor`.

        `sizes` are the element counts of the gradients in `flat`. Call the result to wait.
        """
        return self.group.start_sum_(flat, divisor, self._scatter)


class Fp8Summation(Summation):
    """Sums a bucket while sending only FP8 values, one byte an element.

    An all-to-all gives each rank one shard of every rank's bucket. The rank sums those in float32,
    and an all-gather returns the sums, again as FP8. Each gradient has a scale of its own, which
    all ranks share. Since this takes several collectives, it runs only when it is waited for.
    """

    is_elementwise = False

    def start_(self, flat: Tensor, sizes: Sequence[int], divisor: float = 1) -> Wait:
        if self.group.size == 1 or not any(sizes):
            return super().start_(flat, sizes, divisor)
        return lambda: self._sum_(flat, [size for size in sizes if size], divisor)

    def _sum_(self, flat: Tensor, sizes: list[int], divisor: float) -> None:
        tensors, kernels, group = backend().tensors, backend().kernels, self.group
        device = tensors.device(flat)
        fp8 = backend().fp8_kernels(device, emulated=True)
        starts = list(itertools.accumulate(sizes, initial=0))

        def members(of: Tensor) -> list[Tensor]:
            return [tensors.view(of, at, [size]) for at, size in zip(starts, sizes, strict=False)]

        amax = group.all_reduce(kernels.concat([fp8.amax(g) for g in members(flat)], 0), "max")
        scale = scales_from(amax, E4M3, FP8(), tensors.full(amax.shape, 1, "float32", device))
        padding = tensors.full([-starts[-1] % (_BYTES_PER_WORD * group.size)], 0, "float32", device)
        scaled = [
            tensors.cast(g, "float32") * scale[n : n + 1] for n, g in enumerate(members(flat))
        ]
        words = fp8.pack(kernels.concat([*scaled, padding], 0), E4M3)
        terms = kernels.reshape(fp8.unpack(group.all_to_all(words), E4M3), [group.size, -1])
        headroom = 2 ** (group.size - 1).bit_length()  # so that the sum fits in FP8 again
        share = kernels.reduce("sum", terms, [0], False) * (1 / headroom)
        total = fp8.unpack(group.all_gather(fp8.pack(share, E4M3)), E4M3)
        # FP8 may have lost an inf or a NaN. The amax has kept it, and `amax * 0` passes it on.
        factor = inverse_of(scale) * (headroom / divisor) + amax * 0.0
        for n, (gradient, summed) in enumerate(zip(members(flat), members(total), strict=True)):
            tensors.copy_(gradient, summed * factor[n : n + 1])


def summation(group: Collectives, fp8: bool, scatter: bool = False) -> Summation:
    return (Fp8Summation if fp8 else Summation)(group, scatter)
