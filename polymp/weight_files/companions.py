"""The files that go with a hub model's weights: its tokenizer and its generation config."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from polymp.errors import SetupError
from polymp.support.storage import reason_of

COMPANION_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model*",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)


def companions_in(
    folder: Path | None, patterns: Sequence[str] = COMPANION_FILES
) -> dict[str, bytes]:
    """Read the tokenizer's files and the generation config."""
    if folder is None:
        return {}
    files = filter(Path.is_file, (f for pattern in patterns for f in folder.glob(pattern)))
    try:
        return {str(file.relative_to(folder)): file.read_bytes() for file in files}
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename}: {reason_of(error)}.") from error
