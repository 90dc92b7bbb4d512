"""How a framework names, lays out and stores weights. None of it needs the framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from polymp.interfaces.types import Array


@dataclass(frozen=True)
class LayerLayout:
    """Where one kind of layer differs from PyTorch's. Tensors go by PyTorch's names here."""

    names: Mapping[str, str] = field(default_factory=dict)
    transposed: Collection[str] = ()
    flattened: Mapping[str, str] = field(default_factory=dict)
    """Each with the layer's attribute that holds its real shape."""
    absent: Collection[str] = ()


class WeightFormat(ABC):
    """A framework's own file format."""

    suffixes: tuple[str, ...]

    def recognises(self, path: Path) -> bool:
        return path.is_file() and path.suffix.lower() in self.suffixes

    @abstractmethod
    def read(self, path: Path) -> object:
        """What was saved, with NumPy arrays for tensors. It never runs code from the file."""

    @abstractmethod
    def write(self, path: Path, arrays: Mapping[str, Array]) -> None:
        """The arrays are contiguous, and nothing is at `path` yet."""
