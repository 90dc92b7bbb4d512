"""Measuring how far a port's values are from the original's, and where they first part."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from polymp.interfaces.types import Array
from polymp.porting.capture.observing import Observation
from polymp.porting.sample import relative_gap

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 2e-4, 2e-3
# A gradient that should be zero, as of a key's bias, is all rounding error.
_NEGLIGIBLE_GRADIENT = 1e-3

_Key = TypeVar("_Key")


def value_gaps(found: Mapping[_Key, Array], expected: Mapping[_Key, Array]) -> dict[_Key, float]:
    """The gap in each expected tensor, as a share of its largest value."""
    return {
        key: relative_gap(found[key], x)
        if key in found and (found[key].shape, found[key].dtype) == (x.shape, x.dtype)
        else np.inf
        for key, x in expected.items()
    }


def gradient_gaps(found: Mapping[_Key, Array], expected: Mapping[_Key, Array]) -> dict[_Key, float]:
    """The gap in each gradient, by its norm, since rounding may flip a single ReLU."""
    sizes = {key: _norm(x) for key, x in expected.items()}
    floor = max(max(sizes.values(), default=0) * _NEGLIGIBLE_GRADIENT, 1e-30)
    return {
        key: _norm(found[key] - x) / max(sizes[key], floor)
        if key in found and found[key].shape == x.shape and _finite_alike(found[key], x)
        else np.inf
        for key, x in expected.items()
    }


def _norm(x: Array) -> float:
    return float(np.sqrt(np.square(x, dtype="float64").sum(where=np.isfinite(x))))


def _finite_alike(found: Array, expected: Array) -> bool:
    return bool((np.isfinite(found) | ~np.isfinite(expected)).all())


def first_differing_output(found: Observation, expected: Observation) -> str:
    """The name of the first layer to return something else. The model itself ends last."""
    shared = {key: x for key, x in expected.layer_outputs.items() if key in found.layer_outputs}
    gaps = value_gaps(found.layer_outputs, shared)
    return next((name for (name, _), gap in gaps.items() if gap > OUTPUT_TOLERANCE), "")


def first_differing_gradient(found: Observation, expected: Observation) -> str:
    """The name of the first layer that gets the right gradient, and passes on a wrong one."""
    shared = {key: x for key, x in expected.layer_gradients.items() if key in found.layer_gradients}
    gaps = gradient_gaps(found.layer_gradients, shared)
    wrong = {key for key, gap in gaps.items() if gap > GRADIENT_TOLERANCE}
    weights = gradient_gaps(found.gradients, expected.gradients)
    owners = {name.rpartition(".")[0] for name, gap in weights.items() if gap > GRADIENT_TOLERANCE}
    inside = owners | {name for (name, _), side in wrong if side == "output"}
    suspects = [
        call[0]
        for call in reversed(expected.layer_outputs)
        if (call, "output") not in wrong
        and ((call, "input") in wrong or any(_is_within(name, call[0]) for name in inside))
    ]
    # The backward pass meets a layer before those inside it, the innermost of which is to blame.
    return functools.reduce(lambda a, b: b if _is_within(b, a) else a, suspects, "")


def _is_within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")
