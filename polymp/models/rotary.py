"""The frequencies of rotary positions, from a config's `rope_theta` and `rope_scaling`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from polymp.errors import SetupError, check_number
from polymp.interfaces.types import Array

_REQUIRED_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rotary keys of a `config.json`, read with the precedence that transformers has.

    `rope_scaling` replaces the newer `rope_parameters` whole, and what either holds wins over the
    keys beside it.
    """
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    nested = config.get(key) or {}
    if not isinstance(nested, Mapping) or any(isinstance(v, Mapping) for v in nested.values()):
        raise SetupError(f"{key} is {nested!r}; it must be one object for all layers.")
    inner = {
        name: nested[name] for name in ("rope_theta", "partial_rotary_factor") if name in nested
    }
    if nested and (length := config.get("original_max_position_embeddings")):
        nested = {**nested, "original_max_position_embeddings": length}
    return {**inner, "rope_scaling": nested or None}


def check(theta: float, scaling: Mapping[str, Any] | None) -> None:
    check_number("rope_theta", theta, bounds="()")
    if not isinstance(scaling := scaling or {}, Mapping):
        raise SetupError(f"rope_scaling is {scaling!r}; it must be an object.")
    if (kind := _kind(scaling)) not in _REQUIRED_SETTINGS:
        raise SetupError(
            f"The config sets rope_scaling to {kind!r}; polymp implements only "
            f"{list(_REQUIRED_SETTINGS)}."
        )
    for name in _REQUIRED_SETTINGS[kind]:
        check_number(f"rope_scaling's {name}", scaling.get(name), bounds="()")


def frequencies(width: int, theta: float, scaling: Mapping[str, Any] | None) -> Array:
    """Return the angle per position, in radians, for each pair of a head's `width` features."""
    result: Array = float(theta) ** -(np.arange(0, width, 2) / width)
    if scaling and _kind(scaling) == "linear":
        result /= scaling["factor"]
    elif scaling and _kind(scaling) == "llama3":
        factor, low, high, length = (scaling[name] for name in _REQUIRED_SETTINGS["llama3"])
        # High frequencies stay, low ones are divided by the factor, and those between blend.
        kept = np.clip((length * result / (2 * math.pi) - low) / (high - low), 0, 1)
        result *= kept + (1 - kept) / factor
    return result.astype(np.float32)


def _kind(scaling: Mapping[str, Any]) -> str:
    return str(scaling.get("rope_type", scaling.get("type", "default")))
