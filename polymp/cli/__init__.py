"""The `polymp` command. Results go to standard output; progress and notices to standard error."""

from __future__ import annotations

import os
import sys

import typer

from polymp.cli import compare, conformance, convert, doctor, evaluate, launch, port, record, train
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
app.command("launch", context_settings={"allow_interspersed_args": False})(launch.launch)
app.command("convert")(convert.convert)
app.command("port")(port.port)
app.command("record", context_settings={"allow_interspersed_args": False})(record.record)
app.command("compare", cls=compare.Command)(compare.compare)
app.command("conformance")(conformance.conformance)
app.command("doctor")(doctor.doctor)


def main() -> None:
    try:
        app(prog_name="polymp")
    except PolympError as error:
        sys.stdout.flush()
        print(f"polymp: {error}", file=sys.stderr, flush=True)
        code = 2 if isinstance(error, SetupError) else 1
        if "RANK" in os.environ:
            os._exit(code)  # an orderly exit may wait for the other ranks
        sys.exit(code)
