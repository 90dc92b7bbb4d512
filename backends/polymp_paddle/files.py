"""The files of `paddle.save`, read and written without Paddle."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polymp.interfaces.types import Array
from polymp.interfaces.weights import PolympState, WeightFormat
from polymp.native.arrays import numpy_dtype
from polymp.weight_files import pickles

UNNAMED = "_eager_param_base"
"""Begins the names of polymp's parameters. Paddle's layers name theirs, as in "linear_0.w_0"."""
_INTERNAL_NAMES = "StructuredToParameterName@@"
_SLICED_TENSORS = "UnpackBigParamInfor@@"


class PaddleFormat(WeightFormat):
    """A pickle of NumPy arrays, in which uint16 means bfloat16."""

    suffixes = (".pdparams",)

    def read(self, path: Path) -> object:
        with path.open("rb") as file:
            content = pickles.load(file, {"builtins.tuple": tuple, "__builtin__.tuple": tuple})
        return _as_plain_arrays(pickles.resolved(content))

    def write(self, path: Path, arrays: Mapping[str, Array]) -> None:
        stored = {
            name: array.view(np.uint16) if array.dtype.name == "bfloat16" else array
            for name, array in arrays.items()
        }
        with path.open("wb") as file:
            pickle.dump(stored | {_INTERNAL_NAMES: {name: name for name in arrays}}, file, 4)


def _as_plain_arrays(content: Any) -> Any:
    match content:
        case (str(), np.ndarray() as array):  # a nested tensor comes with its internal name
            return _as_plain_arrays(array)
        case np.ndarray() if content.dtype == np.uint16:
            return content.view(numpy_dtype("bfloat16"))
        case dict():
            names = content.pop(_INTERNAL_NAMES, {})
            for name, cut in content.pop(_SLICED_TENSORS, {}).items():
                pieces = [content.pop(piece) for piece in cut["slices"]]
                content[name] = np.concatenate(pieces).reshape(cut["OriginShape"])
            plain = {key: _as_plain_arrays(value) for key, value in content.items()}
            matrices = [
                names.get(key) for key, each in plain.items() if getattr(each, "ndim", 0) == 2
            ]
            is_polymps = matrices and all(str(name).startswith(UNNAMED) for name in matrices)
            return PolympState(plain) if is_polymps else plain
    return content
