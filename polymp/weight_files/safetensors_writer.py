"""Writing a safetensors file a tensor at a time, where the library wants them all in memory."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.native.arrays import contiguous
from polymp.weight_files.safetensors_reader import CODES

_HEADER_BYTES_A_TENSOR = 512


def write_one_by_one(path: Path, arrays: Iterable[tuple[str, Array]], count: int) -> list[str]:
    """Write at most `count` named arrays for PyTorch, and return their dtypes.

    The header comes first in the file but is known last, so it is padded to a fixed length.
    """
    room, end, dtypes = _HEADER_BYTES_A_TENSOR * (count + 1), 0, []
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    with path.open("wb") as file:
        start = file.write(room.to_bytes(8, "little"))
        file.seek(start + room)
        for name, array in arrays:
            span = [end, end := end + file.write(contiguous(array).reshape(-1).view(np.uint8).data)]
            dtypes.append(array.dtype.name)
            header[name] = {"dtype": CODES[dtypes[-1]], "shape": array.shape, "data_offsets": span}
        if len(text := json.dumps(header).encode()) > room:
            raise SetupError("The tensors' names are too long for a safetensors file.")
        file.seek(start)
        file.write(text.ljust(room))
    return dtypes
