"""The containers in which a ported model returns its results."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any


class Outputs(dict[str, Any]):
    """A dict whose keys are also attributes, and whose values can be taken by position.

    It stands in for a dict, a dataclass or one of transformers' outputs.

    Example:
        >>> from polymp.porting.results import Outputs
        >>> outputs = Outputs(loss=0.5, logits=[1.0, 2.0])
        >>> outputs.loss, outputs["loss"], outputs[0]
        (0.5, 0.5, 0.5)
    """

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"The result has no {key}. It has {', '.join(self)}.")
        return self[key]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def grouped(kind: str, keys: tuple[str, ...], items: Sequence[Any]) -> Any:
    """Put items into the container that a `Group` of this kind describes."""
    if kind == "dict":
        return Outputs(zip(keys, items, strict=True))
    if kind == "namedtuple":
        return _named_tuple(keys)(*items)
    return tuple(items) if kind == "tuple" else list(items)


@functools.cache
def _named_tuple(keys: tuple[str, ...]) -> Any:
    """Like `collections.namedtuple`, which would compile the keys as source text."""
    members = {key: property(operator.itemgetter(index)) for index, key in enumerate(keys)}
    create = {"__new__": lambda kind, *items: tuple.__new__(kind, items), "_fields": keys}
    return type("Outputs", (tuple,), {**members, **create, "__slots__": ()})
