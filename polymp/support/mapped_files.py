"""Reading a safetensors file without keeping what has been read in memory."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

_MAPPED_BYTES = 4 * 2**20


class MappedFile:
    """The library maps a file, whose pages then count as the process's until it is closed."""

    def __init__(self, path: Path) -> None:
        self.path, self._read_bytes = path, 0
        self._handle: Any = None
        self._opened_as = self._identity()

    def check_unchanged(self) -> None:
        if self._identity() != self._opened_as:
            raise OSError("it has changed since it was opened")

    def _identity(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    @property
    def handle(self) -> Any:
        if self._handle is None:
            self._handle, self._read_bytes = safe_open(self.path, "numpy"), 0
        return self._handle

    def read(self, reader: Callable[[Any], Any]) -> NDArray[Any]:
        """Return the array that `reader` copies out of the library's handle."""
        values = np.asarray(reader(self.handle))
        self._read_bytes += values.nbytes
        if self._read_bytes > _MAPPED_BYTES:
            self._handle = None
        return values
