"""`polymp compare`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand

from polymp import registry
from polymp.cli import interpreters, options
from polymp.cli.record import DROPOUT_NOTICE, check_command
from polymp.data.text import default_text
from polymp.errors import PolympError, SetupError, check_number
from polymp.recording import comparison, page, recorder, reports
from polymp.recording.trace import Trace
from polymp.support import storage

_BUILT_IN = ("-m", "polymp", "train", "--steps", "10", "--seq-len", "32", "--data")


class Command(TyperCommand):
    """A parser that leaves every argument after a script to that script.

    Stored traces may still be followed by the command's own flags.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = next(
            (at for at, argument in enumerate(args) if argument == "--" or _is_program(argument)),
            None,
        )
        if at is not None and args[at] != "--":
            args = [*args[:at], "--", *args[at:]]
        return super().parse_args(ctx, args)


def compare(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="A script and its arguments, or stored traces.", show_default="a built-in training"
        ),
    ] = None,
    backends: Annotated[
        str | None, typer.Option(help="The first is the reference.", show_default="all")
    ] = None,
    nproc: Annotated[int, typer.Option(help="How many ranks each run has.")] = 1,
    steps: options.DetailedSteps = recorder.DETAILED_STEPS,
    tolerance: Annotated[
        float | None, typer.Option(help="One relative tolerance.", show_default="by precision")
    ] = None,
    junit: options.Junit = None,
    html: Annotated[Path | None, typer.Option(help="Write a page with curves and errors.")] = None,
) -> None:
    """Run a script on several backends, or read stored traces, and name the first difference."""
    arguments = arguments or []
    is_stored = bool(arguments) and not backends and not _is_program(arguments[0])
    if is_stored and len(arguments) < 2:
        raise SetupError(f"{arguments[0]} is no .py script, and comparing traces takes two.")
    check_number("--tolerance", 1 if tolerance is None else tolerance, bounds="()")
    for flag, path in ("--junit", junit), ("--html", html):
        options.check_output(flag, path, [Path(each) for each in arguments])
    if is_stored:
        traces = [Trace.read(Path(each)) for each in arguments]
    else:
        check_command(arguments, steps, nproc)
        traces = _record_on_backends(
            backends, arguments, ["--steps", str(steps), "--nproc", str(nproc)]
        )
    results = [comparison.compare(traces[0], other, tolerance) for other in traces[1:]]
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 160
    for result in results:
        console.print(reports.table(result))
        print(*map(reports.printable, [*result.notes, result.verdict]), sep="\n", end="\n\n")
    for path, content in (junit, reports.junit), (html, lambda each: page.page(each).encode()):
        if path:
            with storage.atomic_output(path, overwrite=True) as draft:
                draft.write_bytes(content(results))
    if any(result.first_difference for result in results):
        raise typer.Exit(1)


def _is_program(argument: str) -> bool:
    return argument == "-m" or argument.endswith(".py")


def _record_on_backends(backends: str | None, command: list[str], flags: list[str]) -> list[Trace]:
    """Record the command on each backend, in that backend's Python, and read the traces."""
    names = backends.split(",") if backends else list(registry.specs())
    specs = [registry.find(name, "--backends") for name in names]
    if len(specs) < 2:
        raise SetupError(f"--backends is {backends!r}; name at least two, with commas.")
    for spec in specs:
        try:
            interpreters.probe(spec)
        except SetupError as error:
            variable = interpreters.variable(spec)
            raise SetupError(
                f"{spec.name} is {error} {variable} may name another Python."
            ) from error
    print(DROPOUT_NOTICE, file=sys.stderr)
    traces = []
    with tempfile.TemporaryDirectory(prefix="polymp-") as folder:
        if not command:  # each Python has its own help topics, so all get this one's
            (text := Path(folder, "text.txt")).write_text(default_text(), "utf-8")
            command = [*_BUILT_IN, str(text)]
        for number, spec in enumerate(specs):
            path = Path(folder, f"{number}.jsonl")
            print(f"polymp: Running on {spec.name}.", file=sys.stderr, flush=True)
            recording = "-m", "polymp", "record", "--quiet", "--out", str(path), *flags
            code = subprocess.call(
                [interpreters.python_for(spec), *recording, "--", *command],
                env={**os.environ, "POLYMP_BACKEND": spec.name},
                stdout=sys.stderr,
            )
            if code:
                raise (SetupError if code == 2 else PolympError)(f"The run on {spec.name} failed.")
            traces.append(Trace.read(path, spec.name))
    return traces
