"""The contract for a framework's own files of whole models, as it deploys them."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from pathlib import Path

from polymp import registry
from polymp.porting.folder import Capture, ModelFolder


class ModelFormat(ABC):
    """`BackendSpec.model_format` names the subclass, whose module must not import the framework."""

    name: str
    """What `polymp convert --to` calls it."""

    @abstractmethod
    def recognises(self, path: Path) -> bool:
        """Tell whether a file or folder is meant to be in this format."""

    @abstractmethod
    def read(self, path: Path) -> Capture:
        """Return the saved model as a port, on any backend. Never run code from the files."""

    @abstractmethod
    def write(self, port: ModelFolder, folder: Path, overwrite: bool) -> list[str]:
        """Write a port in this format, and return a sentence for each check of the result."""


def model_formats() -> list[ModelFormat]:
    named = (spec.model_format for spec in registry.specs().values())
    return [pkgutil.resolve_name(each)() for each in named if each]
