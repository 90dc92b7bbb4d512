"""Telling from a file's first bytes that it is no text, and what it is instead."""

from __future__ import annotations

import re
from dataclasses import dataclass

from polymp.data.streams import encoding_of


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
_EXTRACT = "Extract its text into a .txt file."
_UNPACK = "Unpack it, and give the file or the folder."
# No pattern may match the start of an ordinary text, which is read whatever its suffix.
_SIGNATURES = {
    rb"version https://git-lfs\.github\.com/spec/": LFS_POINTER,
    rb"%PDF-\d\.\d\s*[\r\n%]": NotText("a PDF", _EXTRACT),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{0,8}\0|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}": (
        NotText("an image", "Only text can be trained on.")
    ),
    rb"RIFF....(WAVE|AVI )|ID3[\x02-\x04]|OggS\0|fLaC\0|\0...ftyp": (
        NotText("a sound, a video or an image", "Only text can be trained on.")
    ),
    rb"PK\x03\x04.*(\[Content_Types\]|_rels/|docProps/|xl/work|opendocument)|\xd0\xcf\x11\xe0": (
        NotText("an office document", "Save a spreadsheet as CSV, and a text as .txt.")
    ),
    rb"PK\x03\x04.*/data\.pkl": NotText("a file of torch.save", "Save token ids as .npy."),
    rb"PK\x03\x04|PK\x05\x06": NotText("a ZIP archive", _UNPACK),
    rb".{257}ustar(\0|  \0)": NotText("a tar archive", _UNPACK),
    rb"7z\xbc\xaf|Rar!\x1a": NotText("a 7z or RAR archive", _UNPACK),
    rb"\x28\xb5\x2f\xfd": NotText("compressed with Zstandard", "Unpack it with `zstd -d`."),
    rb"\x04\x22\x4d\x18": NotText("compressed with LZ4", "Unpack it with `lz4 -d`."),
    rb"\x1f\x8b": NotText("compressed twice", "Unpack it once."),
    rb"ARROW1\0|\xff{4}..\0\0": NotText("an Arrow file", "Write it as Parquet or JSON Lines."),
    rb"SQLite format 3\0": NotText("an SQLite database", _CONVERT),
    rb"\x80[\x02-\x05]": NotText("a pickle", _CONVERT),
    rb'....\0{4}\{"': NotText("a safetensors file of weights", "Give weights with --model."),
    rb"\x93NUMPY": NotText(
        "a NumPy array", "To train on token ids, give one uncompressed .npy file, not its folder."
    ),
}


def identify(start: bytes, suffix: str) -> NotText | None:
    """Return what a file with these first bytes is, or None if it may be text."""
    for signature, found in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return found
    if suffix == ".bin" and not _is_text(start):
        return RAW_BINARY
    return NUL_BYTES if b"\0" in start and encoding_of(start) == "utf-8-sig" else None


def is_parquet(start: bytes, suffix: str) -> bool:
    return start.startswith(b"PAR1\x15") or (suffix == ".parquet" and start.startswith(b"PAR"))


def _is_text(start: bytes) -> bool:
    # The last character may be cut in two.
    text = start.decode(encoding_of(start), "replace")[:-1]
    return "\0" not in text and "\ufffd" not in text
