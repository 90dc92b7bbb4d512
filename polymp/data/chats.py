"""Turning conversations into tokens, with a target only where the assistant speaks."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from polymp.data.conversations import Conversation
from polymp.data.tokenizer import Tokenizer
from polymp.errors import SetupError
from polymp.interfaces.types import Array

IGNORED = -100
# Far more than a token has on average. Text beyond that would only be cut off.
_CHARACTERS_A_TOKEN = 256


@dataclass(frozen=True)
class ChatLimit:
    """How many tokens a chat may have, and whether a longer one is cut or stops the run."""

    tokens: int = 2**31
    cuts: bool = False


@dataclass
class ChatEncoder:
    """Encodes conversations, and keeps count of what the user has asked it to leave out."""

    tokenizer: Tokenizer
    limit: ChatLimit
    counted_tokens: int = 0
    losses: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each way of losing tokens, how many chats it befell and where the first is."""

    def encode(self, chat: Conversation) -> Array | None:
        """Return a row of (token, target) for each position, or None if no target is left."""
        template, length = self.tokenizer.chat_template(), self.limit.tokens
        if not chat.counted:
            self._lose("left out by a weight or a label", chat)
            return None
        text, spans = template.answers(chat)
        try:
            text.encode()  # JSON can spell half a surrogate pair, which is no text
        except UnicodeEncodeError as error:
            raise SetupError(f"{chat.where}, is not valid Unicode: {error.reason}.") from error
        ids, starts, ends = self.tokenizer.placed(text[: _CHARACTERS_A_TOKEN * length])
        is_counted = np.zeros(len(ids), bool)
        for start, end in spans:  # a token that lies only partly in an answer counts
            is_counted[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
        is_long = spans[-1][1] > _CHARACTERS_A_TOKEN * length or is_counted[length + 1 :].any()
        if is_long and not self.limit.cuts:
            raise SetupError(
                f"{chat.where}, has more than the {length:,} tokens that the model takes. Shorten "
                "it, or give --seq-len to cut long chats."
            )
        if not len(places := np.flatnonzero(is_counted[1 : length + 1])):
            if not is_long:
                raise SetupError(f"{chat.where}, has only empty answers. Delete it.")
            self._lose(f"dropped for having no answer within {length} tokens", chat)
            return None
        if is_long:
            self._lose(f"cut to {length} tokens", chat)
        self.counted_tokens += len(places)
        return np.stack([ids[:-1], np.where(is_counted, ids, IGNORED)[1:]], 1)[: places[-1] + 1]

    def notices(self) -> list[str]:
        """Say how many chats were cut or dropped."""
        if not self.losses:
            return ["No chat was cut or dropped."]
        lines = [
            f"{count:,} {'chat was' if count == 1 else 'chats were'} {what}, first {where}."
            for what, (count, where) in self.losses.items()
        ]
        is_length_at_fault = any("tokens" in what for what in self.losses)
        return lines + ["--seq-len sets that length."] * is_length_at_fault

    def _lose(self, what: str, chat: Conversation) -> None:
        count, first = self.losses.get(what, (0, chat.where))
        self.losses[what] = count + 1, first
