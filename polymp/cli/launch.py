"""`polymp launch`, and how the other commands start their own ranks."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from polymp import launch as launcher
from polymp import registry
from polymp.base import environment
from polymp.errors import SetupError, check_integer


def launch(
    script: Annotated[Path, typer.Argument(help="A Python script.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to it.")] = None,
    nproc: Annotated[int, typer.Option(help="How many ranks to start.")] = 1,
) -> None:
    """Run a script as several ranks, and end them all if one fails."""
    check_integer("--nproc", nproc)
    if not script.is_file():
        raise SetupError(f"The script {script} is not a file.")
    registry.selected()
    raise typer.Exit(launcher.launch([sys.executable, str(script), *(arguments or ())], nproc))


def count_ranks(nproc: int | None, default: int) -> int:
    """How many ranks a command has, whether it starts them or is already one of them."""
    if nproc is not None:
        check_integer("--nproc", nproc)
    started = environment.world_size()
    if started > 1 and nproc not in (None, started):
        raise SetupError(f"--nproc is {nproc}, but a launcher has already started {started} ranks.")
    return started if started > 1 else nproc or max(default, 1)


def become_ranks(count: int) -> None:
    """Run this very command as `count` ranks and exit. In a rank, it just returns."""
    registry.selected()
    if count > 1 and environment.world_size() == 1:
        raise typer.Exit(launcher.launch([sys.executable, "-m", "polymp", *sys.argv[1:]], count))
