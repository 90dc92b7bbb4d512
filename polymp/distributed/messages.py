"""Passing small Python values between ranks.

A value travels as JSON text in an int64 tensor, whose first element is the text's length.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from polymp import errors
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.registry import backend

_USUAL_BYTES = 512  # a longer text takes a second message, once its length is known
_ERRORS_BY_NAME = {
    kind.__name__: kind
    for kind in (
        errors.PolympError,
        errors.SetupError,
        errors.UnsupportedError,
        errors.CheckpointError,
        errors.NonFiniteError,
    )
}


def all_gather_json(value: Any, group: Collectives) -> list[Any]:
    """Return every rank's `value`, which JSON must be able to hold, in the order of the ranks."""
    text, group = json.dumps(value).encode(), group.on_host
    if group.size == 1:
        return [json.loads(text)]
    rows = _gather(text, _USUAL_BYTES, group)
    longest = max(length for length, _ in rows)
    if longest > _USUAL_BYTES:
        rows = _gather(text, longest, group)
    return [json.loads(received[:length]) for length, received in rows]


def check_same(group: Collectives, settings: Mapping[str, object]) -> None:
    """Raise a `SetupError` on every rank if any of the settings differs between ranks."""
    first, *others = all_gather_json({name: repr(value) for name, value in settings.items()}, group)
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if other.get(name) != first[name]]:
            cases = (f"{name} is {first[name]} and {other.get(name)}" for name in differing)
            raise errors.SetupError(f"Ranks 0 and {rank} disagree: {'; '.join(cases)}.")


@contextlib.contextmanager
def failing_together(group: Collectives) -> Iterator[None]:
    """Make every rank raise if the block raises on any rank. The block must not communicate.

    The other ranks raise the same class if it is one of polymp's, and otherwise `CollectiveError`.
    """
    try:
        yield
    except Exception as error:
        names = (kind.__name__ for kind in type(error).__mro__)
        all_gather_json([next(filter(_ERRORS_BY_NAME.get, names), None), str(error)], group)
        raise
    for rank, failure in enumerate(all_gather_json(None, group)):
        if failure:
            kind = _ERRORS_BY_NAME.get(failure[0], errors.CollectiveError)
            raise kind(f"On rank {rank}: {failure[1]}")


def send(value: Any, target: int, group: Collectives) -> None:
    """Send a value that JSON can hold to the rank `target`, which calls `receive`."""
    text, group = json.dumps(value).encode(), group.on_host
    group.send(_packed(text, _USUAL_BYTES, group), target)
    if len(text) > _USUAL_BYTES:
        group.send(_packed(text, len(text), group), target)


def receive(source: int, group: Collectives) -> Any:
    group = group.on_host
    words = backend().tensors.to_numpy(group.receive([1 + _USUAL_BYTES // 8], "int64", source))
    if (length := int(words[0])) > _USUAL_BYTES:
        words = backend().tensors.to_numpy(group.receive([1 + -(-length // 8)], "int64", source))
    return json.loads(words[1:].tobytes()[:length])


def _packed(text: bytes, capacity: int, group: Collectives) -> Tensor:
    """Pack the text's whole length, and then its first `capacity` bytes, into an int64 tensor."""
    padded = text[:capacity].ljust(capacity + -capacity % 8)
    words = np.append(len(text), np.frombuffer(padded, np.int64))
    return backend().tensors.from_numpy(words, group.device)


def _gather(text: bytes, capacity: int, group: Collectives) -> list[tuple[int, bytes]]:
    """Return the whole length of each rank's text, with as much of it as fits in `capacity`."""
    rows = (
        backend()
        .tensors.to_numpy(group.all_gather(_packed(text, capacity, group)))
        .reshape(group.size, -1)
    )
    return [(int(row[0]), row[1:].tobytes()) for row in rows]
