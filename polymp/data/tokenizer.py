"""A model's tokenizer, read from its folder when it is first needed."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polymp.data.chat_template import ChatTemplate
from polymp.errors import SetupError, import_extra
from polymp.interfaces.types import Array
from polymp.support.storage import read_json, reason_of

FILE = "tokenizer.json"
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """transformers' tokenizer for a model's folder. Without one, tokens are UTF-8 bytes."""

    def __init__(self, folder: Path | None = None, model: str = "The model") -> None:
        self._model = model
        self._path = folder / FILE if folder and (folder / FILE).exists() else None

    @property
    def is_bytes(self) -> bool:
        return self._path is None

    def encode(self, text: str, as_prompt: bool = False) -> Array:
        """Return a text's ids. Only a prompt gets the special tokens that the tokenizer adds."""
        encoded = text.encode()  # refuses half a surrogate pair more clearly than the library
        if self.is_bytes:
            return np.frombuffer(encoded, np.uint8)
        ids = self._library.encode(text, add_special_tokens=as_prompt, verbose=False)
        return np.array(ids, np.int64)

    def placed(self, text: str) -> tuple[Array, Array, Array]:
        """Return a text's ids, and where in the text each one starts and ends."""
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found = self._library(text, **options)
        starts, ends = np.reshape(found["offset_mapping"], (-1, 2)).T
        return np.array(found["input_ids"], np.int64), starts, ends

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, without special tokens."""
        if self.is_bytes:
            return bytes(each for each in ids if each < 256).decode(errors="replace")
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._library.decode(list(ids), **options))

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

    @property
    def end_of_text(self) -> int | None:
        return None if self.is_bytes else self._library.eos_token_id

    @property
    def end_of_turn(self) -> int | None:
        """The token with which the chat template ends an answer, if that is one token."""
        token: int | None = self._library.get_added_vocab().get(self.chat_template().end_of_turn)
        return token

    @property
    def has_chat_template(self) -> bool:
        return not self.is_bytes and bool(self._library.chat_template)

    def chat_template(self) -> ChatTemplate:
        if not self.has_chat_template:
            lacks = f"no {FILE}" if self.is_bytes else "no chat template"
            raise SetupError(
                f"Chats go through the model's chat template, but {self._model} has {lacks}. Use "
                "an instruction-tuned model, or put a chat_template.jinja beside its tokenizer."
            )
        return self._chat_template

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._library)

    @functools.cached_property
    def _library(self) -> Any:
        assert self._path is not None
        with _without_pytorch():
            reader = import_extra("transformers", "hub").AutoTokenizer
            try:
                options = {"trust_remote_code": False, "mistral_format": False}
                return reader.from_pretrained(self._path.parent, **options)
            except Exception as error:  # the library raises nothing more specific
                raise SetupError(
                    f"Cannot read the tokenizer in {self._path.parent}: {reason_of(error)}"
                ) from error


@contextlib.contextmanager
def _without_pytorch() -> Iterator[None]:
    """transformers imports PyTorch if it finds it, which takes seconds, even on another backend."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if hides := not sys.modules.keys() & {"torch", "transformers"}:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hides:
            del sys.modules["torch"]
