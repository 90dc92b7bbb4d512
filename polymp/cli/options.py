"""Flags that several commands take."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from polymp.errors import SetupError

DATA = "Chats or text: JSON Lines, JSON, CSV, Parquet, plain text, a folder of those, or .npy ids."
SEQ_LEN = "Tokens per sequence of a text. Chats are cut only if this is given."

Model = Annotated[str, typer.Option(help='"tiny", a Hugging Face folder, a run, or a hub id.')]
Precision = Annotated[str, typer.Option(help="fp32, bf16, fp16 or fp8.")]
Nproc = Annotated[
    int | None, typer.Option(help="How many ranks to start.", show_default="as the layout needs")
]
Tp = Annotated[int, typer.Option(help="Tensor-parallel ranks.")]
Device = Annotated[str | None, typer.Option(help="cpu or cuda.", show_default="cuda, if present")]
DetailedSteps = Annotated[
    int, typer.Option(help="Steps recorded in full; later ones keep no activations or gradients.")
]
Junit = Annotated[Path | None, typer.Option(help="Write JUnit XML.")]


def check_output(flag: str, path: Path | None, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse an output file that cannot be written, or that is one of the inputs."""
    if path is None:
        return
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"{flag} is {path}, which cannot be written. Does its folder exist?")
    if path.exists() and any(
        source and os.path.exists(source) and path.samefile(source) for source in inputs
    ):
        raise SetupError(f"{flag} is {path}, which is also an input. Choose another.")


def check_folder(flag: str, folder: Path) -> None:
    """Refuse an output folder that can neither be written to nor created."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise SetupError(f"{flag} is {folder}, which cannot be written.")
