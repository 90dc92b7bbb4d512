"""The folder of a ported model: its program as JSON, and its tensors as safetensors."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.native.arrays import contiguous, numpy_dtype
from polymp.porting import reading, writing
from polymp.porting.program import Program, TensorInfo
from polymp.support import storage
from polymp.weight_files import files
from polymp.weight_files.companions import COMPANION_FILES, companions_in

PROGRAM = "program.json"
WEIGHTS, CONSTANTS, SAMPLE = "model.safetensors", "constants.safetensors", "sample.safetensors"
PROGRAM_BYTES = 32 * 2**20
COMPANIONS = (
    "config.json",
    "preprocessor_config.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    *COMPANION_FILES,
)
_FILES = PROGRAM, WEIGHTS, CONSTANTS, SAMPLE, *COMPANIONS
_SAMPLE_CHECKSUM = "polymp.checksum"  # in its metadata; the program has those of the other files


@dataclass(frozen=True)
class Capture:
    """A verified program, and all else that its folder holds."""

    program: Program
    tensors: Mapping[str, Array]
    sample: Mapping[str, Array]
    checked: list[str]
    """A sentence for each comparison with the original."""
    companions: Mapping[str, bytes] = field(default_factory=dict)
    """A hub model's config, tokenizer and generation config."""


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuse to replace anything but an empty folder or, if asked to, a ported model alone."""
    is_port = (folder / PROGRAM).exists() or (folder.is_dir() and not any(folder.iterdir()))
    if folder.exists() and (not is_port or storage.foreign_files(folder, _FILES)):
        raise SetupError(f"{folder} exists, and is not just a ported model. Choose another name.")
    storage.check_replaceable(folder, overwrite, _FILES)


def write_folder(folder: Path, capture: Capture, overwrite: bool) -> None:
    """Write all of the folder, or nothing."""
    check_destination(folder, overwrite)
    contents: dict[str, dict[str, Array]] = {WEIGHTS: {}, CONSTANTS: {}}
    tensors = dict(capture.program.tensors)
    for name, info in tensors.items():
        if isinstance(info, TensorInfo):
            values = contents[_file_of(info)][name] = contiguous(capture.tensors[name])
            tensors[name] = replace(info, checksum=_checksum(values))
    contents[SAMPLE] = {name: contiguous(values) for name, values in capture.sample.items()}
    text = writing.to_text(replace(capture.program, tensors=tensors))
    if len(text) > PROGRAM_BYTES:
        raise SetupError(
            f"The model's program is over {PROGRAM_BYTES >> 20} MiB. Port it in parts."
        )
    with storage.atomic_output(folder.resolve(), overwrite, _FILES) as draft:
        draft.mkdir()
        (draft / PROGRAM).write_text(text, encoding="ascii")
        storage.write_files(draft, capture.companions)
        for file, arrays in contents.items():
            metadata = {_SAMPLE_CHECKSUM: _joint_checksum(arrays)} if file == SAMPLE else {}
            files.write_safetensors(draft / file, arrays, metadata)


class ModelFolder:
    """An opened folder. Its program is checked at once, and each tensor as it is read.

    Unless it is opened `with_weights`, those read as zeros.
    """

    def __init__(self, folder: Path, with_weights: bool = True) -> None:
        if not (folder / PROGRAM).is_file():
            raise SetupError(
                f"{folder} is no ported model, since it has no {PROGRAM}. Make one with "
                "`polymp port` or polymp.save_model."
            )
        self._folder = folder
        content = storage.read_json(folder / PROGRAM, PROGRAM_BYTES)
        self.program = reading.from_json(content, str(folder / PROGRAM))
        wanted = (WEIGHTS, CONSTANTS) if with_weights else (CONSTANTS,)
        self._files = {file: self._open(file).tensors for file in wanted}
        for name, info in self.program.tensors.items():
            if not isinstance(info, TensorInfo) or _file_of(info) not in wanted:
                continue
            stored = self._files[_file_of(info)].get(name)
            if stored is None or (stored.dtype.name, tuple(stored.shape)) != (
                info.dtype,
                info.shape,
            ):
                raise self._damaged(info, f"it has no {info.dtype} {name} of shape {info.shape}")

    def read(self, name: str) -> Array:
        info = self.program.tensors[name]
        assert isinstance(info, TensorInfo)
        if _file_of(info) not in self._files:
            return np.zeros(info.shape, numpy_dtype(info.dtype))
        values = self._files[_file_of(info)][name][...]
        if _checksum(values) != info.checksum:
            raise self._damaged(info, f"{name} has other values than were saved")
        return values

    def companions(self) -> dict[str, bytes]:
        return companions_in(self._folder, COMPANIONS)

    def sample(self) -> dict[str, Array]:
        file = self._open(SAMPLE)
        sample = {name: stored[...] for name, stored in file.tensors.items()}
        if file.metadata.get(_SAMPLE_CHECKSUM) != _joint_checksum(sample):
            raise SetupError(f"{file.origin} is damaged. Copy or port the model again.")
        return sample

    def _open(self, file: str) -> files.WeightFile:
        if not (self._folder / file).is_file():
            raise SetupError(f"{self._folder} lacks {file}. Copy or port the model again.")
        return files.open_weights(self._folder / file)

    def _damaged(self, info: TensorInfo, problem: str) -> SetupError:
        return SetupError(
            f"{self._folder / _file_of(info)} is damaged: {problem}. Copy or port the model again. "
            "To use other weights, call polymp.load_weights on the loaded model."
        )


def _file_of(info: TensorInfo) -> str:
    """The weights file holds just a state dict, so that the original class can load it too."""
    return CONSTANTS if info.role == "constant" else WEIGHTS


def _joint_checksum(arrays: Mapping[str, Array]) -> str:
    described = [[name, x.dtype.name, x.shape, _checksum(x)] for name, x in arrays.items()]
    return str(zlib.crc32(json.dumps(sorted(described)).encode()))


def _checksum(values: Array) -> int:
    return zlib.crc32(contiguous(values).reshape(-1).view(np.uint8).data)
