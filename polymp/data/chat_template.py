"""A model's chat template, and where in its text the assistant's answers lie."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import resource
import signal
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import psutil

from polymp.data.conversations import Conversation, Message
from polymp.errors import SetupError
from polymp.support.storage import reason_of

SECONDS, CHARACTERS, MEMORY_BYTES = 10, 2**26, 2**30
_MARK = "@polymp{}@"
_MARKS = re.compile(_MARK.format(r"(\d+)"))
# Newer versions of transformers drop a content of None, for which some templates test.
_AS_GIVEN = "{% set messages = messages_as_given %}\n"
_THINKING = re.compile(r"</?think>")


@dataclass(frozen=True)
class _Turns:
    """How a template frames an answer."""

    header: str
    """What both the generation prompt and an answer begin with."""
    last_end: str
    """What ends a chat's last answer, such as "<|im_end|>"."""
    trailer: str
    """Whatever follows that."""
    earlier_end: str
    """What ends an answer that is not the last."""


class ChatTemplate:
    """Renders conversations through a tokenizer of transformers, in limited time and memory.

    A template is a stranger's code. Use it in the main thread, where a timer can interrupt it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, added)) or "(?!)")

    @property
    def end_of_turn(self) -> str:
        """What a model says to end its answer, such as "<|im_end|>"."""
        return "".join(self._added_token.findall(self._turns.last_end)[-1:])

    def render(self, chat: Conversation, for_an_answer: bool = False) -> str:
        """Return the conversation's text. `for_an_answer` opens the assistant's next turn."""
        try:
            with _limited():
                source = self._tokenizer.get_chat_template(tools=chat.variables.get("tools"))
                text: str = self._tokenizer.apply_chat_template(
                    chat.messages,
                    chat_template=_AS_GIVEN + source.removeprefix("\N{BYTE ORDER MARK}"),
                    messages_as_given=chat.messages,
                    add_generation_prompt=for_an_answer,
                    tokenize=False,
                    **chat.variables,
                )
                if len(text) > CHARACTERS:
                    raise MemoryError
        except Exception as error:  # a template's expressions can raise anything
            reason = "its text is too large" if isinstance(error, MemoryError) else reason_of(error)
            raise SetupError(
                f"{chat.where}: the chat template fails on it: {reason.rstrip('.')}."
            ) from error
        return text

    def answers(self, chat: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """Return the text up to the last counted answer, and each such answer's span in it.

        A chat of which the template leaves something out is refused.
        """
        errors = []
        for spelt in replace(chat, messages=chat.messages[: chat.counted[-1] + 1]).spellings():
            try:
                return self._answers(spelt)
            except SetupError as error:
                errors.append(error)
        raise min(errors, key=lambda error: error.__cause__ is not None)  # failures say least

    def _answers(self, chat: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """An answer runs from the generation prompt to the token that ends its turn.

        Templates rewrite earlier turns, so the text of a shorter chat is no prefix of the whole.
        Each answer is therefore placed by a mark in the message before it. Its prompt and its end
        are rendered with only the nearest messages, which keeps the time linear.
        """
        text = self.render(chat)
        for name in chat.variables.keys() & {"tools", "documents"}:
            if self.render(replace(chat, variables={**chat.variables, name: None})) == text:
                _refuse(chat, f'leaves out its "{name}"')
        marked = list(map(_marked, chat.messages, range(len(chat.messages))))
        anchors = self._anchors(replace(chat, messages=marked), text)
        turns = [place for place, each in enumerate(marked) if each["role"] == "assistant"]
        spans, end, counted = [], 0, set(chat.counted)
        for previous, place in zip([turns[0], *turns], turns, strict=False):
            nearest = replace(chat, messages=marked[: turns[0]] + marked[previous:place])
            if (anchor := anchors.get(place - 1)) is not None:
                prompt = _MARKS.split(self.render(nearest, for_an_answer=True))[-1]
                start = anchor + self._common_length(prompt, text[anchor : anchor + len(prompt)])
            else:  # no question comes before it
                anchor, header = end, self._turns.header
                start = found + len(header) if (found := text.find(header, end)) >= 0 else end
            if place == turns[-1]:
                end = len(text.removesuffix(self._turns.trailer))
            else:
                as_last = self.render(replace(chat, messages=[*nearest.messages, marked[place]]))
                as_last = _MARKS.split(as_last)[-1].removesuffix(self._turns.trailer)
                end = self._end(text[: anchors.get(place + 1)], anchor, start, as_last)
            if not end >= start > 0:
                _refuse(chat, f"does not show where message {place + 1} begins and ends")
            if place in counted:
                _check_rendered(chat, place, text[anchor:end])
                spans.append((start, end))
        return text, spans

    def _anchors(self, marked: Conversation, text: str) -> dict[int, int]:
        """Where in the text each message's content ends, but for the assistant's."""
        parts, anchors, length = _MARKS.split(self.render(marked)), dict[int, int](), 0
        for part, number in zip(parts[::2], parts[1::2], strict=False):
            anchors[int(number)] = length = length + len(part)
        for place, message in enumerate(marked.messages):
            if place not in anchors and _MARK.format(place) in (message.get("content") or ""):
                _refuse(marked, f"leaves out message {place + 1}")
        if "".join(parts[::2]) != text:
            _refuse(marked, "rewrites the questions, so that the answers cannot be found")
        return anchors

    def _end(self, text: str, anchor: int, start: int, as_last: str) -> int:
        """Where an earlier answer ends, or -1. `as_last` would follow `anchor` if it came last."""
        if text.startswith(as_last, anchor):
            return anchor + len(as_last)
        own = filter(as_last.endswith, self._added_token.findall(as_last)[-1:])
        for ending in *own, self._turns.earlier_end:
            if (found := text.find(ending, start)) >= 0:
                return found + len(ending)
        return -1

    def _common_length(self, prompt: str, text: str) -> int:
        """How much of a prompt a text begins with, without a part of an added token."""
        length = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 - these are no paths
        tokens = self._added_token.finditer(prompt)
        return next((each.start() for each in tokens if each.start() < length < each.end()), length)

    @functools.cached_property
    def _turns(self) -> _Turns:
        words = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
        chat = Conversation("A question and its answer", words * 2)
        prompt = self.render(replace(chat, messages=words[:1]), for_an_answer=True)
        text, asked = self.render(chat), self.render(replace(chat, messages=words[:1]))
        asked, prompt, text = (each.partition("Hello")[2] for each in (asked, prompt, text))
        header = prompt[self._common_length(prompt, asked) : self._common_length(prompt, text)]
        earlier = text.partition("Goodbye")[2].partition("Hello")[0]
        last = text.rpartition("Goodbye")[2]
        shared = list(self._added_token.finditer(last[: self._common_length(last, earlier)]))
        last_end = last[: shared[-1].end()] if shared else self._up_to_a_token(last)
        earlier_end = (
            last_end if last_end and earlier.startswith(last_end) else self._up_to_a_token(earlier)
        )
        return _Turns(header, last_end, last.removeprefix(last_end), earlier_end)

    def _up_to_a_token(self, text: str) -> str:
        return text[: token.end()] if (token := self._added_token.search(text)) else text


def _marked(message: Message, place: int) -> Message:
    """With a mark after its content, but before the spaces that a template may trim."""
    if message["role"] == "assistant" or not (words := message["content"].rstrip()):
        return message
    return {**message, "content": words + _MARK.format(place) + message["content"][len(words) :]}


def _check_rendered(chat: Conversation, place: int, text: str) -> None:
    """Refuse an answer whose words are not in its text. Templates may drop earlier reasoning."""
    message, is_last = chat.messages[place], place == len(chat.messages) - 1
    calls, content = message.get("tool_calls", []), message.get("content") or ""
    parts = {
        "reasoning": message.get("reasoning_content", "") if is_last else "",
        "text": content if is_last else "" if calls else content.rpartition("</think>")[2],
        "tool calls": " ".join(str(each.get("function", each).get("name", "")) for each in calls),
    }
    for name, part in parts.items():
        position = 0
        for word in re.findall(r"\w+", _THINKING.sub(" ", part)):
            if (position := text.find(word, position)) < 0:
                _refuse(chat, f"leaves out the {name} of message {place + 1}, at {word!r:.40}")
            position += len(word)


def _refuse(chat: Conversation, fault: str) -> NoReturn:
    raise SetupError(
        f"{chat.where}: the chat template {fault}. Change the record, or put another "
        "chat_template.jinja beside the model's tokenizer."
    )


@contextlib.contextmanager
def _limited() -> Iterator[None]:
    def time_is_up(*_: object) -> NoReturn:
        raise TimeoutError(f"it ran for over {SECONDS} s")

    handler, limits = (
        signal.signal(signal.SIGVTALRM, time_is_up),
        resource.getrlimit(resource.RLIMIT_AS),
    )
    allowed = psutil.Process().memory_info().vms + MEMORY_BYTES
    if not 0 <= limits[0] < allowed:
        resource.setrlimit(resource.RLIMIT_AS, (allowed, limits[1]))
    # It repeats, because Jinja swallows errors while it folds constants.
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
