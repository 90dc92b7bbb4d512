"""`polymp compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand

from polymp.cli import options, runs
from polymp.cli.record import DROPOUT_HELP
from polymp.comparing import comparison, page, reports
from polymp.comparing.pairing.hints import Hints
from polymp.comparing.recording import recorder
from polymp.comparing.trace import Trace
from polymp.errors import SetupError, check_number
from polymp.support import storage


class Command(TyperCommand):
    """A parser that leaves every argument after a script to that script, but for a first `--`.

    Stored traces, and each BACKEND:SCRIPT, may still be followed by the command's own flags.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = next(
            (at for at, argument in enumerate(args) if argument == "--" or _is_program(argument)),
            None,
        )
        if at is not None and args[at] != "--":
            end = at + 1 + (args[at] == "-m")
            args = [*args[:at], "--", *args[at:end], *args[end + (args[end : end + 1] == ["--"]) :]]
        return super().parse_args(ctx, args)


def compare(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="A script and its arguments; a BACKEND:SCRIPT for each run; or stored traces.",
            show_default="a built-in training",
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
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=NAME", help="Pair these layers or weights; * is any text."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave out these layers or weights; * is any text."),
    ] = None,
    dropout: Annotated[bool | None, typer.Option(help=DROPOUT_HELP, show_default="on")] = None,
) -> None:
    """Run a script or its ports on several backends, or read traces; name the first difference."""
    arguments = arguments or []
    hints = Hints.parse(rename or (), ignore or ())
    check_number("--tolerance", 1 if tolerance is None else tolerance, bounds="()")
    if arguments and runs.names_backend(arguments[0]):
        planned = runs.of_ports(arguments, backends)
    elif not arguments or backends or _is_program(arguments[0]):
        planned = runs.of_one_script(arguments, backends)
    else:
        planned = []
    inputs = [*arguments, *(each for run in planned for each in run.command)]
    for flag, path in ("--junit", junit), ("--html", html):
        options.check_output(flag, path, map(Path, inputs))
    is_on = dropout is not False
    traces = runs.record(planned, steps, nproc, is_on) if planned else _read(arguments, dropout)
    hints.check(traces)
    results = [comparison.compare(traces[0], other, tolerance, hints) for other in traces[1:]]
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 160
    for part in (part for result in results for part in reports.terminal(result)):
        console.print(part, soft_wrap=isinstance(part, str))
    for path, content in (junit, reports.junit), (html, lambda each: page.page(each).encode()):
        if path:
            with storage.atomic_output(path, overwrite=True) as draft:
                draft.write_bytes(content(results))
    if any(result.first_difference for result in results):
        raise typer.Exit(1)


def _is_program(argument: str) -> bool:
    return argument == "-m" or (argument.endswith(".py") and not runs.names_backend(argument))


def _read(paths: list[str], dropout: bool | None) -> list[Trace]:
    if len(paths) < 2:
        raise SetupError(f"{paths[0]} is no .py script, and comparing traces takes two.")
    traces = [Trace.read(Path(each)) for each in paths]
    for trace in traces:
        if dropout not in (None, trace.dropout):
            flag = "--dropout" if dropout else "--no-dropout"
            raise SetupError(
                f"{flag} was given, but {trace.name} was recorded without it. Record it again "
                f"with `polymp record {flag}`."
            )
    return traces
