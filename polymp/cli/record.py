"""`polymp record`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from polymp import registry
from polymp.cli import options
from polymp.comparing.recording import recorder
from polymp.comparing.trace import Trace
from polymp.errors import SetupError, check_integer
from polymp.launch import supervisor
from polymp.support import storage

DROPOUT_HELP = "Keep dropout on, with the same masks on every backend."


def record(
    command: Annotated[
        list[str], typer.Argument(help="After --: a script and its arguments, or -m and a module.")
    ],
    out: Annotated[Path, typer.Option(help="The trace file.")] = Path("trace.jsonl"),
    steps: options.DetailedSteps = recorder.DETAILED_STEPS,
    nproc: Annotated[int, typer.Option(help="How many ranks to start.")] = 1,
    dropout: Annotated[bool, typer.Option(help=DROPOUT_HELP)] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", hidden=True)] = False,
) -> None:
    """Run an unmodified script, and store a trace of its training for `polymp compare`."""
    check_command(command, steps, nproc)
    registry.selected()
    if out.is_dir():
        raise SetupError(f"--out is {out}, a folder. Name a file.")
    with storage.atomic_output(out, overwrite) as draft:
        draft.touch()
        os.environ[recorder.PATH], os.environ[recorder.STEPS] = str(draft.resolve()), str(steps)
        os.environ[recorder.DROPOUT] = str(int(dropout))
        code = supervisor.launch([sys.executable, *command], nproc)
        if not draft.stat().st_size:
            if code:
                raise typer.Exit(code)
            raise SetupError(
                "The script took no step of a polymp.Trainer. Put a hand-written loop inside "
                "`with polymp.record(model) as recording`, and call recording.step()."
            )
    if code:  # the steps before the failure may show its cause
        raise typer.Exit(code)
    count = sum(each.step > 0 for each in Trace.read(out).records)
    if not quiet:
        print(f"Recorded {count} steps in {out}")


def check_command(command: list[str], steps: int, nproc: int) -> None:
    check_integer("--steps", steps)
    check_integer("--nproc", nproc)
    if command and command[0] != "-m" and not Path(command[0]).is_file():
        raise SetupError(f"The script {command[0]} is not a file.")
