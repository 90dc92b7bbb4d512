"""A model's tokenizer, read from its folder when it is first needed."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polymp.data.chat_template import MARK, ChatTemplate
from polymp.errors import SetupError, import_extra
from polymp.interfaces.types import Array
from polymp.support.storage import read_json

FILE = "tokenizer.json"
_SPECIAL_TOKEN_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """The `tokenizer.json` of a model's folder. Without one, tokens are UTF-8 bytes."""

    def __init__(self, folder: Path | None = None, model: str = "The model") -> None:
        self._folder, self._model = folder, model
        self._path = folder / FILE if folder and (folder / FILE).exists() else None

    @property
    def is_bytes(self) -> bool:
        return self._path is None

    def encode(self, text: str, as_prompt: bool = False) -> Array:
        """Return a text's ids. Only a prompt gets the special tokens that the tokenizer adds."""
        if self.is_bytes:
            return np.frombuffer(text.encode(), np.uint8)
        return np.array(self._library.encode(text, add_special_tokens=as_prompt).ids, np.int64)

    def tokens_within(self, beginning: str, ids: Array) -> tuple[int, bool]:
        """Count the `ids` of a text that lie in its `beginning`, and tell whether they fill it.

        From version 1.0 on, the tokenizers library gives no token's place in the text.
        """
        own = self.encode(beginning)
        if (count := _common_length(own, ids)) == len(own):
            return count, True
        # Spaces and line breaks may be split in another way if anything follows them.
        count = max(count, _common_length(self.encode(beginning + MARK), ids))
        ours, theirs = (
            self._library.decode(x.tolist(), skip_special_tokens=False) for x in (own, ids[:count])
        )
        return count, ours == theirs

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, without special tokens."""
        if self.is_bytes:
            return bytes(each for each in ids if each < 256).decode(errors="replace")
        return str(self._library.decode(list(ids), skip_special_tokens=True))

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yield text as its ids arrive. `after` are the ids before them, which decide spaces."""
        recent, text = list(after), self.decode(after)
        shown, known = len(text), 0
        for token in ids:
            text = self.decode(recent := [*recent, token])
            if len(text) > shown and not text.endswith(_PART_OF_A_CHARACTER):
                yield text[shown:]
                recent = recent[known:]  # the piece just shown is context enough
                text = self.decode(recent)
                shown, known = len(text), len(recent)
        yield text[shown:]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the vocabulary, by which a resumed run knows that ids mean what they did."""
        vocabulary = read_json(self._path).get("model", {}).get("vocab") if self._path else None
        return hashlib.sha256(json.dumps(vocabulary, sort_keys=True).encode()).hexdigest()[:16]

    def end_tokens(self, in_a_chat: bool) -> set[int]:
        """The ids with which the tokenizer ends a text, and its template an answer."""
        if self.is_bytes:
            return set()
        ends = [self._special_tokens.get("eos_token")]
        ends += [self.chat_template().end_of_turn.strip()] if in_a_chat else []
        return {self._library.token_to_id(each) for each in ends if each} - {None}

    @property
    def has_chat_template(self) -> bool:
        return self._chat_template is not None

    def chat_template(self) -> ChatTemplate:
        if self._chat_template is None:
            lacks = f"no {FILE}" if self.is_bytes else "no chat template"
            raise SetupError(
                f"Chats go through the model's chat template, but {self._model} has {lacks}. Use "
                "an instruction-tuned model, or put a chat_template.jinja beside its tokenizer."
            )
        return self._chat_template

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate | None:
        if self._folder is None or self.is_bytes:
            return None
        added = [token.content for token in self._library.get_added_tokens_decoder().values()]
        return ChatTemplate.find(self._folder, self._special_tokens, added)

    @functools.cached_property
    def _special_tokens(self) -> dict[str, str]:
        """The text of "bos_token", "eos_token" and their like."""
        assert self._folder is not None
        found: dict[str, str] = {}
        for path in filter(Path.is_file, (self._folder / name for name in _SPECIAL_TOKEN_FILES)):
            for name, token in read_json(path).items():
                text = token.get("content") if isinstance(token, dict) else token
                if name.endswith("_token") and isinstance(text, str):
                    found[name] = text
        return found

    @functools.cached_property
    def _library(self) -> Any:
        assert self._path is not None
        reader = import_extra("tokenizers", "hub").Tokenizer
        # The file may ask for padding or truncation, which would silently cut a long text.
        settings = {**read_json(self._path), "padding": None, "truncation": None}
        try:
            tokenizer = reader.from_str(json.dumps(settings))
            # The tokenizers library has `compile` from its version 1.0 on.
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # the library raises nothing more specific
            raise SetupError(f"Cannot read {self._path}: {error}") from error


def _common_length(first: Array, second: Array) -> int:
    size = min(len(first), len(second))
    return int(np.flatnonzero(first[:size] != second[:size]).min(initial=size))
