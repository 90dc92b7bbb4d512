"""What every data format is read into."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from polymp.errors import SetupError

CHAT_FIELDS = frozenset(
    {"messages", "conversations", "prompt", "completion", "instruction", "output"}
)
DATA_FIELDS = CHAT_FIELDS | {"text"}
"""The fields that hold a document or a chat."""
RECORD_CHARACTERS = 2**26
"""The limit of one line of JSON Lines, and of one line or cell of a table."""
PIECE_CHARACTERS = 2**18


@dataclass(frozen=True)
class Record:
    """One JSON value, one row of a table, or one piece of a plain text."""

    where: str
    """The record's place, for messages, such as "chats.jsonl, line 7"."""
    value: object
    """The parsed JSON value, the row as a dict, or the piece of text."""
    continues: bool = False
    """Whether this is a later piece of the same plain text as the record before."""

    def field(self, name: str) -> object | None:
        """Return the field of this name, in any letter case, or None if there is none."""
        if not isinstance(self.value, dict):
            return None
        fields: dict[str, object] = self.value
        if name in fields:
            return fields[name]
        alike = [key for key in fields if folded(key) == folded(name)]
        if len(alike) > 1:
            raise SetupError(
                f'{self.where}, has the fields {alike[:12]}, and any could be "{name}". '
                "Rename all but one."
            )
        return fields[alike[0]] if alike else None


def folded(field: str) -> str:
    """Return a field's name without its letter case and the spaces around it."""
    return field.strip().lower()


def has_data_field(fields: Iterable[str]) -> bool:
    return not DATA_FIELDS.isdisjoint(map(folded, fields))


def check_columns(columns: list[str], name: str) -> None:
    """Refuse a table that has no column of documents or chats, or has one twice."""
    if not has_data_field(columns):
        raise SetupError(
            f'{name} has no column named "text", "messages", "conversations", "prompt" or '
            '"instruction". '
            f"Its columns: {[column[:40] for column in columns[:12]]}. "
            'Name the column of documents "text".'
        )
    for column in filter(lambda column: folded(column) in DATA_FIELDS, columns):
        if columns.count(column) > 1:
            raise SetupError(f"{name} has several columns named {column!r}. Rename all but one.")
