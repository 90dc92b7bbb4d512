"""The contract of the fused all-reduce buffer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor

DEFAULT_BUCKET_BYTES = 128 * 2**20


class FusedAllReduceBuffer(Protocol):
    """Keeps gradients in flat buckets, and averages them over ranks during the backward pass."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *,
        accumulation_steps: int = 1,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        fp32_main_grad: bool = False,
        fp8_reduce: bool = False,
        group: Collectives | None = None,
    ) -> None: ...

    def finish(self) -> None: ...

    def zero(self) -> None: ...

    def main_grad(self, parameter: Tensor) -> Tensor: ...

    def close(self) -> None: ...
