"""The folders of `oneflow.save`, read and written without OneFlow."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.interfaces.weights import WeightFormat
from polymp.native.arrays import numpy_dtype
from polymp.weight_files import pickles

_PICKLE = "pickled_data"
_LEGACY_MARK = "snapshot_done"
_DTYPES = {
    "float64": "kDouble",
    "float32": "kFloat",
    "float16": "kFloat16",
    "bfloat16": "kBFloat16",
    "int64": "kInt64",
    "int32": "kInt32",
    "int8": "kInt8",
    "uint8": "kUInt8",
    "bool": "kBool",
}


class OneFlowFormat(WeightFormat):
    """A pickle that names a folder for each tensor, which holds its description and its bytes."""

    suffixes = ()
    folder_contents = (_PICKLE, _LEGACY_MARK, "*/meta", "*/out")

    def recognises(self, path: Path) -> bool:
        return (path / _PICKLE).is_file() or (path / _LEGACY_MARK).is_file()

    def read(self, path: Path) -> object:
        if not (path / _PICKLE).is_file():
            return {each.name: _read_tensor(each) for each in path.iterdir() if each.is_dir()}

        class Tensor(pickles.Deferred):
            def array(self) -> Array:
                name = self.state["path"]
                if Path(name).name != name or name == "..":
                    raise ValueError(f"it names {name}, which lies outside it")
                return _read_tensor(path / name)

        with (path / _PICKLE).open("rb") as file:
            content = pickles.load(file, {"oneflow.Tensor": Tensor, "oneflow.nn.Parameter": Tensor})
        return pickles.resolved(content["data"])

    def write(self, path: Path, arrays: Mapping[str, Array]) -> None:
        path.mkdir()
        tensors = {}
        for number, (name, array) in enumerate(arrays.items()):
            folder = path / f"tensor_{number}"
            folder.mkdir()
            if array.dtype.name == "bfloat16":  # `oneflow.load` cannot read it
                array = array.astype(np.float32)
            if array.dtype.name not in _DTYPES:
                raise SetupError(f"{name} is {array.dtype}, which OneFlow does not have.")
            sizes = "".join(f"  dim: {size}\n" for size in array.shape)
            dtype = _DTYPES[array.dtype.name]
            (folder / "meta").write_text(f"shape {{\n{sizes}}}\ndata_type: {dtype}\n")
            (folder / "out").write_bytes(array.tobytes())
            tensors[name] = pickles.Instance(pickles.Named("oneflow.Tensor"), {"path": folder.name})
        (path / _PICKLE).write_bytes(pickles.dumps({"protocol_version": 1, "data": tensors}))


def _read_tensor(folder: Path) -> Array:
    meta = (folder / "meta").read_text()
    shape = [int(size) for size in re.findall(r"dim: (\d+)", meta)]
    (stored,) = re.findall(r"data_type: (\w+)", meta)
    dtype = {theirs: ours for ours, theirs in _DTYPES.items()}[stored]
    written_as = "float32" if dtype == "bfloat16" else dtype  # whatever the description says
    values = np.frombuffer((folder / "out").read_bytes(), written_as).reshape(shape)
    return values.astype(numpy_dtype(dtype), copy=False)
