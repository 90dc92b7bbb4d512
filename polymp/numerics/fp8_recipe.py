"""The settings of FP8 training, and how they turn an amax into a scale."""

from __future__ import annotations

from collections.abc import Callable, Iterable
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
    """A recipe for the precision "fp8". A scale is the format's maximum / amax / 2**margin.

    Args:
        scaling: "delayed" takes the largest amax of the last `window` steps, and the current
            tensor's until that many have passed. "current" always takes the current tensor's.
        power_of_two: Round scales down to powers of two, so that scaling loses no bit.
        layers: The linears to run in FP8: name patterns, classes or layers, each standing for the
            linears inside it too, or a function of a linear's name and the linear. By default all
            but the output head.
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


def scales_from(amax: Tensor, format: Format, recipe: FP8, fallback: Tensor) -> Tensor:
    """Elementwise. Where the amax is 0 or not finite, the scale is `fallback`."""
    kernels = backend().kernels
    # A number over a tensor would be a product with its reciprocal, which rounds twice.
    scale = (amax * 0.0 + format.largest * 2.0**-recipe.margin) / amax
    scale = kernels.clamp(scale, 1 / _SCALE_LIMIT, _SCALE_LIMIT)
    if recipe.power_of_two:  # Rump's "unit in the first place"
        spread = scale * (2.0**23 + 1)
        scale = spread - spread * (1 - 2.0**-24)
    return kernels.where(amax * 0.0 < amax, scale, fallback)


def inverse_of(scale: Tensor) -> Tensor:
    return (scale * 0.0 + 1.0) / scale
