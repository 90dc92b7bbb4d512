"""Reading boxes of a checkpoint's tensors, however they were cut when they were written."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from polymp.checkpoint.manifest import NAME, Manifest, Part, damaged
from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.native.arrays import numpy_dtype
from polymp.support import storage
from polymp.support.mapped_files import MappedFile


class CheckpointReader:
    """An open checkpoint, whose files have the sizes that its manifest gives."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)
        self._files: dict[str, MappedFile] = {}
        self._last: tuple[Part, Array] | None = None
        for name, size in self.manifest.files.items():
            found = (folder / name).stat().st_size if (folder / name).is_file() else None
            if found != size:
                reason = "it is missing" if found is None else f"it has {found} of {size} bytes"
                raise damaged(folder / name, reason)

    def tensor(self, name: str) -> LazyTensor:
        return LazyTensor(self, name)

    def part(self, part: Part, dtype: np.dtype[Any]) -> Array:
        """Read one stored part, and check it against its checksum."""
        # A flat shard is up to three boxes for each dimension, which often lie in the same part.
        if self._last and self._last[0] is part:
            return self._last[1]
        path, self._last = self.folder / part.file, None
        try:
            if part.file not in self._files:  # only one stays open, to keep few pages mapped
                self._files = {part.file: MappedFile(path)}
            values = self._files[part.file].read(lambda handle: handle.get_tensor(part.key))
        except PermissionError as error:
            raise SetupError(f"Cannot read {path}: {storage.reason_of(error)}.") from error
        except (OSError, SafetensorError, TypeError, ValueError) as error:
            raise damaged(path, storage.reason_of(error)) from error
        if (checksum(values), list(values.shape), values.dtype) != (part.crc32, part.shape, dtype):
            raise damaged(path, f"the checksum of {part.key} is wrong")
        self._last = part, values
        return values


class LazyTensor:
    """A stored tensor that, when indexed with slices, reads only the parts that they touch."""

    def __init__(self, reader: CheckpointReader, name: str) -> None:
        self._reader, self._stored = reader, reader.manifest.tensors[name]
        self.shape, self.dtype = tuple(self._stored.shape), numpy_dtype(self._stored.dtype)

    def __getitem__(self, index: Any) -> Array:
        spans = [*(() if index is ... else index), *[slice(None)] * len(self.shape)]
        box = [range(size)[span] for size, span in zip(self.shape, spans, strict=False)]
        result, filled = np.zeros([len(side) for side in box], self.dtype), 0
        for part in self._stored.parts:
            common = [
                range(max(side.start, at), min(side.stop, at + size))
                for side, at, size in zip(box, part.offset, part.shape, strict=True)
            ]
            if all(common):
                values = self._reader.part(part, self.dtype)[_within(common, part.offset)]
                result[_within(common, [side.start for side in box])] = values
                filled += values.size
        if filled != result.size:
            raise damaged(self._reader.folder / NAME, "a tensor's parts do not tile it")
        return result


def checksum(values: Array) -> int:
    return zlib.crc32(values.reshape(-1).view(np.uint8).data)


def _within(box: list[range], origin: list[int]) -> tuple[slice, ...]:
    """Return the slices that select `box` from an array that begins at `origin`."""
    return tuple(
        slice(side.start - at, side.stop - at) for side, at in zip(box, origin, strict=True)
    )
