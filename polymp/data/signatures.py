"""Telling from a file's first bytes that it is no text, and what it is instead."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

import filetype


@dataclass(frozen=True)
class NotText:
    """A kind of file that is not read, and what its owner can do."""

    kind: str
    fix: str

    def message(self, name: str) -> str:
        return f"{name} is {self.kind}. {self.fix}"


LFS_POINTER = NotText("a Git LFS pointer, not the data itself", "Run `git lfs pull` to fetch it.")
RAW_BINARY = NotText(
    "raw binary data, not text",
    "If it holds token ids, convert it with their type, as in "
    'numpy.save("ids.npy", numpy.fromfile(path, "uint16")).',
)
NUL_BYTES = NotText(
    "binary data or UTF-16 without a byte-order mark, since it holds NUL bytes",
    "Save a text as UTF-8 without them, and token ids as a .npy file.",
)

_CONVERT = "Convert it to text, JSON Lines, CSV or Parquet."
_UNPACK = "Unpack it, and give the file or the folder."
_NO_TEXT = "Only text can be trained on."
_OFFICE = NotText("an office document", "Save a spreadsheet as CSV, and a text as .txt.")
# What the library does not know, and what begins like a text.
_SIGNATURES = {
    rb"version https://git-lfs\.github\.com/spec/": LFS_POINTER,
    rb"%PDF-\d\.\d\s*[\r\n%]": NotText("a PDF", "Extract its text into a .txt file."),
    rb"PK\x03\x04.*/data\.pkl": NotText("a file of torch.save", "Save token ids as .npy."),
    rb"ARROW1\0|\xff{4}..\0\0": NotText("an Arrow file", "Write it as Parquet or JSON Lines."),
    rb"\x80[\x02-\x05]": NotText("a pickle", _CONVERT),
    rb'....\0{4}\{"': NotText("a safetensors file of weights", "Give weights with --model."),
    rb"\x93NUMPY": NotText(
        "a NumPy array", "To train on token ids, give one uncompressed .npy file, not its folder."
    ),
}


def identify(start: bytes, suffix: str) -> NotText | None:
    """Return what a file with these first bytes is, or None if it may be text."""
    for signature, known in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return known
    encoding = json.detect_encoding(start)
    if encoding in ("utf-16", "utf-32"):  # by a byte-order mark
        return None
    # Some signatures, such as a bitmap's "BM", could begin a text too.
    if re.search(rb"^[\x80-\xff]|[\0-\x08]", start) and (found := _named(start)):
        return found
    if suffix == ".bin" and re.search("[\0\ufffd]", start.decode(errors="replace")[:-1]):
        return RAW_BINARY
    return NUL_BYTES if b"\0" in start else None


def is_parquet(start: bytes, suffix: str) -> bool:
    return start.startswith(b"PAR1\x15") or (suffix == ".parquet" and start.startswith(b"PAR"))


def _named(start: bytes) -> NotText | None:
    if not (kind := filetype.guess(start)):
        return None
    if filetype.is_document(start):
        return _OFFICE
    name, family = kind.extension.upper(), kind.mime.partition("/")[0]
    if family in ("image", "audio", "video"):
        return NotText(
            f"{'a video' if family == 'video' else f'an {family} file'} ({name})", _NO_TEXT
        )
    is_packed = re.search("zip|tar|rar|compress|zstd|lz|xz", kind.mime)
    return NotText(f"a file of type {name}", _UNPACK if is_packed else _CONVERT)
