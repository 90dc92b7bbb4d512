"""Working out an optimizer's settings from what it did to a few elements of one weight.

The usual settings of Adam and of SGD are tried on the recorded gradients. Nothing is claimed unless
some of them reproduce every recorded update, so this also works for an optimizer written by hand.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from polymp.comparing.pairing.weights import Weight
from polymp.comparing.result import contrast
from polymp.interfaces.types import Array

_MOMENTA = (0, 0.5, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)
_PENALTIES = (0, 1e-5, 5e-5, 1e-4, 5e-4, 1e-3, 5e-3, 1e-2, 5e-2, 0.1)
_GRIDS: dict[str, dict[str, tuple[float, ...]]] = {
    "Adam": {
        "beta1": _MOMENTA,
        "beta2": (0.9, 0.95, 0.98, 0.99, 0.995, 0.997, 0.999, 0.9999),
        "epsilon": tuple(10.0**power for power in range(-12, -2)),
        "L2 penalty": _PENALTIES,
    },
    "SGD": {"momentum": _MOMENTA, "Nesterov flag": (0, 1), "weight decay": _PENALTIES},
}
_FLOAT32 = 2**-23


@dataclass(frozen=True)
class Fit:
    """An optimizer that reproduces the updates."""

    name: str
    settings: dict[str, set[float]]
    """For each setting, the values that fit about equally well."""
    rates: Array
    """The learning rate in each step."""
    decay: float
    """AdamW's decoupled weight decay."""


def fit(weights: Array, gradients: Array) -> Fit | None:
    """Fit an optimizer to elements by step. `weights` begins with the initial ones."""
    if not (np.isfinite(weights).all() and np.isfinite(gradients).all() and gradients.any()):
        return None
    updates = np.diff(weights, axis=0)
    rounding = _FLOAT32 * np.linalg.norm(weights[1:])
    for name, grid in reversed(_GRIDS.items()):
        candidates = np.array(list(itertools.product(*grid.values())))
        steps = _directions(name, candidates, weights[:-1], gradients)
        decayed = np.broadcast_to(weights[:-1] * (name == "Adam"), steps.shape)
        # In each step, update = -rate * direction - rate * decay * weight.
        terms = np.stack([steps, decayed], axis=-1)
        factors = np.linalg.pinv(terms) @ -updates[..., None]
        residues = np.linalg.norm((terms @ factors)[..., 0] + updates, axis=(1, 2))
        best = int(residues.argmin())
        if residues[best] <= 1e-4 * np.linalg.norm(updates) + rounding:
            fitting = candidates[residues <= 2 * residues[best] + rounding / 10]
            rates, shrinking = factors[best, :, :, 0].T
            decay = float(shrinking.sum() / (rates.sum() or 1))
            settings = {setting: set(fitting[:, n]) for n, setting in enumerate(grid)}
            return Fit(name, settings, rates, decay)
    return None


def _directions(name: str, candidates: Array, weights: Array, gradients: Array) -> Array:
    """Return each candidate's updates at a rate of 1, by candidate, step and element."""
    *settings, penalty = candidates.T[..., None]
    first = second = np.zeros((len(candidates), weights.shape[1]))
    found = []
    for step, (weight, gradient) in enumerate(zip(weights, gradients, strict=True), 1):
        gradient = gradient + penalty * weight
        if name == "SGD":
            momentum, nesterov = settings
            first = momentum * first + gradient
            found.append(np.where(nesterov, gradient + momentum * first, first))
        else:
            beta1, beta2, epsilon = settings
            first = beta1 * first + (1 - beta1) * gradient
            second = beta2 * second + (1 - beta2) * gradient**2
            root = np.sqrt(second / (1 - beta2**step))
            found.append(first / (1 - beta1**step) / (root + epsilon))
    return np.stack(found, axis=1)


def history(weight: Weight) -> tuple[Array, Array]:
    """Return a weight's sampled elements in each step that has them, and their gradients."""
    values, gradients = [], []
    for record in weight.outline.records:
        if not (item := weight.at(record)):
            break
        values.append(item.sketch.samples)
        gradient = weight.at(record, "weight_grad")
        gradients.append((gradient.sketch if gradient else item.sketch.zeroed()).samples)
    return np.array(values), np.array(gradients[1:])


def difference(runs: tuple[str, str], first: Fit, second: Fit, step: int) -> str:
    """Say how two runs' optimizers differ in a step, or return an empty text."""
    found = "; ".join(_differences(runs, first, second, step))
    return found and f"{found}."


def _differences(runs: tuple[str, str], first: Fit, second: Fit, step: int) -> Iterator[str]:
    if first.name != second.name:
        yield f"the optimizer acts like {contrast(runs, first.name, second.name)}"
        return
    for setting, values in first.settings.items():
        if values.isdisjoint(others := second.settings[setting]):
            both = contrast(runs, _span(values), _span(others))
            yield f"a different {setting}: the updates fit {first.name} with {both}"
    rates = float(first.rates[step - 1]), float(second.rates[step - 1])
    if not math.isclose(*rates, rel_tol=2e-4):
        what = "learning rate" if step == 1 else "schedule: in this step the rate is"
        yield f"a different {what}{':' * (step == 1)} {contrast(runs, *rates)}"
    decays = round(first.decay, 3) + 0.0, round(second.decay, 3) + 0.0
    if not math.isclose(*decays, rel_tol=0.05, abs_tol=1.5e-3):
        yield f"a different weight decay: {contrast(runs, *decays)}"


def _span(values: set[float]) -> str:
    return " to ".join(dict.fromkeys(f"{each:g}" for each in (min(values), max(values))))
