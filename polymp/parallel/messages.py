"""Exchanging small Python values between ranks."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from polymp.arrays import tensor, to_numpy
from polymp.interfaces.collectives import Collectives

_USUAL_BYTES = 512


def exchange(value: Any, group: Collectives) -> list[Any]:
    """Every rank's value, which JSON must be able to hold. Short ones take one collective."""
    text = json.dumps(value).encode()
    if group.size == 1:
        return [json.loads(text)]
    rows = _gather(text, _USUAL_BYTES, group)
    longest = max(length for length, _ in rows)
    if longest > _USUAL_BYTES:
        rows = _gather(text, longest + -longest % 8, group)
    return [json.loads(received[:length]) for length, received in rows]


def _gather(text: bytes, capacity: int, group: Collectives) -> list[tuple[int, bytes]]:
    words = np.frombuffer(text[:capacity].ljust(capacity), np.int64)
    rows = to_numpy(group.all_gather(tensor(np.append(len(text), words)[None])))
    return [(int(row[0]), row[1:].tobytes()) for row in rows]
