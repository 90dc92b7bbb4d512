"""The files of `torch.save`, read and written without PyTorch."""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.interfaces.weights import WeightFormat
from polymp.native.arrays import numpy_dtype
from polymp.weight_files import pickles
from polymp.weight_files.pickles import Call, Named, Persistent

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
    "complex64": "torch.ComplexFloatStorage",
    "complex128": "torch.ComplexDoubleStorage",
}
# Newer dtypes have no class of storage. Their tensors lie in bytes, and name the dtype themselves.
_NEWER_DTYPES = (
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    "uint16", "uint32", "uint64",
)  # fmt: skip
_UNREADABLE = (
    "sparse_tensor", "sparse_csr_tensor", "qtensor", "nested_tensor", "wrapper_subclass",
    "meta_tensor_no_storage", "device_tensor_from_numpy", "device_tensor_from_cpu_tensor",
)  # fmt: skip
# Quantized tensors are not read, but in the old format their sizes lead to the next storage.
_QUANTIZED_STORAGES = {
    "torch.QInt8Storage": "int8",
    "torch.QUInt8Storage": "uint8",
    "torch.QUInt4x2Storage": "uint8",
    "torch.QUInt2x4Storage": "uint8",
    "torch.QInt32Storage": "int32",
}
_REBUILD = "torch._utils._rebuild_tensor_v2"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


@dataclass
class _Storage:
    dtype: np.dtype[Any]
    data: bytes = b""


@dataclass(eq=False)
class _Tensor(pickles.Deferred):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    pending: Mapping[str, bool] | None
    """A view may owe its storage a negation ("neg") or a conjugation ("conj")."""

    def array(self) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        size, pending = self.dtype.itemsize, self.pending or {}
        strides = [stride * size for stride in self.strides]
        # The constructor refuses a view that reaches outside its buffer.
        values = np.ndarray(self.shape, self.dtype, self.storage.data, self.start * size, strides)
        values = np.asarray(values.conj()) if pending.get("conj") else values
        return np.asarray(-values) if pending.get("neg") else values


def _tensor(storage: _Storage, start: int, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    """Stand in for `_rebuild_tensor_v2`. The rest is `requires_grad`, hooks, and maybe metadata."""
    return _Tensor(storage, start, shape, strides, storage.dtype, rest[2] if rest[2:] else None)


def _newer_tensor(storage: _Storage, start: int, shape: Any, strides: Any, *rest: Any) -> object:
    """Stand in for `_rebuild_tensor_v3`, which has the dtype before the metadata."""
    _, _, dtype, *metadata = rest
    if dtype not in _NEWER_DTYPES:
        return pickles.UnreadableTensor()
    pending = metadata[0] if metadata else None
    return _Tensor(storage, start, shape, strides, numpy_dtype(dtype), pending)


_ALLOWED_GLOBALS = {
    _REBUILD: _tensor,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v3": _newer_tensor,
    # A tensor with attributes, or of a subclass, wraps the call that builds the plain one.
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    "torch.Tensor": pickles.Inert,
    **{f"torch._utils._rebuild_{kind}": pickles.UnreadableTensor for kind in _UNREADABLE},
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch.Size": tuple,
    "torch.storage.UntypedStorage": "uint8",
    **{storage: dtype for dtype, storage in _STORAGES.items()},
    **{f"torch.{dtype}": dtype for dtype in _NEWER_DTYPES},
    **_QUANTIZED_STORAGES,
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
        for member in archive.infolist():
            if member.CRC == 0:  # as after `set_crc32_options(False)`; None turns the check off
                member.CRC = None  # type: ignore[assignment]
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
    if array.dtype.name not in _STORAGES:
        raise SetupError(f"polymp does not write {array.dtype} for PyTorch. Choose safetensors.")
    storage = Persistent(("storage", Named(_STORAGES[array.dtype.name]), key, "cpu", array.size))
    strides = tuple(stride // array.itemsize for stride in array.strides)
    hooks = Call(Named("collections.OrderedDict"), ())
    return Call(Named(_REBUILD), (storage, 0, array.shape, strides, False, hooks))
