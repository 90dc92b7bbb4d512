"""Text as batches for a language model."""

from __future__ import annotations

import codecs
import functools
from pathlib import Path

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array

_IGNORED = -100

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path | None) -> str:
    """A file's text with plain line ends, or by default Python's own help topics."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    try:
        raw = path.read_bytes()
        encoding = next(
            (name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8-sig"
        )
        return raw.decode(encoding).replace("\r\n", "\n")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SetupError(
            f"{path} is not {error.encoding} text at byte {error.start}. Save it as UTF-8."
        ) from error


class TrainingWindows:
    """Each epoch visits every window of the text once, in an order that the seed decides."""

    def __init__(self, tokens: Array, length: int, seed: int, source: str) -> None:
        self._tokens, self._length, self._seed = tokens, length, seed
        self._count = (len(tokens) - 1) // length
        if self._count < 1:
            raise SetupError(
                f"{source} has {len(tokens)} tokens, but one sequence needs {length + 1}. "
                "Use a longer text or a smaller --seq-len."
            )
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)

    def batch(self, seen: int, size: int, rank: int = 0, ranks: int = 1) -> dict[str, Array]:
        """One rank's share of the batch that follows `seen` sequences."""
        visits = np.array_split(np.arange(seen, seen + size), ranks)[rank]
        windows = [self._order(visit // self._count)[visit % self._count] for visit in visits]
        positions = np.array(windows)[:, None] * self._length + np.arange(self._length + 1)
        rows = self._tokens[positions].astype(np.int64)
        return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}

    def _shuffled(self, epoch: int) -> Array:
        return np.random.default_rng([self._seed, epoch]).permutation(self._count)


def evaluation_batches(tokens: Array, length: int, rank: int, ranks: int) -> list[dict[str, Array]]:
    """One rank's windows, one to a batch. Together they predict each token but the first, once."""
    length = min(length, len(tokens) - 1)
    padding = (0, -(len(tokens) - 1) % (length * ranks))
    inputs, targets = (
        np.pad(part.astype(np.int64), padding, constant_values=filler).reshape(-1, ranks, 1, length)
        for part, filler in ((tokens[:-1], 0), (tokens[1:], _IGNORED))
    )
    return [{"tokens": x[rank], "targets": y[rank]} for x, y in zip(inputs, targets, strict=True)]
