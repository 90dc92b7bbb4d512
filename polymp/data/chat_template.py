"""A model's chat template, and where in its text the assistant's answers lie."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from polymp.data.conversations import Conversation
from polymp.data.sandbox import SandboxedTemplate, TemplateFailure
from polymp.errors import SetupError
from polymp.support.storage import read_json, reason_of

MARK = "\U0010fffd"  # of private use, so that no answer begins or ends with it


class ChatTemplate:
    """Turns conversations into the text that transformers' `apply_chat_template` gives.

    `special_tokens` are the template's variables, such as "eos_token". `added_tokens` are all the
    texts that the tokenizer never splits.
    """

    def __init__(
        self,
        sources: Mapping[str, str],
        origin: Path,
        special_tokens: Mapping[str, str],
        added_tokens: Sequence[str],
    ) -> None:
        self._special_tokens = special_tokens
        self._added_tokens = [token for token in added_tokens if token.strip()]
        try:
            self._templates = {name: SandboxedTemplate(text) for name, text in sources.items()}
        except TemplateFailure as error:
            raise SetupError(f"The chat template in {origin} is not valid: {error}.") from error

    @staticmethod
    def find(
        folder: Path, special_tokens: Mapping[str, str], added_tokens: Sequence[str]
    ) -> ChatTemplate | None:
        """Read the template from where transformers saves it, or once did."""
        for name in ("chat_template.jinja", "tokenizer_config.json", "chat_template.json"):
            if (path := folder / name).is_file() and (sources := _sources_in(path)):
                return ChatTemplate(sources, path, special_tokens, added_tokens)
        return None

    def render(self, chat: Conversation, for_an_answer: bool = False) -> str:
        """Return the conversation's text. `for_an_answer` opens the assistant's next turn."""
        with_tools = chat.tools and "tool_use" in self._templates
        variables = {
            **self._special_tokens,
            "messages": chat.messages,
            "tools": chat.tools,
            "documents": None,
            "add_generation_prompt": for_an_answer,
        }
        try:
            return self._templates["tool_use" if with_tools else "default"].render(variables)
        except TemplateFailure as error:
            raise SetupError(f"{chat.where}: the chat template fails on it: {error}.") from error

    def answers(self, chat: Conversation, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end in `text` of each counted answer, with its end-of-turn token.

        An answer is the part of the text that changes when a mark takes its place. That holds
        however a template trims answers, spells tool calls or rewrites earlier turns.
        """
        for turn in chat.counted:
            before, mark, after = self.render(chat.with_answer(turn, MARK)).rpartition(MARK)
            if not mark:
                raise SetupError(f"{chat.where}: the chat template leaves out message {turn + 1}.")
            start = _common_length(text, before)
            end = len(text) - _common_length(text[start:][::-1], after[::-1])
            yield start, end + len(self.end_of_turn) * text.startswith(self.end_of_turn, end)

    @functools.cached_property
    def end_of_turn(self) -> str:
        """What follows an answer, up to and with the first added token, such as "<|im_end|>"."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}]
        after = self.render(Conversation("A question and its answer", turns)).rpartition(MARK)[2]
        ends = (after.index(token) + len(token) for token in self._added_tokens if token in after)
        return after[: min(ends, default=len(after))]


def _sources_in(path: Path) -> dict[str, str]:
    """Return the "default" template, and the "tool_use" one that a few models have beside it."""
    found: Any
    if path.suffix == ".jinja":
        paths = {
            "default": path,
            "tool_use": path.parent / "additional_chat_templates/tool_use.jinja",
        }
        try:
            return {
                name: each.read_text("utf-8-sig") for name, each in paths.items() if each.is_file()
            }
        except (OSError, UnicodeError) as error:
            raise SetupError(f"Cannot read {path}: {reason_of(error)}.") from error
    if not (found := read_json(path).get("chat_template")):
        return {}
    listed = found if isinstance(found, list) else [{"name": "default", "template": found}]
    named = {
        str(each.get("name")): each.get("template") for each in listed if isinstance(each, dict)
    }
    if not isinstance(named.get("default"), str):
        raise SetupError(f'The chat_template of {path} is no text, and has none named "default".')
    return {name: str(named[name]) for name in ("default", "tool_use") if name in named}


def _common_length(first: str, second: str) -> int:
    """The length of the texts' common beginning."""
    sizes = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect(sizes, False, key=lambda size: first[:size] != second[:size])
