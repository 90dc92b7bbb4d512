"""Splitting, joining and renaming the tensors that frameworks group differently.

PyTorch's attention packs the query, key and value projections into `in_proj_weight`, where Paddle's
and most hand-written ones have three linear layers. `weights/recurrent.py` describes the other
case. Matrices here are all in the layout of one framework, and nothing is read until it is used.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from polymp.interfaces.types import Array
from polymp.weight_files.files import Stored
from polymp.weights import recurrent, rules

_PACKED = re.compile(r"(?P<layer>(?:.*\.)?)in_proj_(?P<key>weight|bias)")
# PyTorch keeps the three weights apart if keys or values have a width of their own.
_UNPACKED = re.compile(r"(?P<projection>(?:.*\.)?[qkv]_proj)_weight")
_SPLIT = re.compile(r"(?P<layer>(?:.*\.)?)(?P<role>[qkv])_proj\.(?P<key>weight|bias)")
# A decoder layer's attention to the encoder: its name in PyTorch, and where attention is split.
_CROSS_ATTENTION = ("multihead_attn", "cross_attn")
_BESIDE_CROSS_ATTENTION = ("self_attn.out_proj", "linear1", "linear2", "norm1", "norm2", "norm3")


@dataclass(frozen=True)
class Candidate:
    """A tensor on its way to a model or a file, with where it came from."""

    stored: Stored
    origins: tuple[str, ...]
    """The names that it had at the source: several if it was joined."""
    share: Fraction = Fraction(1)
    """How much of each origin it holds: a third if it was split off."""
    transposed: bool = False
    """Whether it was transposed on the way so far."""
    kind: str | None = None

    @property
    def origin(self) -> str:
        return " + ".join(self.origins)


Candidates = Mapping[str, Candidate]


def in_any_grouping(tensors: Candidates, framework: str) -> dict[str, Candidate]:
    """Return the tensors under every name by which some attention layer may ask for them."""
    found = {**_joined(tensors, framework), **_split(tensors, framework), **tensors}
    for one, other in (("out_proj", "o_proj"), _CROSS_ATTENTION):
        for name, tensor in list(found.items()):
            for old, new in ((one, other), (other, one)):
                if parts := _around(old, name):
                    found.setdefault(new.join(parts), tensor)
    return found


def in_grouping_of(framework: str, tensors: Candidates) -> dict[str, Candidate]:
    """Regroup the tensors of stock attention and recurrent layers for a framework's own layers."""
    is_split = rules.layout_of("attention", framework).in_sublayers
    found = (_split if is_split else _joined)(tensors, framework, only_stock=True)
    old, new = _CROSS_ATTENTION if is_split else _CROSS_ATTENTION[::-1]
    decoders = {
        parts[0]
        for name, tensor in found.items()
        if tensor.kind == "attention" and (parts := _around(old, name))
        if all(f"{parts[0]}{layer}.weight" in found for layer in _BESIDE_CROSS_ATTENTION)
    }
    found = {
        new.join(parts) if (parts := _around(old, name)) and parts[0] in decoders else name: tensor
        for name, tensor in found.items()
    }
    return _to_cells(found) if rules.layout_of("recurrent", framework).in_sublayers else found


def with_flat_names(tensors: Candidates) -> dict[str, Candidate]:
    """Return the tensors with each weight of a recurrent layer once, under PyTorch's name."""
    cells = {name: flat for name in tensors if (flat := recurrent.flat_name(name))}
    projected = {flat.layer for flat in cells.values() if flat.transposed}
    found = dict(tensors)
    for name, flat in cells.items():
        if flat.layer in projected:
            tensor = found.pop(name)
            found[flat.name] = _transposed(tensor) if flat.transposed else tensor
        elif flat.name in tensors:
            del found[name]
    return found


def is_packed(name: str) -> bool:
    """Whether only PyTorch's attention would call a tensor so."""
    return bool(_PACKED.fullmatch(name) or _UNPACKED.fullmatch(name))


def _split(tensors: Candidates, framework: str, only_stock: bool = False) -> dict[str, Candidate]:
    found = {}
    for name, tensor in tensors.items():
        applies = tensor.kind == "attention" or not only_stock
        packed, axis = _PACKED.fullmatch(name), _output_axis(framework)
        if applies and packed and tensor.stored.shape and not tensor.stored.shape[axis] % 3:
            for index, role in enumerate("qkv"):
                found[f"{packed['layer']}{role}_proj.{packed['key']}"] = replace(
                    tensor, stored=_third(tensor.stored, index, axis), share=Fraction(1, 3)
                )
        elif applies and (unpacked := _UNPACKED.fullmatch(name)):
            found[f"{unpacked['projection']}.weight"] = tensor
        else:
            found[name] = tensor
    return found


def _joined(tensors: Candidates, framework: str, only_stock: bool = False) -> dict[str, Candidate]:
    found = {}
    for name, tensor in tensors.items():
        split = _SPLIT.fullmatch(name) if tensor.kind == "attention" or not only_stock else None
        names = [f"{split['layer']}{role}_proj.{split['key']}" for role in "qkv"] if split else []
        parts = [tensors[each] for each in names if each in tensors]
        if not split or len(parts) < 3:
            found[name] = tensor
        elif tensor.stored.shape and len({tuple(part.stored.shape) for part in parts}) == 1:
            whole = _concatenated([part.stored for part in parts], _output_axis(framework))
            found[f"{split['layer']}in_proj_{split['key']}"] = replace(
                tensor, stored=whole, origins=tuple(part.origin for part in parts)
            )
        else:
            found[f"{split['layer']}{split['role']}_proj_{split['key']}"] = tensor
    return found


def _to_cells(tensors: Candidates) -> dict[str, Candidate]:
    """Add the cells' names. Paddle has the flat ones too, but wrongly if the layer projects."""
    cells = {
        name: cell
        for name, tensor in tensors.items()
        if tensor.kind == "recurrent" and (cell := recurrent.cell_name(name, tensors))
    }
    projected = {cell.layer for cell in cells.values() if cell.transposed}
    found = dict(tensors)
    for name, cell in cells.items():
        tensor = found.pop(name) if cell.layer in projected else found[name]
        found[cell.name] = _transposed(tensor) if cell.transposed else tensor
    return found


def _around(layer: str, name: str) -> tuple[str, str] | None:
    """Return what comes before and after the last layer in `name` that is called `layer`."""
    found = re.fullmatch(rf"((?:.*\.)?){layer}(\..*)", name)
    return (found[1], found[2]) if found else None


def _output_axis(framework: str) -> int:
    """Return the axis of output features, in both the weight and the bias of a projection."""
    return -1 if "weight" in rules.layout_of("attention", framework).transposed else 0


@dataclass(frozen=True)
class _Computed:
    """A `Stored` tensor that is made from others whenever it is read."""

    shape: Sequence[int]
    dtype: np.dtype[Any]
    compute: Callable[[], Array]

    def __getitem__(self, index: Any) -> Array:
        return np.asarray(self.compute()[index])


def _third(whole: Stored, index: int, axis: int) -> Stored:
    shape = list(whole.shape)
    shape[axis] //= 3
    return _Computed(shape, whole.dtype, lambda: np.split(whole[...], 3, axis)[index])


def _concatenated(parts: Sequence[Stored], axis: int) -> Stored:
    shape = list(parts[0].shape)
    shape[axis] *= len(parts)
    return _Computed(shape, parts[0].dtype, lambda: np.concatenate([p[...] for p in parts], axis))


def _transposed(tensor: Candidate) -> Candidate:
    stored = tensor.stored
    turned = _Computed(stored.shape[::-1], stored.dtype, lambda: stored[...].T)
    return replace(tensor, stored=turned, transposed=not tensor.transposed)
