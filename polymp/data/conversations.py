"""A record's conversation, from `messages` or from `prompt` and `completion`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from polymp.data.records import Record
from polymp.errors import SetupError

Message: TypeAlias = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
MOST_MESSAGES = 1000


@dataclass(frozen=True)
class Conversation:
    """Messages as a chat template takes them. Errors call it `where`."""

    where: str
    messages: list[Message]
    counted: Sequence[int] = ()
    """The places in `messages` of the answers that the loss counts."""
    tools: list[Any] | None = None

    @staticmethod
    def of(record: Record) -> Conversation:
        if not is_chat(record):
            keys = (
                f" Its keys: {list(record.value)[:12]}." if isinstance(record.value, dict) else ""
            )
            raise SetupError(
                f'{record.where}, has neither "messages" nor "prompt" and "completion", as the '
                f"chats before it do. Chats and plain text cannot be mixed.{keys}"
            )
        if record.field("messages") is not None:
            given, learnt = [], _messages(record, "messages")
        else:
            given = _messages(record, "prompt", role_of_text="user")
            learnt = _messages(record, "completion", role_of_text="assistant")
        counted = [
            place
            for place, message in enumerate(learnt, len(given))
            if message["role"] == "assistant" and message.get("weight") != 0
        ]
        tools = _list(record, "tools") if record.field("tools") else None
        return Conversation(record.where, given + learnt, counted, tools)

    def with_answer(self, place: int, text: str) -> Conversation:
        """The conversation with a plain answer in place of one of its messages."""
        answer = {"role": "assistant", "content": text}
        return replace(self, messages=[*self.messages[:place], answer, *self.messages[place + 1 :]])


def is_chat(record: Record) -> bool:
    return any(record.field(name) is not None for name in ("messages", "prompt", "completion"))


def _list(record: Record, name: str) -> list[Any]:
    value = record.field(name)
    try:
        found = json.loads(value) if isinstance(value, str) else value  # as in a cell of a CSV file
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, list):
        raise SetupError(f'{record.where}, has {value!r:.60} under "{name}"; it must be a list.')
    return found


def _messages(record: Record, name: str, role_of_text: str | None = None) -> list[Message]:
    value = record.field(name)
    if role_of_text and not isinstance(value, list):
        if not isinstance(value, str):
            has = "nothing" if value is None else f"{value!r:.60}"
            raise SetupError(f'{record.where}, has {has} under "{name}"; it must be a string.')
        return [{"role": role_of_text, "content": value}]
    if len(listed := _list(record, name)) > MOST_MESSAGES:
        raise SetupError(f"{record.where}, is past the limit of {MOST_MESSAGES:,} messages.")
    places = (f"{record.where}, message {number}" for number in range(1, len(listed) + 1))
    return list(map(_message, listed, places))


def _message(value: object, where: str) -> Message:
    # A table gives each message all the fields that any has, and templates test for a field.
    items = value.items() if isinstance(value, dict) else ()
    message = {str(key).strip().lower(): each for key, each in items if each is not None}
    if (role := str(message.get("role")).strip().lower()) not in _ROLES:
        raise SetupError(
            f'{where}, is {value!r:.80}; it must have "content", and a "role" among '
            f"{', '.join(_ROLES[:4])}."
        )
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise SetupError(f'{where}, has {content!r:.60} under "content"; it must be text.')
    return {**message, "role": role, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
