"""Reading and filling a model's tensors, including complex and FP8 ones.

polymp computes in neither, but a model may keep them as buffers, such as a table of rotations.
"""

from __future__ import annotations

import numpy as np

from polymp.interfaces.types import DTYPES, Array, Tensor
from polymp.native.arrays import exact_array, tensor, to_numpy
from polymp.registry import backend


def dtype_of(value: Tensor) -> str:
    """Return the name of a tensor's dtype, without its framework's prefix."""
    return backend().tensors.dtype(value).rpartition(".")[2]


def family(dtype: str) -> str:
    """Return "float", "complex" or "integer". Loading casts only within a family."""
    return next((word for word in ("float", "complex") if word in dtype), "integer")


def as_array(value: Tensor) -> Array:
    """Copy a tensor's exact values into NumPy. FP8 comes as float32."""
    if (dtype := dtype_of(value)) in DTYPES:
        return exact_array(value)
    is_float = family(dtype) == "float"
    return to_numpy(backend().tensors.cast(value, "float32") if is_float else value)


def fill(target: Tensor, values: Array) -> None:
    """Copy values into a tensor, casting them to its dtype."""
    tensors, dtype = backend().tensors, dtype_of(target)
    if dtype in DTYPES:
        exact = values.astype(np.float32) if values.dtype.name.startswith("float8") else values
        source = tensor(exact, dtype, tensors.device(target))
    else:
        host_dtype = "float32" if family(dtype) == "float" else dtype
        source = tensors.over_host(np.array(values, host_dtype, order="C"))
    tensors.copy_(target, source)
