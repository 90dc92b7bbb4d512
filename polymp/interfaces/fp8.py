"""The FP8 formats, the primitives that compute in them, and the contract of the scaling state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Array, Module, Tensor


@dataclass(frozen=True)
class Format:
    name: str
    """As ml_dtypes and PyTorch spell it."""
    largest: float
    mantissa_bits: int
    smallest_normal: float


E4M3 = Format("float8_e4m3fn", 448.0, 3, 2.0**-6)
E5M2 = Format("float8_e5m2", 57344.0, 2, 2.0**-14)


class Fp8Kernels(ABC):
    """None is differentiable. Scales and amax values are float32 tensors of shape `[1]`.

    What `encode` gives is for these methods alone: an FP8 tensor, or a float32 one of its values.
    """

    emulated: bool

    @abstractmethod
    def amax(self, x: Tensor) -> Tensor:
        """The largest magnitude. It is not finite if any element is not."""

    @abstractmethod
    def encode(self, x: Tensor, scale: Tensor, format: Format) -> Tensor:
        """`x * scale`, rounded to nearest even and saturated. It may lose an inf or a NaN."""

    @abstractmethod
    def decode(self, encoded: Tensor, factor: Tensor) -> Tensor:
        """Its values times `factor`, as float32."""

    def rounded(self, x: Tensor, scale: Tensor, factor: Tensor, format: Format) -> Tensor:
        """A contiguous float32 tensor encoded and decoded, perhaps in its own memory."""
        return self.decode(self.encode(x, scale, format), factor)

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, factor: Tensor, dtype: str) -> Tensor:
        """`a @ b * factor` of encoded tensors, perhaps transposed views. `b` is a matrix."""

    @abstractmethod
    def pack(self, flat: Tensor, format: Format) -> Tensor:
        """Flat float32 values within the format's range, rounded, as four bytes to an int32."""

    @abstractmethod
    def unpack(self, words: Tensor, format: Format) -> Tensor: ...


class ScalingState(Protocol):
    """Keeps the scaling records of FP8 linears in flat buffers, and updates them all at once."""

    def __init__(self, *, group: Collectives | None = None) -> None: ...

    def register(self, model: Module) -> None: ...

    def update(self, skipped: bool = False) -> None: ...

    def verify(self) -> None: ...

    def state_dict(self) -> dict[str, Array]: ...

    def load_state_dict(self, state: Mapping[str, Array]) -> None: ...
