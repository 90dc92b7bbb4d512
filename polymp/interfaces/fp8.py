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
    """An 8-bit floating-point format."""

    name: str
    """The dtype's name in ml_dtypes and PyTorch."""
    largest: float
    mantissa_bits: int
    smallest_normal: float


E4M3 = Format("float8_e4m3fn", 448.0, 3, 2.0**-6)
E5M2 = Format("float8_e5m2", 57344.0, 2, 2.0**-14)


class Fp8Kernels(ABC):
    """The steps of an FP8 product. None of them is differentiable.

    Scales, factors and amax values are float32 tensors of shape `[1]`. An encoded tensor may have
    an FP8 dtype, or hold the rounded values in float32: the core only reshapes it, transposes it
    and passes it back. `BaseBackend` brings an emulation that needs no FP8 dtype.
    """

    emulated: bool
    """Whether `matmul` multiplies in float32, rather than with an FP8 kernel."""

    @abstractmethod
    def amax(self, x: Tensor) -> Tensor:
        """Return the largest magnitude in `x`, which is not finite if any element is not."""

    @abstractmethod
    def encode(self, x: Tensor, scale: Tensor, format: Format) -> Tensor:
        """Round `x * scale` to nearest even in `format`, saturating. It may lose an inf or NaN."""

    @abstractmethod
    def decode(self, encoded: Tensor, factor: Tensor) -> Tensor:
        """Return the encoded values times `factor`, as float32."""

    def rounded(self, x: Tensor, scale: Tensor, factor: Tensor, format: Format) -> Tensor:
        """Encode and decode a contiguous float32 tensor, which it may overwrite."""
        return self.decode(self.encode(x, scale, format), factor)

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, factor: Tensor, dtype: str) -> Tensor:
        """Return `a @ b * factor` in `dtype`.

        Both are encoded, and may be transposed views. `b` is a matrix, and `a` may be batched.
        """

    @abstractmethod
    def pack(self, flat: Tensor, format: Format) -> Tensor:
        """Round flat float32 values to FP8, and pack four into each int32 for sending.

        The values lie within the format's range, and their number is a multiple of four.
        """

    @abstractmethod
    def unpack(self, words: Tensor, format: Format) -> Tensor:
        """Return the float32 values of a result of `pack`."""


class ScalingState(Protocol):
    """Keeps the scaling records of FP8 linears in flat buffers, and updates them all at once.

    `Backend.scaling_state` supplies the class, which users get as `polymp.ScalingState`. An FP8
    linear reads its scales from, and reports its amax values to, the records in its `fp8_records`,
    so the state must keep those current. `Trainer` makes a state in every precision, and without
    FP8 calls every method with no model registered.
    """

    def __init__(self, *, group: Collectives | None = None) -> None:
        """Make an empty state. `group` shares the amax values, and is all ranks by default."""

    def register(self, model: Module) -> None:
        """Take over the records of a model, or of the model inside a precision wrapper.

        Several models may share a state, but a record belongs to one state only.
        """

    def update(self, skipped: bool = False) -> None:
        """Enter this step's amax values, the largest over the group, and compute the scales.

        Every rank calls it once a step. With `skipped`, the values are dropped instead.
        """

    def verify(self) -> None:
        """Raise `PolympError` if a registered layer's records have come apart from the state."""

    def state_dict(self) -> dict[str, Array]:
        """Return copies of all records, which are equal on every rank of the group.

        Checkpoints store them and any backend reads them, so the layout is fixed. A key is
        "layer/role/field", with the roles "input", "weight", "weight_grad" and "output_grad":

        - "scale" and "inverse_scale" are float32 of shape `[1]`, and start at 1.
        - "history" is float32 of shape `[window]`, with the newest amax first, and starts at 0.
        - "count" is int64 of shape `[1]`, the number of steps entered so far.

        A second model's keys begin with "1:". With no model registered, the result is empty.
        """

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Restore a result of `state_dict`, and drop amax values that have not been entered.

        Loading the starting values resets the state, as resuming under another recipe does. If
        the keys or shapes differ from its own, it raises `SetupError` and changes nothing.
        """
