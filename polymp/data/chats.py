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


@dataclass
class ChatEncoder:
    """Encodes conversations of up to `length` tokens, and keeps count of what it loses."""

    tokenizer: Tokenizer
    length: int
    counted_tokens: int = 0
    losses: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each way of losing tokens, how many chats it befell and where the first is."""

    def encode(self, chat: Conversation) -> Array | None:
        """Return a row of (token, target) for each position, or None if no target is left."""
        template = self.tokenizer.chat_template()
        if not chat.counted:
            self._lose("dropped for having no answer", chat)
            return None
        text = template.render(chat)
        try:
            text.encode()  # JSON can spell half a surrogate pair, which is no text
        except UnicodeEncodeError as error:
            raise SetupError(f"{chat.where}, is not valid Unicode: {error.reason}.") from error
        readable = text[: _CHARACTERS_A_TOKEN * self.length]
        whole = self.tokenizer.encode(readable)
        ids = whole[: self.length + 1]
        is_counted, is_cut = np.zeros(len(ids), bool), False
        for start, end in template.answers(chat, text):
            # A token that lies only partly in an answer counts.
            first, _ = self.tokenizer.tokens_within(readable[:start], whole)
            last, is_filled = self.tokenizer.tokens_within(readable[:end], whole)
            is_counted[first : (last := last + (not is_filled))] = True
            if is_cut := last > len(ids) or end > len(readable):
                break
        if not is_counted[1:].any():
            reason = f"no answer within {self.length} tokens" if is_cut else "only empty answers"
            self._lose(f"dropped for having {reason}", chat)
            return None
        if is_cut:
            self._lose(f"cut to {self.length} tokens", chat)
        rows = np.stack([ids[:-1], np.where(is_counted, ids, IGNORED)[1:]], 1)
        self.counted_tokens += int(is_counted[1:].sum())
        return rows[: np.flatnonzero(is_counted)[-1]]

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
