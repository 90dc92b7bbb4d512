"""The documents of a data set, as one text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from polymp.data.records import Record
from polymp.errors import SetupError

_BETWEEN_DOCUMENTS = "\n\n"


def default_text() -> str:
    """Return Python's own help topics, a text that needs no download."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def text_pieces(records: Iterable[Record], name: str) -> Iterator[str]:
    """Yield the records' text, with a blank line between documents."""
    is_first = True
    for record in records:
        if text := _text_of(record):
            if not (is_first or record.continues):
                yield _BETWEEN_DOCUMENTS
            yield text
            is_first = False
    if is_first:
        raise SetupError(f"{name} is empty.")


def _text_of(record: Record) -> str:
    text = record.value if isinstance(record.value, str) else record.field("text")
    if not isinstance(text, str):
        keys = f" Its keys: {list(record.value)[:12]}." if isinstance(record.value, dict) else ""
        raise SetupError(f'{record.where}, has no string under "text".{keys}')
    try:
        text.encode()  # JSON can spell half a surrogate pair, which is no text
    except UnicodeEncodeError as error:
        raise SetupError(f"{record.where}, is not valid JSON text: {error.reason}.") from error
    return text
