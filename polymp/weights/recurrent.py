"""The two sets of names that a recurrent layer's weights may have.

PyTorch keeps them flat on the layer, as `weight_ih_l1_reverse`. Paddle keeps them in a cell for
each depth and direction, as `1.cell_bw.weight_ih`, and repeats them under PyTorch's names. With a
projection it hands out those names wrongly, so only the cells can be trusted.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

FLAT = re.compile(
    r"(?P<layer>(?:.*\.)?)(?P<key>(?:weight|bias)_(?:ih|hh|hr))_l(?P<depth>\d+)(?P<back>_reverse)?"
)
_IN_CELL = re.compile(
    r"(?P<layer>(?:.*\.)?)(?P<depth>\d+)\.cell(?:_fw|(?P<back>_bw))?"
    r"\.(?P<key>(?:weight|bias)_(?:ih|hh|ho))"
)
# An LSTM's projection has another name in a cell, and is transposed there.
_FLAT_PROJECTION, _CELL_PROJECTION = "weight_hr", "weight_ho"


class Counterpart(NamedTuple):
    """What a weight is called in the other set of names."""

    layer: str
    """The prefix that all names of the recurrent layer share."""
    name: str
    transposed: bool


def flat_name(name: str) -> Counterpart | None:
    """Return PyTorch's name for the weight of a cell, or None for any other name."""
    if not (found := _IN_CELL.fullmatch(name)):
        return None
    layer, key = found["layer"], found["key"].replace(_CELL_PROJECTION, _FLAT_PROJECTION)
    flat = f"{layer}{key}_l{found['depth']}{'_reverse' if found['back'] else ''}"
    return Counterpart(layer, flat, key == _FLAT_PROJECTION)


def cell_name(name: str, names: Collection[str]) -> Counterpart | None:
    """Do the inverse of `flat_name`. The model's `names` show whether the layer runs both ways."""
    if not (found := FLAT.fullmatch(name)):
        return None
    layer, key = found["layer"], found["key"].replace(_FLAT_PROJECTION, _CELL_PROJECTION)
    forward = "cell_fw" if f"{layer}weight_ih_l0_reverse" in names else "cell"
    nested = f"{layer}{found['depth']}.{'cell_bw' if found['back'] else forward}.{key}"
    return Counterpart(layer, nested, key == _CELL_PROJECTION)
