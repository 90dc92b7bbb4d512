"""Nested containers with tensors in them, as JSON and a list of arrays. Nothing is pickled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from polymp.interfaces.types import DTYPES, Array, Tensor
from polymp.native.arrays import exact_array, tensor
from polymp.registry import backend


def encode(value: Any, arrays: list[Array]) -> Any:
    """Return what JSON can hold, and append the tensors' values to `arrays`.

    Raises:
        TypeError: There is something else than dicts, lists, tuples, tensors and plain values.
    """
    tensors = backend().tensors
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        kind = "counter" if isinstance(value, Counter) else "dict"
        return {kind: [[encode(k, arrays), encode(v, arrays)] for k, v in value.items()]}
    if type(value) in (list, tuple):
        return {type(value).__name__: [encode(each, arrays) for each in value]}
    if tensors.is_tensor(value) and tensors.dtype(value) in DTYPES:
        arrays.append(exact_array(value))
        return {"tensor": [len(arrays) - 1, tensors.device(value) == "cpu"]}
    raise TypeError(f"it holds a {type(value).__name__}")


def decode(content: Any, read: Callable[[int], Array]) -> Any:
    """The inverse of `encode`. `read` gives an array by its place in the list."""
    if not isinstance(content, dict):
        return content
    ((kind, items),) = content.items()
    if kind in ("dict", "counter"):
        pairs = {decode(key, read): decode(value, read) for key, value in items}
        return Counter(pairs) if kind == "counter" else pairs
    if kind == "tensor":
        return _tensor(read(items[0]), is_on_host=items[1])
    return (tuple if kind == "tuple" else list)(decode(each, read) for each in items)


def _tensor(values: Array, is_on_host: bool) -> Tensor:
    return tensor(values, values.dtype.name, "cpu" if is_on_host else None)
