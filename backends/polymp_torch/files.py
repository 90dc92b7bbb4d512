"""The files of `torch.save`, read and written without PyTorch."""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from polymp.interfaces.types import Array
from polymp.interfaces.weights import WeightFormat
from polymp.native.arrays import numpy_dtype
from polymp.porting import pickles
from polymp.porting.pickles import Call, Named, Persistent

_STORAGES = {
    "float64": "torch.DoubleStorage",
    "float32": "torch.FloatStorage",
    "float16": "torch.HalfStorage",
    "bfloat16": "torch.BFloat16Storage",
    "int64": "torch.LongStorage",
    "int32": "torch.IntStorage",
    "int16": "torch.ShortStorage",
    "int8": "torch.CharStorage",
    "uint8": "torch.ByteStorage",
    "bool": "torch.BoolStorage",
}
_REBUILD = "torch._utils._rebuild_tensor_v2"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


@dataclass
class _Storage:
    dtype: np.dtype[Any]
    data: bytes = b""


class _Tensor(pickles.Deferred):
    def __init__(self, storage: _Storage, start: int, shape: Any, strides: Any, *_: Any) -> None:
        self._view = storage, start, shape, strides

    def array(self) -> Array:
        storage, start, shape, strides = self._view
        size = storage.dtype.itemsize
        if 0 in shape:
            return np.empty(shape, storage.dtype)
        # The constructor refuses a view that reaches outside its buffer.
        strides = [stride * size for stride in strides]
        return np.ndarray(shape, storage.dtype, storage.data, start * size, strides)


_ALLOWED_GLOBALS = {
    _REBUILD: _Tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch.Size": tuple,
    **{storage: dtype for dtype, storage in _STORAGES.items()},
}


class TorchFormat(WeightFormat):
    suffixes = (".pt", ".pth", ".bin", ".ckpt")

    def read(self, path: Path) -> object:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            return pickles.resolved((_read_zip if is_zip else _read_legacy)(file))

    def write(self, path: Path, arrays: Mapping[str, Array]) -> None:
        tensors = {
            name: _rebuild_call(str(n), each) for n, (name, each) in enumerate(arrays.items())
        }
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickles.dumps(tensors))
            archive.writestr("archive/byteorder", "little")
            for number, array in enumerate(arrays.values()):
                archive.writestr(f"archive/data/{number}", array.tobytes())
            archive.writestr("archive/version", "3\n")


def _read_zip(file: IO[bytes]) -> object:
    storages: dict[str, _Storage] = {}
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{folder}/data.pkl") as pickled:
            content = pickles.load(
                pickled, _ALLOWED_GLOBALS, functools.partial(_storage_for, storages)
            )
        for key, storage in storages.items():
            storage.data = archive.read(f"{folder}/data/{key}")
    return content


def _read_legacy(file: IO[bytes]) -> object:
    """Read the format before PyTorch 1.6: five pickles, then each storage after its length."""
    if pickles.load(file) != _LEGACY_MAGIC:
        raise ValueError("it is not a file of torch.save")
    for _ in ("protocol", "system"):
        pickles.load(file)
    storages: dict[str, _Storage] = {}
    content = pickles.load(file, _ALLOWED_GLOBALS, functools.partial(_storage_for, storages))
    for key in pickles.load(file):
        count = int.from_bytes(file.read(8), "little")
        storages[key].data = file.read(count * storages[key].dtype.itemsize)
    return content


def _storage_for(storages: dict[str, _Storage], reference: Any) -> _Storage:
    _, dtype, key, *_ = reference
    if dtype not in _STORAGES:
        raise ValueError("it holds a tensor of a dtype that polymp does not read")
    return storages.setdefault(key, _Storage(numpy_dtype(dtype)))


def _rebuild_call(key: str, array: Array) -> Call:
    storage = Persistent(("storage", Named(_STORAGES[array.dtype.name]), key, "cpu", array.size))
    strides = tuple(stride // array.itemsize for stride in array.strides)
    hooks = Call(Named("collections.OrderedDict"), ())
    return Call(Named(_REBUILD), (storage, 0, array.shape, strides, False, hooks))
