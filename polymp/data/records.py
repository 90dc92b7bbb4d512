"""What every data format is read into."""

from __future__ import annotations

from dataclasses import dataclass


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
        if name in self.value:
            found: object = self.value[name]
            return found
        alike = (each for key, each in self.value.items() if key.strip().lower() == name.lower())
        return next(alike, None)
