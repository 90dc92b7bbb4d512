"""The `polymp` command. Results go to standard output; progress and notices to standard error."""

from __future__ import annotations

import io
import os
import sys
from typing import Annotated

import typer

from polymp._version import __version__
from polymp.cli import (
    compare,
    conformance,
    convert,
    doctor,
    evaluate,
    generate,
    launch,
    port,
    record,
    train,
)
from polymp.errors import PolympError, SetupError

app = typer.Typer(
    help="Mixed-precision and parallel training on PyTorch, Paddle and OneFlow. "
    "POLYMP_BACKEND picks the framework.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("generate")(generate.generate)
app.command("launch", context_settings={"allow_interspersed_args": False})(launch.launch)
app.command("convert")(convert.convert)
app.command("port")(port.port)
app.command("record", context_settings={"allow_interspersed_args": False})(record.record)
app.command("compare", cls=compare.Command)(compare.compare)
app.command("conformance")(conformance.conformance)
app.command("doctor")(doctor.doctor)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"polymp {__version__}")
        raise typer.Exit


@app.callback()
def _own_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does
    try:
        app(prog_name="polymp")
    except PolympError as error:
        sys.stdout.flush()
        print(f"polymp: {error}", file=sys.stderr, flush=True)
        code = 2 if isinstance(error, SetupError) else 1
        if "RANK" in os.environ:
            os._exit(code)  # an orderly exit may wait for the other ranks
        sys.exit(code)
