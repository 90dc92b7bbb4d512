"""The example that a ported model keeps, by which it can be checked without the original."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from polymp.errors import PolympError, SetupError
from polymp.interfaces.types import Array, Module
from polymp.native.arrays import tensor, to_numpy
from polymp.native.patching import evaluating
from polymp.porting.interpreter import getter
from polymp.porting.program import Signature
from polymp.registry import backend
from polymp.support.tree import tree_leaves

TOLERANCE = 1e-3
"""The largest gap to the original's outputs, as a share of their size, on any backend."""
ROUNDING = "rounding"
"""Where a sample has how far float32 moved the original's own outputs, if that was measured."""
_KEPT_VALUES = 4096


def sample_of(inputs: Mapping[str, Array], outputs: list[Array]) -> dict[str, Array]:
    """Return the arrays to store: the inputs, and each output's shape and some of its values."""
    sample = {f"input/{name}": values for name, values in inputs.items()}
    for index, values in enumerate(outputs):
        sample[f"shape/{index}"] = np.array(values.shape, np.int64)
        sample[f"output/{index}"] = _thinned(values)
    return sample


def inputs_of(signature: Signature, sample: Mapping[str, Array]) -> dict[str, Array]:
    if missing := [name for name in signature.inputs if f"input/{name}" not in sample]:
        raise SetupError(f"The model's sample lacks {missing[0]}. Copy or port the model again.")
    return {name: sample[f"input/{name}"] for name in signature.inputs}


def resampled(model: Module, signature: Signature, sample: Mapping[str, Array]) -> dict[str, Array]:
    """Return the sample with this model's outputs."""
    inputs = inputs_of(signature, sample)
    return {**sample, **sample_of(inputs, outputs_of(model, signature, inputs))}


def outputs_of(model: Module, signature: Signature, inputs: Mapping[str, Array]) -> list[Array]:
    """Call a port in evaluation mode. An input that is missing is left out."""
    given = {
        n: tensor(inputs[n], x.dtype) if n in inputs else None for n, x in signature.inputs.items()
    }
    kwargs = {key: getter(value)(given) for key, value in signature.parameters.items()}
    with evaluating(model), backend().autograd.no_grad():
        leaves = tree_leaves(model(**kwargs))
    return [to_numpy(leaf) for leaf in leaves if backend().tensors.is_tensor(leaf)]


def tolerance_of(sample: Mapping[str, Array]) -> float:
    """No backend can come closer to the original than its own rounding lets it."""
    return max(TOLERANCE, 10 * float(np.max(sample.get(ROUNDING, 0))))


def check_sample(model: Module, signature: Signature, sample: Mapping[str, Array]) -> float:
    """Run the sample in evaluation mode, and return the largest gap to the original's outputs."""
    found = sample_of({}, outputs_of(model, signature, inputs_of(signature, sample)))
    expected = {key: x for key, x in sample.items() if key.startswith(("shape/", "output/"))}
    is_alike = found.keys() == expected.keys() and all(
        np.array_equal(found[key], values) if "shape/" in key else found[key].shape == values.shape
        for key, values in expected.items()
    )
    if not is_alike:
        raise PolympError("The model's outputs have other shapes than the original's had.")
    gap = max((relative_gap(found[key], values) for key, values in expected.items()), default=0.0)
    if gap > (allowed := tolerance_of(sample)):
        raise PolympError(
            f"On {backend().name}, the model's outputs differ from the original's by {gap:.1e} of "
            f"their size, where {allowed:.2g} is allowed. Do not use this port there."
        )
    return gap


def relative_gap(found: Array, expected: Array) -> float:
    """The largest difference over the largest expected value. Inf and NaN must be the same."""
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    is_ordinary = np.abs(expected) < 1e30  # a masked score would hide every other value
    if not np.allclose(found[~is_ordinary], expected[~is_ordinary], equal_nan=True):
        return np.inf
    gap = np.abs(found[is_ordinary] - expected[is_ordinary]).max(initial=0)
    size = np.abs(expected[is_ordinary]).max(initial=0)
    return float(gap / max(size, 1e-6)) if np.isfinite(gap) else np.inf


def _thinned(values: Array) -> Array:
    count = min(values.size, _KEPT_VALUES)
    return values.reshape(-1)[np.arange(count) * values.size // max(count, 1)]
