"""The model and the data that `train`, `eval` and `generate` are given."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import typer

from polymp.data import tokenizer
from polymp.data.chats import ChatLimit
from polymp.data.corpus import Corpus
from polymp.errors import SetupError
from polymp.models.hub import ModelFiles

_BYTE_VALUES = 256


class Inputs:
    """A model's files and tokenizer, with the `notices` that the command should print."""

    def __init__(self, model: str, with_weights: bool = True) -> None:
        self.name, self.files = model, ModelFiles.find(model, with_weights)
        self.tokenizer = tokenizer.Tokenizer(self.files.folder, model)
        settings = self.files.settings
        longest = settings.get("max_position_embeddings", settings.get("n_positions"))
        self.longest = longest if isinstance(longest, int) else None
        """How many tokens the model takes, if it says so."""
        self.notices: list[str] = []
        if with_weights and not self.files.weights:
            self.notices.append(f"{model} has no weights, so they are fresh: drawn at random.")

    def check_trained(self) -> None:
        """Refuse a folder without weights. Whoever names "tiny" expects none."""
        if not self.files.weights and self.name != "tiny":
            raise SetupError(
                f"{self.name} has no weights, so the result would be that of random ones. Train it "
                "first, and give the run's folder."
            )

    def check_takes_text(self) -> None:
        files = self.files
        reads_bytes = files.trained_on_bytes or files.config.vocab_size <= _BYTE_VALUES
        if files.weights and self.tokenizer.is_bytes and not reads_bytes:
            raise SetupError(
                f"{self.name} has no {tokenizer.FILE}, so a text cannot become its tokens. Put the "
                "model's tokenizer in its folder, or give token ids as a .npy file."
            )

    def read(
        self,
        source: Path | str | None,
        cut_at: int | None,
        own_outputs: Iterable[Path | None] = (),
        split: str | None = None,
    ) -> Corpus:
        """Tokenize data as `Corpus.read` does. Without `cut_at`, no chat is cut."""
        vocabulary, outputs = self.files.config.vocab_size, filter(None, own_outputs)
        if not holds_ids(source):
            self.check_takes_text()
        limit = ChatLimit(self.longest) if self.longest else ChatLimit()
        limit = ChatLimit(cut_at, cuts=True) if cut_at else limit
        return Corpus.read(source, self.tokenizer, vocabulary, limit, outputs, split)


def holds_ids(source: Path | str | None) -> bool:
    return isinstance(source, Path) and source.suffix.lower() == ".npy"


def given_length(context: typer.Context) -> int | None:
    """Return `--seq-len`, unless it is only the default, which is for a text."""
    source = context.get_parameter_source("seq_len")
    length: int = context.params["seq_len"]
    return None if source and source.name == "DEFAULT" else length
