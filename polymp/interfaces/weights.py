"""How a framework names, lays out and stores weights. None of it needs the framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from polymp.interfaces.types import Array


@dataclass(frozen=True)
class LayerLayout:
    """How one kind of stock layer differs from PyTorch's. Its tensors go by PyTorch's names."""

    names: Mapping[str, str] = field(default_factory=dict)
    """The framework's own name for each tensor that it calls something else."""
    transposed: Collection[str] = ()
    """The matrices that the framework stores transposed."""
    flattened: Mapping[str, str] = field(default_factory=dict)
    """The tensors that it stores flat, each with the layer attribute that holds the real shape."""
    absent: Collection[str] = ()
    """The tensors that PyTorch's layer has and this one lacks."""
    in_sublayers: bool = False
    """For "attention", that it has the linear layers `q_proj`, `k_proj` and `v_proj` in place of
    packed tensors. For "recurrent", that its weights lie in cells, as in `0.cell.weight_ih`."""


@dataclass(frozen=True)
class ParameterSettings:
    """What a framework lets a parameter say about its own update, as Paddle's `ParamAttr` does."""

    lr_factor: float = 1.0
    penalty: tuple[float, float] | None = None
    """The L1 and L2 coefficients of its regularizer, which replaces the optimizer's."""
    is_clipped: bool = True


class PolympState(dict[str, object]):
    """A state dict that a framework has saved from polymp's layers, and so in PyTorch's layout."""


class WeightFormat(ABC):
    """A reader and writer of a framework's own weight files, which works without the framework."""

    suffixes: tuple[str, ...]
    """The file name endings, in lower case and with the dot."""
    folder_contents: tuple[str, ...] = ()
    """If the format is a folder, glob patterns for all of its files."""

    def recognises(self, path: Path) -> bool:
        """Tell whether `path` is a file or folder in this format."""
        return path.is_file() and path.suffix.lower() in self.suffixes

    @abstractmethod
    def read(self, path: Path) -> object:
        """Return what was saved, with NumPy arrays for tensors. Never run code from the file."""

    @abstractmethod
    def write(self, path: Path, arrays: Mapping[str, Array]) -> None:
        """Write contiguous arrays, by name, to `path`, which does not exist yet."""
