"""The settings of FP8 training, and how they turn an amax into a scale."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from polymp.errors import check_choice, check_integer
from polymp.interfaces.fp8 import Format
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module, Tensor
from polymp.registry import backend

# Scales, their inverses and the arithmetic below stay finite within these bounds.
_SCALE_LIMIT = 2.0**100
_LARGEST_MARGIN = 16


@dataclass(frozen=True)
class FP8:
    """The settings of the precision "fp8": how tensors are scaled, and which layers use it.

    A tensor's scale is the format's largest value / amax / 2**margin, where amax is the tensor's
    largest magnitude.

    Args:
        scaling: "delayed" takes the largest amax of the last `window` steps, and the current
            tensor's until that many have passed. "current" always takes the current tensor's.
        window: How many steps of amax values delayed scaling remembers.
        margin: Headroom against growing values, in powers of two, from 0 to 16.
        power_of_two: Round scales down to powers of two, so that scaling loses no bit.
        layers: The linears to run in FP8: name patterns, classes or layers, each standing for the
            linears inside it too, or a function of a linear's name and the linear. By default all
            but the output head.

    Raises:
        SetupError: A setting has the wrong type or is out of range.
    """

    scaling: Literal["delayed", "current"] = "delayed"
    _: KW_ONLY
    window: int = 16
    margin: int = 0
    power_of_two: bool = True
    layers: LayerChoice | Iterable[LayerChoice] | Callable[[str, Module], bool] | None = field(
        default=None, compare=False
    )

    def __post_init__(self) -> None:
        check_choice("scaling", self.scaling, ("delayed", "current"))
        check_integer("window", self.window)
        check_integer("margin", self.margin, 0)
        check_choice("margin", self.margin, range(_LARGEST_MARGIN + 1))
        check_choice("power_of_two", self.power_of_two, (False, True))
        if isinstance(self.layers, Iterator):  # it is read again whenever the model changes
            object.__setattr__(self, "layers", tuple(self.layers))


def scales_from(amax: Tensor, format: Format, recipe: FP8, fallback: Tensor) -> Tensor:
    """Return the float32 scale for each element of `amax`.

    Where an amax is 0 or not finite, the scale is the matching element of `fallback`.
    """
    kernels = backend().kernels
    scale = _exact_quotient(format.largest * 2.0**-recipe.margin, amax)
    scale = kernels.clamp(scale, 1 / _SCALE_LIMIT, _SCALE_LIMIT)
    if recipe.power_of_two:  # Rump's "unit in the first place" rounds down to a power of two
        spread = scale * (2.0**23 + 1)
        scale = spread - spread * (1 - 2.0**-24)
    return kernels.where(amax * 0.0 < amax, scale, fallback)


def inverse_of(scale: Tensor) -> Tensor:
    """Return `1 / scale`, correctly rounded to float32."""
    return _exact_quotient(1.0, scale)


def _exact_quotient(numerator: float, denominator: Tensor) -> Tensor:
    """Divide in float64, because Paddle's float32 division can be one bit off on Intel CPUs.

    float64 has over twice the digits of float32, so rounding twice gives the correct result.
    """
    tensors = backend().tensors
    wide = tensors.cast(denominator, "float64")
    # Frameworks divide a number by a tensor through its reciprocal, which adds a rounding.
    return tensors.cast((wide * 0.0 + numerator) / wide, "float32")
