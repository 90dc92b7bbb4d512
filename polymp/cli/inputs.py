"""The model and the data that `train`, `eval` and `generate` are given."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import typer

from polymp.data import tokenizer
from polymp.data.corpus import CHAT_LENGTH, Corpus
from polymp.models.config import LlamaConfig
from polymp.models.hub import ModelFiles


class Inputs:
    """A model's files and tokenizer, with the `notices` that the command should print."""

    def __init__(self, model: str, with_weights: bool = True) -> None:
        self.name, self.files = model, ModelFiles.find(model, with_weights)
        self.tokenizer = tokenizer.Tokenizer(self.files.folder, model)
        self.notices: list[str] = []
        if with_weights and not self.files.weights:
            self.notices.append(f"{model} has no weights, so they are fresh: drawn at random.")

    @property
    def lasting_name(self) -> str:
        """A name that gives this config and tokenizer later too, and from any working folder."""
        if self.files.source or self.files.config == LlamaConfig.tiny():
            return self.files.source or "tiny"
        return str(Path(self.name).expanduser().resolve())

    def read(
        self,
        source: Path | str | None,
        chat_length: int = CHAT_LENGTH,
        own_outputs: Iterable[Path | None] = (),
    ) -> Corpus:
        """Tokenize data as `Corpus.read` does."""
        vocabulary, outputs = self.files.config.vocab_size, filter(None, own_outputs)
        if not (isinstance(source, Path) and source.suffix.lower() == ".npy"):
            self.note_missing_tokenizer()
        return Corpus.read(source, self.tokenizer, vocabulary, chat_length, outputs)

    def note_missing_tokenizer(self) -> None:
        notice = (
            f"Warning: {self.files.source} has no {tokenizer.FILE}, so text becomes UTF-8 bytes. "
            "Unless the weights were trained on bytes, put the model's tokenizer in that folder."
        )
        is_pretrained = self.files.weights and self.files.source
        if is_pretrained and self.tokenizer.is_bytes and notice not in self.notices:
            self.notices.append(notice)


def given_length(context: typer.Context) -> int | None:
    """Return `--seq-len`, unless it is only the default, which is too short for chats."""
    source = context.get_parameter_source("seq_len")
    length: int = context.params["seq_len"]
    return None if source and source.name == "DEFAULT" else length
