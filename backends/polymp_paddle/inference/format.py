"""The `ModelFormat` of Paddle's saved models."""

from __future__ import annotations

from pathlib import Path

from polymp.errors import SetupError
from polymp.porting.folder import Capture, ModelFolder
from polymp.porting.formats import ModelFormat
from polymp.registry import backend

_SUFFIXES = ".json", ".pdmodel", ".pdiparams"


class InferenceFormat(ModelFormat):
    name = "paddle-inference"

    def recognises(self, path: Path) -> bool:
        if path.is_dir():
            return (path / "inference.pdiparams").exists()
        has_weights = path.suffix in _SUFFIXES and path.with_suffix(".pdiparams").exists()
        return has_weights or path.name == "inference.json"

    def read(self, path: Path) -> Capture:
        from polymp_paddle.inference.importing import port_of  # importing it binds the backend

        graph = path / "inference.json" if path.is_dir() else path.with_suffix(".json")
        if not graph.exists() and graph.with_suffix(".pdmodel").exists():
            raise SetupError(
                f"{graph.with_suffix('.pdmodel')} has the format of Paddle 2. Export it again "
                "with Paddle 3, which writes a .json file, or port its source as FILE.py:FUNCTION."
            )
        return port_of(graph)

    def write(self, port: ModelFolder, folder: Path, overwrite: bool) -> list[str]:
        if backend().spec.framework != "paddle":
            raise SetupError(f"--to {self.name} needs Paddle. Run it with POLYMP_BACKEND=paddle.")
        from polymp_paddle.inference.exporting import export

        return export(port, folder, overwrite)
