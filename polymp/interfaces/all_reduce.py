"""The contract of the fused all-reduce buffer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module, Tensor

DEFAULT_BUCKET_BYTES = 128 * 2**20


class BucketInfo(Protocol):
    """What a user may read of one flat bucket of gradients."""

    @property
    def dtype(self) -> str: ...

    @property
    def size(self) -> int:
        """The number of elements."""


class FusedAllReduceBuffer(Protocol):
    """Keeps gradients in flat buckets, and averages them over ranks during the backward pass.

    `Backend.all_reduce_buffer` supplies the class, which users get as
    `polymp.FusedAllReduceBuffer`. A step is up to `accumulation_steps` backward passes, then
    `finish`, the optimizer's step, and `zero`. One more backward pass raises `PolympError`.
    """

    def __init__(
        self,
        parameters: Module | Iterable[Tensor],
        *,
        accumulation_steps: int = 1,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        fp32_main_grad: bool = False,
        fp8_reduce: bool = False,
        group: Collectives | None = None,
    ) -> None:
        """Give every rank's parameters the values of the group's first rank, and hook them.

        Args:
            parameters: A model, which is followed when its layers change; or parameters, in the
                same order on every rank. Frozen ones get no bucket.
            accumulation_steps: The backward passes in a step. Reduction starts during the last.
            bucket_bytes: The size limit of a bucket, which holds one dtype.
            fp32_main_grad: Accumulate the gradients of half-precision parameters in float32.
            fp8_reduce: Send gradients as FP8, and sum them in float32.
            group: The ranks to average over; the mesh's data-parallel group by default.
        """

    @property
    def buckets(self) -> Sequence[BucketInfo]:
        """The buckets in the order of their reduction, which begins with the last parameters."""

    def finish(self) -> None:
        """Wait until each gradient is the sum over the backward passes, averaged over the ranks.

        It is collective. A parameter that no rank has used is left with no gradient.
        """

    def zero(self) -> None:
        """Clear the gradients for the next step."""

    def main_grad(self, parameter: Tensor) -> Tensor:
        """Return the parameter's part of its bucket as a view, or raise `SetupError` if none."""

    def close(self) -> None:
        """Stop watching the parameters. Dropping the last reference must do the same."""
