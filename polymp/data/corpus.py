"""A corpus as token ids in a mapped file, so that no rank holds it in its own memory."""

from __future__ import annotations

import array
import contextlib
import hashlib
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from polymp.data.chats import ChatEncoder, ChatLimit
from polymp.data.conversations import Conversation, is_chat
from polymp.data.records import Record
from polymp.data.sources import Source
from polymp.data.text import default_text, text_pieces
from polymp.data.tokenizer import Tokenizer
from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.support.storage import reason_of

_BETWEEN_DOCUMENTS = "\n\n"
_HANDED_DOWN = "POLYMP_CORPORA"
_NO_LIMIT = ChatLimit()
_BLOCK = 2**18
_CONTEXT = 256
# Where a block of text may end: before a space between words, which no tokenizer merges across, or
# else after a line break, for a text that has no spaces between its words.
_CUTS = re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\S)")


@dataclass(frozen=True)
class Corpus:
    """The token ids of a text or of chats, mapped from `file`. Messages call it `name`."""

    name: str
    tokens: Array
    """A text's ids. For chats, a row of (token, target) for each position."""
    digest: str
    """A hash of the text with plain line ends, of the messages, or of a `.npy` file's ids."""
    file: IO[bytes]
    count: int
    """How many tokens a text has, or the chats' answers."""
    bounds: Array | None = None
    """For chats, where in `tokens` each begins, and where the last ends."""
    notices: list[str] = field(default_factory=list)
    """What a run should say of the files and records that were read, cut or left out."""
    end_of_turn: int | None = None
    """The token with which the chats' answers end."""

    @staticmethod
    def read(
        source: Path | str | None,
        tokenizer: Tokenizer,
        vocabulary: int,
        chat_limit: ChatLimit = _NO_LIMIT,
        own_outputs: Iterable[Path] = (),
        split: str | None = None,
    ) -> Corpus:
        """Tokenize a file or folder, a string, or by default Python's help topics.

        A `.npy` file already holds ids. A folder is read as by `Source.find`. A rank whose
        launcher called `hand_down` maps the launcher's tokens instead, in the same order.
        """
        if handed_down := json.loads(os.environ.pop(_HANDED_DOWN, "[]")):
            if handed_down[1:]:
                os.environ[_HANDED_DOWN] = json.dumps(handed_down[1:])
            return _inherited(handed_down[0])
        if not isinstance(source, Path):
            name = "Python's help topics" if source is None else "The text"
            pieces = [(1, default_text() if source is None else source)]
            return _from_text(name, pieces, tokenizer, vocabulary)
        if source.suffix.lower() == ".npy":
            return _from_npy(source, vocabulary)
        found = Source.find(source, own_outputs, split)
        records = found.records()
        first = list(itertools.islice(records, 1))
        records, has_chats = itertools.chain(first, records), any(map(is_chat, first))
        if has_chats:
            encoder = ChatEncoder(tokenizer, chat_limit)
            corpus = _from_chats(found.name, records, encoder, vocabulary)
        else:
            corpus = _from_text(found.name, text_pieces(records, found.name), tokenizer, vocabulary)
        return replace(corpus, notices=[*found.notices(), *corpus.notices])

    def __str__(self) -> str:
        chats = (
            "" if self.bounds is None else f"{len(self.bounds) - 1:,} chats, whose answers have "
        )
        return f"{self.name}, {chats}{self.count:,} tokens, sha256 {self.digest}"

    def hand_down(self) -> int:
        """Return a file descriptor through which child ranks will `read` these same tokens."""
        described = vars(self) | {"file": self.file.fileno()}
        for name, mapped in vars(self).items():
            if isinstance(mapped, np.memmap):
                described[name] = mapped.dtype.str, "r", mapped.offset, mapped.shape
        earlier = json.loads(os.environ.get(_HANDED_DOWN, "[]"))
        os.environ[_HANDED_DOWN] = json.dumps([*earlier, described])
        return self.file.fileno()


def _inherited(described: dict[str, Any]) -> Corpus:
    file = described["file"] = os.fdopen(described["file"], "rb")
    for name in filter(described.get, ("tokens", "bounds")):
        dtype, mode, offset, shape = described[name]
        described[name] = np.memmap(file, dtype, mode, offset, tuple(shape))
    return Corpus(**described)


@contextlib.contextmanager
def _token_file(name: str) -> Iterator[IO[bytes]]:
    """Yield an unnamed file to fill, which stays open for as long as its corpus lives."""
    try:
        yield (file := tempfile.TemporaryFile())  # noqa: SIM115
        file.flush()
    except OSError as error:
        raise SetupError(
            f"Cannot store the tokens of {name} in {tempfile.gettempdir()}: {reason_of(error)}. "
            "Set TMPDIR to a folder with room."
        ) from error
    except UnicodeEncodeError as error:
        raise SetupError(f"{name} is not valid Unicode: {error.reason}.") from error


def _from_chats(
    name: str, records: Iterable[Record], encoder: ChatEncoder, vocabulary: int
) -> Corpus:
    digest, bounds = hashlib.sha256(), array.array("q", [0])
    with _token_file(name) as file:
        for chat in map(Conversation.of, records):
            if (rows := encoder.encode(chat)) is not None:
                others = {key: each for key, each in chat.variables.items() if key != "tools"}
                content = chat.messages, chat.counted, chat.variables.get("tools"), *others.items()
                digest.update(json.dumps(content, sort_keys=True, default=str).encode())
                _check_ids(chat.where, rows[rows >= 0], vocabulary)
                file.write(rows.astype(np.int32).tobytes())
                bounds.append(bounds[-1] + len(rows))
        file.write(bounds)
    if not bounds[-1]:
        raise SetupError(f"{name} has no chat to learn from. {' '.join(encoder.notices())}")
    tokens = np.memmap(file, np.int32, "r", 0, (bounds[-1], 2))
    mapped_bounds = np.memmap(file, np.int64, "r", tokens.nbytes)
    described = mapped_bounds, encoder.notices(), encoder.tokenizer.end_of_turn
    return Corpus(name, tokens, digest.hexdigest()[:16], file, encoder.counted_tokens, *described)


def _from_text(
    name: str, pieces: Iterable[tuple[int, str]], tokenizer: Tokenizer, vocabulary: int
) -> Corpus:
    """Each of several documents ends with the end token. Without one, a blank line parts them."""
    digest, dtype = hashlib.sha256(), np.min_scalar_type(vocabulary - 1)
    ending = np.array([] if tokenizer.end_of_text is None else [tokenizer.end_of_text], np.int64)

    def write(ids: Array) -> None:
        _check_ids(name, ids, vocabulary)
        file.write(ids.astype(dtype).tobytes())

    with _token_file(name) as file:
        for number, document in itertools.groupby(pieces, lambda piece: piece[0]):
            if number > 1:
                digest.update(_BETWEEN_DOCUMENTS.encode())
                write(ending if ending.size else tokenizer.encode(_BETWEEN_DOCUMENTS))
            context = ""
            for block in _blocks(text for _, text in document):
                digest.update(block.encode())
                # Encode after the text before it, since a tokenizer may treat a start specially.
                known = len(tokenizer.encode(context)) if context else 0
                write(tokenizer.encode(context + block)[known:])
                context = block[-_CONTEXT:]
        if number > 1:
            write(ending)
    if not file.tell():
        raise SetupError(f"{name} is empty.")
    tokens = np.memmap(file, dtype, "r")
    return Corpus(name, tokens, digest.hexdigest()[:16], file, len(tokens))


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
    return Corpus(str(path), tokens, digest.hexdigest()[:16], path.open("rb"), len(tokens))


def _check_ids(name: str, ids: Array, vocabulary: int) -> None:
    for extreme in (int(ids.min()), int(ids.max())) if ids.size else ():
        if not 0 <= extreme < vocabulary:
            raise SetupError(
                f"{name} has the token id {extreme}, but the model's vocab_size is {vocabulary}."
            )
