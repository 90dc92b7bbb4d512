"""Moving values between NumPy and the framework."""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError, check_choice
from polymp.interfaces.types import DTYPES, FLOAT_DTYPES, Array, Tensor
from polymp.registry import backend

SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

# Not every framework has these, and none of them can index with them.
_WIDENED = {"uint16": "int64", "uint32": "int64", "uint64": "int64"}


def dtype_name(dtype: Any) -> str:
    """The plain name of a dtype given as a string, or as NumPy's or the framework's object."""
    name = getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2].lower()
    name = SHORT_NAMES.get(name, name)
    check_choice("dtype", name, DTYPES)
    return name


def tensor(data: Any, dtype: Any = None, device: str | None = None) -> Tensor:
    """A native tensor with a copy of `data`, local to this rank and on the mesh's device.

    float64 becomes float32 unless `dtype` says otherwise.
    """
    tensors = backend().tensors
    if tensors.is_tensor(data):
        dtype = dtype or tensors.dtype(data)
        data = to_numpy(data)
    array = np.asarray(data)
    source = array.dtype.name
    if source not in DTYPES and source not in _WIDENED:
        raise SetupError(f"Cannot make a tensor from values of dtype {source}; pass numbers.")
    target = dtype_name(dtype or {**_WIDENED, "float64": "float32"}.get(source, source))
    host = np.asarray(array, "float32" if target == "bfloat16" else target, order="C")
    return tensors.cast(tensors.from_numpy(host, device or current_mesh().device), target)


def to_numpy(value: Any) -> Array:
    """A NumPy copy of a native tensor. bfloat16 comes back as float32, which holds it exactly."""
    tensors = backend().tensors
    if not tensors.is_tensor(value):
        return np.array(value)
    if tensors.dtype(value) == "bfloat16":
        value = tensors.cast(backend().autograd.detach(value), "float32")
    return tensors.to_numpy(value)


def exact_array(value: Tensor) -> Array:
    """A NumPy copy in the tensor's own dtype, also if that is bfloat16."""
    return to_numpy(value).astype(numpy_dtype(backend().tensors.dtype(value)), copy=False)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # only now, since it can take most of a second

        kind: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(kind)
    return np.dtype(name)


def array_at(
    address: int,
    shape: tuple[int, ...],
    code: str,
    owner: object,
    strides: tuple[int, ...] | None = None,
) -> Array:
    """An array over a framework's memory, which keeps the owner of that alive."""
    layout = {"data": (address, False), "shape": shape, "typestr": code, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner))


def contiguous(array: Array) -> Array:
    """Writers store an array's memory, which is not the values of a transposed view."""
    return np.asarray(array, order="C")


def is_float_dtype(name: str) -> bool:
    return name in FLOAT_DTYPES


def is_floating(value: object) -> bool:
    tensors = backend().tensors
    return tensors.is_tensor(value) and tensors.dtype(value) in FLOAT_DTYPES  # type: ignore[arg-type]


def numel(value: Tensor) -> int:
    return math.prod(value.shape)


def itemsize(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def nbytes(value: Tensor) -> int:
    return numel(value) * itemsize(backend().tensors.dtype(value))
