"""Writing one rank's files of a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from polymp.checkpoint.manifest import Part, StoredTensor
from polymp.checkpoint.reader import checksum
from polymp.interfaces.types import Array, Shape
from polymp.native.arrays import contiguous
from polymp.support import storage

# A file's tensors wait on the host until it is written.
_FILE_BYTES = 64 * 2**20
# A part is read whole, for its checksum, also by a rank that needs only some of it.
_PART_BYTES = 16 * 2**20


class RankWriter:
    """Collects one rank's parts of tensors, and writes them into safetensors files.

    A failure to write is raised only by `close`. The tensors may come out of collectives, which
    this rank must not leave while the others go on.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._waiting: dict[str, Array] = {}
        self._waiting_bytes = 0
        self._failure: OSError | None = None
        self._tensors: dict[str, StoredTensor] = {}
        self._files: dict[str, int] = {}

    def add(
        self, name: str, shape: Shape, dtype: str, boxes: Iterable[tuple[Shape, Array]]
    ) -> None:
        """Add this rank's boxes of a tensor of `shape`, each with its offset in that tensor."""
        stored = self._tensors.setdefault(name, StoredTensor(dtype, list(shape), []))
        for offset, values in (part for box in boxes for part in _by_rows(*box)):
            key = f"{name}@{','.join(map(str, offset))}"
            self._waiting[key] = values = contiguous(values)
            self._waiting_bytes += values.nbytes
            part = Part(self._file_name(), key, list(offset), list(values.shape), checksum(values))
            stored.parts.append(part)
            if self._waiting_bytes >= _FILE_BYTES:
                self._write()

    def add_whole(self, name: str, values: Array) -> None:
        self.add(name, values.shape, values.dtype.name, [([0] * values.ndim, values)])

    def close(self) -> dict[str, Any]:
        """Write what is left, and return a JSON description of this rank's files for `merged`."""
        self._write()
        if self._failure:
            raise self._failure
        return {"tensors": {k: asdict(v) for k, v in self._tensors.items()}, "files": self._files}

    def _file_name(self) -> str:
        return f"rank-{self._rank:05d}-{len(self._files):03d}.safetensors"

    def _write(self) -> None:
        arrays, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        if arrays and not self._failure:
            name, data = self._file_name(), save(arrays)
            self._files[name] = len(data)
            try:
                storage.write_durably(self._folder / name, data)
            except OSError as error:
                self._failure = error


def _by_rows(offset: Shape, values: Array) -> list[tuple[Shape, Array]]:
    if values.nbytes <= _PART_BYTES:
        return [(offset, values)]
    rows = max(len(values) * _PART_BYTES // values.nbytes, 1)
    starts = range(0, len(values), rows)
    return [([offset[0] + start, *offset[1:]], values[start : start + rows]) for start in starts]


def merged(written: Sequence[dict[str, Any]]) -> tuple[dict[str, StoredTensor], dict[str, int]]:
    """Join what each rank's `close` returned into the manifest's `tensors` and `files`."""
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in (item for rank in written for item in rank["tensors"].items()):
        stored = tensors.setdefault(name, StoredTensor(tensor["dtype"], tensor["shape"], []))
        stored.parts.extend(Part(**part) for part in tensor["parts"])
    return tensors, {name: size for rank in written for name, size in rank["files"].items()}
