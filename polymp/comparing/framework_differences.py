"""Known habits of frameworks: differences from PyTorch that a right port has too.

A backend names its framework's habits in `BackendSpec.habits`. They apply to its own layers, and
not to those of `polymp.nn`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polymp import registry
from polymp.comparing.pairing.weights import WeightPair
from polymp.comparing.sketch import Sketch, norm_of
from polymp.comparing.trace import Layer, Record

BIASED_VARIANCE = "biased_running_variance"
"""Batch norm's running variance divides by n, where PyTorch's divides by n - 1."""
OLD_MOMENTUM = "momentum_of_the_old_value"
"""Batch norm's momentum is the share of the old statistic, where PyTorch's is that of the new."""

_MOST_UPDATES = 64


def has(layer: Layer, habit: str) -> bool:
    spec = registry.specs().get(layer.framework)
    return spec is not None and habit in spec.habits


def momentum(layer: Layer) -> float | None:
    """Return a batch norm's momentum as PyTorch counts it, if the trace has it."""
    value = layer.settings.get("momentum")
    if not isinstance(value, float):
        return None
    return 1 - value if has(layer, OLD_MOMENTUM) else value


class Excuse(NamedTuple):
    run: str
    """The run that has the habit."""
    error: float
    """The relative error that the habit does not explain."""
    bias: float
    """By how much the habit may make the two variances differ in the end."""


def excuse_variance(
    pair: WeightPair, values: Sequence[tuple[Sketch, Sketch]], records: tuple[Record, Record]
) -> Excuse | None:
    """Allow for a running variance that is biased in one run. `values` are from around a step."""
    layers = [weight.outline.layer(weight.stored.module) for weight in pair.sides]
    is_biased = [has(layer, BIASED_VARIANCE) for layer in layers]
    if pair.sides[0].role != "running_var" or is_biased[0] == is_biased[1]:
        return None
    side = is_biased.index(False)
    unbiased, biased = ([both[each] for both in values] for each in (side, 1 - side))
    sizes = _values_per_channel(pair.modules[side], records[side], unbiased[1].count)
    residue = _unexplained(unbiased, biased, sizes, momentum(layers[side]))
    bias = 1 / max(min(sizes, default=2) - 1, 1)
    return Excuse(pair.sides[1 - side].outline.name, residue / (unbiased[1].norm or 1.0), bias)


def _unexplained(
    unbiased: list[Sketch], biased: list[Sketch], sizes: list[float], share: float | None
) -> float:
    """Return the norm of what the bias does not explain of a step's two new variances.

    Both keep the same part of their old value. To that they add `share` of the batch's, which is
    n / (n - 1) times as large in the unbiased one.
    """
    if not sizes or min(sizes) <= 1:
        return np.inf
    low, high = (n / (n - 1) for n in (max(sizes), min(sizes)))
    before, after = (u.sums - low * b.sums for u, b in zip(unbiased, biased, strict=True))
    if share is None:
        kept = np.clip([before @ after / (before @ before or 1.0)], 0, 1)
    else:  # passes without gradients update the statistics too, but are not in the trace
        kept = (1 - share) ** np.arange(1, _MOST_UPDATES)
    best = min(kept, key=lambda each: norm_of(after - each * before))
    # Calls with batches of several sizes have factors between the two extremes.
    leeway = 2 * (high - low) * norm_of(biased[1].sums - best * biased[0].sums)
    return max(norm_of(after - best * before) - leeway, 0.0)


def _values_per_channel(module: str, record: Record, channels: int) -> list[float]:
    """Return n for each call of a batch norm."""
    layout = record.setting.get("layout", {})
    batches = max(layout.get("passes", 1) * layout.get("dp", 1), 1)
    outputs = [item for item in record.items if item.key[:2] == ("output", module)]
    return [output.sketch.count / (max(channels, 1) * batches) for output in outputs]
