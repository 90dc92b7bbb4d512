"""A record's conversation, in the formats of OpenAI, TRL, ShareGPT and Alpaca."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from polymp.data.records import CHAT_FIELDS, Record, folded
from polymp.errors import SetupError

Message: TypeAlias = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "developer", "ipython")},
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
    "human": "user",
}
# Whether an answer counts, in the words of OpenAI, Axolotl, ms-swift and TRL.
_COUNTS = ("weight", "train", "training", "loss", "label")
_TRUTHS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_NOT_IMPLEMENTED = {
    **dict.fromkeys(["chosen", "rejected"], "preferences"),
    **dict.fromkeys(["image", "images", "video", "videos", "audio", "audios"], "anything but text"),
    **dict.fromkeys(["train_detail", "training_detail"], "parts of an answer"),
}


@dataclass(frozen=True)
class Conversation:
    """Messages as a chat template takes them. Errors call it `where`."""

    where: str
    messages: list[Message]
    counted: Sequence[int] = ()
    """The places in `messages` of the answers that the loss counts."""
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the template gets, such as "tools"."""

    @staticmethod
    def of(record: Record) -> Conversation:
        if not is_chat(record):
            keys = list(record.value)[:12] if isinstance(record.value, dict) else []
            raise SetupError(
                f"{record.where}, is no chat, as the records before it are. Chats and plain text "
                f"cannot be mixed. Its keys: {keys}."
            )
        _check_implemented(record)
        given, learnt = _turns(record)
        if not any(message["role"] == "assistant" for message in learnt):
            raise SetupError(f"{record.where}, has no answer of the assistant. Delete it.")
        given = _system_turn(record, [*given, *learnt][0]) + given
        counted = [
            place
            for place, message in enumerate(learnt, len(given))
            if message["role"] == "assistant" and _counts(Record(record.where, message))
        ]
        is_wanted = _is_desirable(record)
        return Conversation(record.where, given + learnt, counted * is_wanted, _variables(record))

    def spellings(self) -> Iterator[Conversation]:
        """Itself, and then with its tool calls in the other forms that some templates need."""
        yield self
        for content in ("", None) * any("tool_calls" in message for message in self.messages):
            filled = [{"content": content, **message} for message in self.messages]
            yield replace(self, messages=filled)
            yield replace(self, messages=list(map(_with_arguments_as_text, filled)))


def is_chat(record: Record) -> bool:
    """Tell a chat from a document, which may have the `prompt` that it was written for."""
    has = {name for name in (*CHAT_FIELDS, "text") if record.field(name) is not None}
    is_whole = has & {"messages", "conversations", "completion"} or has >= {"instruction", "output"}
    return bool(is_whole or (has and "text" not in has))


def _turns(record: Record) -> tuple[list[Message], list[Message]]:
    """The messages that are only given, and those whose answers are learnt."""
    for name in "messages", "conversations":
        if record.field(name) is not None:
            return [], _messages(record, name)
    is_alpaca = any(record.field(name) is not None for name in ("instruction", "output"))
    if not is_alpaca or record.field("completion") is not None:
        return _messages(record, "prompt", "user"), _messages(record, "completion", "assistant")
    asked = _text(record, "instruction"), record.field("input") and _text(record, "input")
    pairs = _parsed(record, "history", list) if record.field("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise SetupError(f'{record.where}, must have pairs of question and answer under "history".')
    pairs = [*pairs, ["\n\n".join(map(str, filter(None, asked))), _text(record, "output")]]
    turns = (turn for pair in pairs for turn in zip(["user", "assistant"], pair, strict=True))
    return [], [_message({"role": role, "content": text}, record.where) for role, text in turns]


def _system_turn(record: Record, first: Message) -> list[Message]:
    name = next(filter(record.field, ["system", "system_prompt"]), None)
    if name is None or (turn := {"role": "system", "content": _text(record, name)}) == first:
        return []
    if first["role"] == "system":
        raise SetupError(f'{record.where}, has "{name}" and another system message. Keep one.')
    return [turn]


def _variables(record: Record) -> dict[str, Any]:
    name = "chat_template_kwargs"
    variables = dict(_parsed(record, name, dict)) if record.field(name) else {}
    for name, meaning in {"functions": "tools", "tools": "tools", "documents": "documents"}.items():
        if record.field(name) and (items := _parsed(record, name, list)):
            variables[meaning] = items
    return variables


def _check_implemented(record: Record) -> None:
    for name in filter(record.field, _NOT_IMPLEMENTED):
        raise SetupError(
            f'{record.where}, has "{name}", but polymp does not train on {_NOT_IMPLEMENTED[name]}. '
            "Delete that field to train on the rest."
        )


def _is_desirable(record: Record) -> bool:
    """False for a record that KTO's formats give as a bad example."""
    labels = {str(record.field(name)).strip().lower() for name in ("label", "kto_tag")}
    if labels & {"0", "0.0"}:
        raise SetupError(
            f"{record.where}, has the label 0, which may mark a bad answer or be a class. Make it "
            "false to leave the chat out, or rename the field."
        )
    return "false" not in labels


def _counts(message: Record) -> bool:
    def truth(name: str, default: bool) -> bool:
        if (value := message.field(name)) is None:
            return default
        if (word := str(value).strip().lower()) not in _TRUTHS:
            raise SetupError(
                f'{message.where}, has {value!r:.60} under "{name}"; it must be 0 or 1.'
            )
        return _TRUTHS[word]

    return all(truth(name, True) for name in _COUNTS) and not truth("masked", False)


def _text(record: Record, name: str) -> str:
    if not isinstance(value := record.field(name), str):
        has = "nothing" if value is None else f"{value!r:.60}"
        raise SetupError(f'{record.where}, has {has} under "{name}"; it must be a string.')
    return value


def _parsed(record: Record, name: str, kind: type[Any]) -> Any:
    """A list or a dict, which may be spelt as JSON, as in a cell of a CSV file."""
    found = value = record.field(name)
    with contextlib.suppress(ValueError, RecursionError):
        found = json.loads(value) if isinstance(value, str) else value
    if not isinstance(found, kind):
        expected = "a list" if kind is list else "a JSON object"
        raise SetupError(
            f'{record.where}, has {value!r:.60} under "{name}"; it must be {expected}.'
        )
    return found


def _messages(record: Record, name: str, role_of_text: str | None = None) -> list[Message]:
    if role_of_text and not isinstance(record.field(name), list):
        return [{"role": role_of_text, "content": _text(record, name)}]
    listed = enumerate(_parsed(record, name, list), 1)
    return [_message(each, f"{record.where}, message {number}") for number, each in listed]


def _message(value: object, where: str) -> Message:
    # A table gives each message all the fields that any has, and templates test for a field.
    items = value.items() if isinstance(value, dict) else ()
    message = {folded(str(key)): each for key, each in items if each not in (None, [])}
    _check_implemented(record := Record(where, message))
    key = "value" if "from" in message else "content"
    role = folded(str(message.pop("from", message.get("role"))))
    if role not in _ROLES:
        raise SetupError(
            f'{where}, is {value!r:.80}; it must have "content", and a "role" among system, user, '
            'assistant and tool; or ShareGPT\'s "from" and "value".'
        )
    message["role"], content = _ROLES[role], message.pop("value", message.pop("content", None))
    if role == "function_call":
        message["function_call"], content = content, None
    if "function_call" in message:
        function = _parsed(record, "function_call", dict)
        message["tool_calls"] = [{"type": "function", "function": function}]
        del message["function_call"]
    if "tool_calls" in message:
        message["tool_calls"] = [_call(each, where) for each in _parsed(record, "tool_calls", list)]
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if isinstance(content, str):
        message["content"] = content
    elif content is not None or "tool_calls" not in message or _ROLES[role] != "assistant":
        raise SetupError(f'{where}, has {content!r:.60} under "{key}"; it must be text.')
    # Templates read one of these names, and only newer versions of transformers fill them in.
    if name := next(filter(message.get, _REASONING), None):
        message["reasoning_content"] = message["thinking"] = _text(record, name)
    return message


def _call(call: object, where: str) -> dict[str, Any]:
    """OpenAI spells a call's arguments as JSON, which a template would encode once more."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict)):
        raise SetupError(f"{where}, has the tool call {call!r:.60}; it must be an object.")
    if isinstance(arguments := function.get("arguments"), str):
        parsed = _parsed(Record(where, function), "arguments", dict) if arguments else {}
        function["arguments"] = parsed
    return call


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return {**call, "function": as_text(call["function"])}
        return {**call, "arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False)}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(as_text, calls))} if calls else message


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
