"""The documents of a data set."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator

from polymp.data.conversations import is_chat
from polymp.data.records import PIECE_CHARACTERS, Record, folded, has_data_field
from polymp.errors import SetupError


def default_text() -> str:
    """Return Python's own help topics, a text that needs no download."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def text_pieces(records: Iterable[Record], name: str) -> Iterator[tuple[int, str]]:
    """Yield the records' text in pieces, each after the number of its document, from 1."""
    documents, record = 0, None
    for record in records:
        if text := _text_of(record):
            documents += not record.continues
            for start in range(0, len(text), PIECE_CHARACTERS):
                yield documents, text[start : start + PIECE_CHARACTERS]
    if record is None:
        raise SetupError(f"{name} is empty: it has no text and no records.")
    if not documents:
        raise SetupError(f'{name} has records, but "text" is empty in all of them.')


def _text_of(record: Record) -> str:
    if is_chat(record):
        raise SetupError(
            f"{record.where}, is a chat, which cannot be mixed with the texts before it."
        )
    text = record.value if isinstance(record.value, str) else record.field("text")
    if not isinstance(text, str):
        raise SetupError(f'{record.where}, has no string under "text". {_instead(record)}')
    try:
        text.encode()  # JSON can spell half a surrogate pair, which is no text
    except UnicodeEncodeError as error:
        raise SetupError(
            f"{record.where}, is not valid JSON text: it has half a surrogate pair, "
            f"{text[error.start]!a}. Delete it."
        ) from error
    return text


def _instead(record: Record) -> str:
    """Say what a record without a text has, and how to mend it."""
    if not isinstance(record.value, dict):
        return f"It is {reprlib.repr(record.value)}. Make each record an object or a string."
    if "text" in map(folded, record.value):
        text = record.field("text")
        return (
            f"It has {'null' if text is None else reprlib.repr(text)}. Give it one, or delete it."
        )
    keys = [key[:40] for key in list(record.value)[:12]]
    lists = [key for key, value in record.value.items() if _holds_records(value)]
    if lists:
        return f"Its keys: {keys}. Make the list under {lists[0][:40]!r} the whole file."
    return f'Its keys: {keys}. Name the field with the document "text".'


def _holds_records(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and has_data_field(first)
