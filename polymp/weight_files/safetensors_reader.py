"""Reading safetensors files, a tensor or a slice at a time."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from polymp.interfaces.types import Array
from polymp.native.arrays import numpy_dtype
from polymp.support.mapped_files import MappedFile

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# The library does not give these to NumPy, so their bytes are read directly.
_RAW_DTYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64"}
CODES = {name: code for code, name in (_DTYPES | _RAW_DTYPES).items()}
_LENGTH_BYTES = 8  # a file begins with the length of its JSON header


def recognises(path: Path) -> bool:
    """Tell safetensors by content, since `paddle.save` writes them under any name it is given."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        return file.read(1) == b"{" and length < path.stat().st_size


class LazyTensor:
    """A tensor of a safetensors file, which is read only when it is indexed."""

    def __init__(self, file: MappedFile, name: str) -> None:
        self._file, self._name, stored = file, name, file.handle.get_slice(name)
        self.shape, self._code = tuple(stored.get_shape()), stored.get_dtype()
        self.dtype = numpy_dtype(_DTYPES.get(self._code) or _RAW_DTYPES[self._code])

    def __getitem__(self, index: Any) -> Array:
        self._file.check_unchanged()
        if self._code in _RAW_DTYPES:
            return np.asarray(self._read_raw()[index])
        if index is ...:
            return self._file.read(lambda handle: handle.get_tensor(self._name))
        return self._file.read(lambda handle: handle.get_slice(self._name)[index])

    def _read_raw(self) -> Array:
        with self._file.path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            start, _ = header[self._name]["data_offsets"]
            values = np.fromfile(file, self.dtype, math.prod(self.shape), offset=start)
        return values.reshape(self.shape)


def read(path: Path) -> tuple[dict[str, LazyTensor], list[str], dict[str, str]]:
    """Return a file's tensors, the names of those whose dtype is unknown, and its metadata."""
    mapped = MappedFile(path)
    file = mapped.handle
    tensors, unknown = {}, []
    for name in file.keys():  # noqa: SIM118
        if (code := file.get_slice(name).get_dtype()) in _DTYPES or code in _RAW_DTYPES:
            tensors[name] = LazyTensor(mapped, name)
        else:
            unknown.append(f"{name} ({code})")
    return tensors, unknown, file.metadata() or {}
