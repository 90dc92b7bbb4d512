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
from polymp.native import placeholders
from polymp.registry import backend

SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

# Not every framework has these, and none of them can index with them.
_WIDENED = {"uint16": "int64", "uint32": "int64", "uint64": "int64"}


def dtype_name(dtype: Any) -> str:
    """Return the plain name of a dtype given as a string, or as NumPy's or a framework's object."""
    if type(dtype) is str and dtype in DTYPES:
        return dtype
    name = getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2].lower()
    name = SHORT_NAMES.get(name, name)
    check_choice("dtype", name, DTYPES)
    return name


def tensor(data: Any, dtype: Any = None, device: str | None = None) -> Tensor:
    """Copy `data` into a new tensor of the framework, local to this rank and without history.

    Args:
        data: A number, nested lists, a NumPy array or a tensor of the framework.
        dtype: A name such as "float32" or "bf16", or NumPy's or the framework's dtype. By default a
            tensor keeps its dtype. So does other data, except that float64 becomes float32, and
            uint16, uint32 and uint64 become int64.
        device: "cpu" or "cuda:N". By default the mesh's device.

    Raises:
        SetupError: `data` does not hold real numbers or booleans, or `dtype` is unknown.

    Example:
        >>> polymp.to_numpy(polymp.tensor([[1.0, 2.0]]))
        array([[1., 2.]], dtype=float32)
        >>> polymp.to_numpy(polymp.tensor([1, 2], "fp16"))
        array([1., 2.], dtype=float16)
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
    """Copy a tensor of the framework into a NumPy array.

    bfloat16 comes back as float32, which holds it exactly.

    Args:
        value: A tensor on any device, which may require a gradient, or anything else that
            `numpy.array` takes.

    Example:
        >>> polymp.to_numpy(polymp.tensor([0.5, 257.0], "bf16"))
        array([  0.5, 256. ], dtype=float32)
    """
    tensors = backend().tensors
    if not tensors.is_tensor(value):
        return np.array(value)
    placeholders.check_filled(value)
    if tensors.dtype(value) == "bfloat16":
        value = tensors.cast(backend().autograd.detach(value), "float32")
    return tensors.to_numpy(value)


def exact_array(value: Tensor) -> Array:
    """Copy a tensor into a NumPy array of the same dtype, even if that is bfloat16."""
    return to_numpy(value).astype(numpy_dtype(backend().tensors.dtype(value)), copy=False)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return NumPy's dtype of this name, including bfloat16 and the FP8 formats."""
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # on demand, since importing it can take most of a second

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
    """View the memory at `address` as an array of type string `code`, which keeps `owner` alive."""
    layout = {"data": (address, False), "shape": shape, "typestr": code, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner))


def contiguous(array: Array) -> Array:
    """Return the array in C order, since file writers store its memory and ignore its strides."""
    return np.asarray(array, order="C")


def is_float_dtype(name: str) -> bool:
    return name in FLOAT_DTYPES


def is_floating(value: object) -> bool:
    """Whether `value` is a tensor of the framework with a floating dtype."""
    tensors = backend().tensors
    return tensors.is_tensor(value) and tensors.dtype(value) in FLOAT_DTYPES  # type: ignore[arg-type]


def numel(value: Tensor) -> int:
    return math.prod(value.shape)


def form_of(value: Tensor) -> tuple[tuple[int, ...], str, str]:
    """Return a tensor's shape, dtype and device."""
    tensors = backend().tensors
    return tuple(value.shape), tensors.dtype(value), tensors.device(value)


def itemsize(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else numpy_dtype(dtype).itemsize


def nbytes(value: Tensor) -> int:
    return numel(value) * itemsize(backend().tensors.dtype(value))
