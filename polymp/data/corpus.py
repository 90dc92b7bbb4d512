"""A corpus as token ids in a mapped file, so that no rank holds it in its own memory."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from polymp.data.sources import Source
from polymp.data.text import default_text, text_pieces
from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.support.storage import reason_of

Encode: TypeAlias = Callable[[str], Array]

_HANDED_DOWN = "POLYMP_CORPUS"
_BLOCK = 2**18
_CONTEXT = 256
# Where a block of text may end: before a space between words, which no tokenizer merges across, or
# else after a line break, for a text that has no spaces between its words.
_CUTS = re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\S)")


@dataclass(frozen=True)
class Corpus:
    """A text's token ids, mapped from `file`. Messages call it `name`."""

    name: str
    tokens: Array
    digest: str
    """A hash of the text with plain line ends, or of a `.npy` file's ids."""
    file: IO[bytes]

    @staticmethod
    def read(source: Path | str | None, encoder: Callable[[], Encode], vocabulary: int) -> Corpus:
        """Tokenize a file or folder, a string, or by default Python's help topics.

        A `.npy` file already holds ids. A rank whose launcher called `hand_down` maps the
        launcher's tokens instead. `encoder` loads the tokenizer, and is called only if needed.
        """
        if described := os.environ.pop(_HANDED_DOWN, None):
            name, digest, descriptor, dtype, offset, count = json.loads(described)
            file = os.fdopen(descriptor, "rb")
            return Corpus(name, np.memmap(file, dtype, "r", offset, (count,)), digest, file)
        if not isinstance(source, Path):
            name = "Python's help topics" if source is None else "The text"
            pieces: Iterable[str] = [default_text() if source is None else source]
        elif source.suffix.lower() == ".npy":
            return _from_npy(source, vocabulary)
        else:
            found = Source.find(source)
            name, pieces = found.name, text_pieces(found.records(), found.name)
        return _from_text(name, pieces, encoder(), vocabulary)

    def hand_down(self) -> int:
        """Return a file descriptor through which child ranks will `read` these same tokens."""
        assert isinstance(self.tokens, np.memmap)
        layout = self.tokens.dtype.str, self.tokens.offset, len(self.tokens)
        os.environ[_HANDED_DOWN] = json.dumps([self.name, self.digest, self.file.fileno(), *layout])
        return self.file.fileno()


def _from_text(name: str, pieces: Iterable[str], encode: Encode, vocabulary: int) -> Corpus:
    digest, dtype, context = hashlib.sha256(), np.min_scalar_type(vocabulary - 1), ""
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the corpus
        for block in _blocks(pieces):
            digest.update(block.encode())
            # Encode after the text before it, since a tokenizer may treat a text's start specially.
            ids = encode(context + block)[len(encode(context)) :]
            _check_ids(name, ids, vocabulary)
            file.write(ids.astype(dtype).tobytes())
            context = block[-_CONTEXT:]
        file.flush()
    except OSError as error:
        raise SetupError(
            f"Cannot store the tokens of {name} in {tempfile.gettempdir()}: {reason_of(error)}. "
            "Set TMPDIR to a folder with room."
        ) from error
    except UnicodeEncodeError as error:
        raise SetupError(f"{name} is not valid Unicode: {error.reason}.") from error
    if not file.tell():
        raise SetupError(f"{name} is empty.")
    return Corpus(name, np.memmap(file, dtype, "r"), digest.hexdigest()[:16], file)


def _blocks(pieces: Iterable[str]) -> Iterator[str]:
    """Cut the text anew into blocks of bounded size, at places where that changes no token."""
    pending = ""
    for piece in pieces:
        pending += piece
        while len(pending) > _BLOCK:
            found = (cut.match(pending, 0, _BLOCK) for cut in _CUTS)
            end = next((match.end() for match in found if match), _BLOCK)
            yield pending[:end]
            pending = pending[end:]
    yield pending


def _from_npy(path: Path, vocabulary: int) -> Corpus:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, OverflowError) as error:
        raise SetupError(f"Cannot read {path} as a .npy array: {reason_of(error)}.") from error
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous or not array.size:
        raise SetupError(
            f"{path} holds {array.dtype} of shape {array.shape}; it must hold integer token ids, "
            "flat or in rows of C order."
        )
    tokens, digest = array.reshape(-1), hashlib.sha256()
    for start in range(0, len(tokens), _BLOCK):
        _check_ids(str(path), tokens[start : start + _BLOCK], vocabulary)
        digest.update(tokens[start : start + _BLOCK].astype("<u4").tobytes())
    return Corpus(str(path), tokens, digest.hexdigest()[:16], path.open("rb"))


def _check_ids(name: str, ids: Array, vocabulary: int) -> None:
    for extreme in (int(ids.min()), int(ids.max())) if ids.size else ():
        if not 0 <= extreme < vocabulary:
            raise SetupError(
                f"{name} has the token id {extreme}, but the model's vocab_size is {vocabulary}."
            )
