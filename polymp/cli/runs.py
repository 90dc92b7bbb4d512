"""The runs of `polymp compare`: what each backend runs, and recording it in its own Python."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from polymp import registry
from polymp.cli.record import check_command
from polymp.comparing.trace import Trace
from polymp.data.text import default_text
from polymp.errors import PolympError, SetupError
from polymp.interfaces.backend import BackendSpec
from polymp.launch import interpreters

_BUILT_IN = ("-m", "polymp", "train", "--steps", "10", "--seq-len", "32", "--no-save", "--data")
_PORT = re.compile(r"(\w[\w-]*):(.*)", re.DOTALL)


@dataclass(frozen=True)
class Run:
    name: str
    """What reports call it."""
    spec: BackendSpec
    command: list[str]
    """A script and its arguments, or nothing for the built-in training."""


def names_backend(argument: str) -> bool:
    """Whether an argument is BACKEND:SCRIPT, and not a file with a colon in its name."""
    return bool(_PORT.fullmatch(argument)) and not os.path.exists(argument)


def of_one_script(command: list[str], backends: str | None) -> list[Run]:
    names = backends.split(",") if backends else list(registry.specs())
    specs = [registry.find(name, "--backends") for name in names]
    if len(specs) < 2:
        raise SetupError(f"--backends is {backends!r}; name at least two, with commas.")
    return [Run(spec.name, spec, command) for spec in specs]


def of_ports(arguments: list[str], backends: str | None) -> list[Run]:
    """Read BACKEND:SCRIPT for each run. The arguments after those go to every script."""
    if backends:
        raise SetupError(f"{arguments[0]} names its backend, so leave out --backends.")
    ports = list(itertools.takewhile(names_backend, arguments))
    if len(ports) < 2:
        raise SetupError(
            f"{ports[0]} is the only script with a backend. Give one for each run, as in: "
            "polymp compare torch:a.py paddle:b.py"
        )
    specs = [registry.find(port.partition(":")[0], f"The backend of {port}") for port in ports]
    are_distinct = len({spec.name for spec in specs}) == len(specs)
    return [
        Run(spec.name if are_distinct else port, spec, [*_command(port), *arguments[len(ports) :]])
        for port, spec in zip(ports, specs, strict=True)
    ]


def _command(port: str) -> list[str]:
    """Return the script of BACKEND:SCRIPT, with any arguments that were quoted along with it."""
    text = port.partition(":")[2]
    try:
        script, *arguments = [text] if os.path.isfile(text) else shlex.split(text)
    except ValueError as error:
        raise SetupError(f"{port!r} must be BACKEND:SCRIPT, as in paddle:train.py.") from error
    return [os.path.expanduser(script), *arguments]  # a shell leaves a ~ after a colon alone


def record(runs: list[Run], steps: int, nproc: int, dropout: bool) -> list[Trace]:
    """Record each run, and read the traces."""
    for run in runs:
        check_command(run.command, steps, nproc)
    for spec in {run.spec.name: run.spec for run in runs}.values():
        try:
            interpreters.probe(spec)
        except SetupError as error:
            variable = interpreters.variable(spec)
            raise SetupError(
                f"{spec.name} is {error} {variable} may name another Python."
            ) from error
    flags = [
        "--quiet",
        "--steps",
        str(steps),
        "--nproc",
        str(nproc),
        *["--no-dropout"] * (not dropout),
    ]
    traces = []
    with tempfile.TemporaryDirectory(prefix="polymp-") as folder:
        text = Path(folder, "text.txt")
        if not runs[0].command:  # each Python has its own help topics, so all get this one's
            text.write_text(default_text(), "utf-8")
        for number, run in enumerate(runs):
            path, command = Path(folder, f"{number}.jsonl"), run.command or [*_BUILT_IN, str(text)]
            print(f"polymp: Running on {run.name}.", file=sys.stderr, flush=True)
            recording = "-m", "polymp", "record", "--out", str(path), *flags
            code = subprocess.call(
                [interpreters.python_for(run.spec), *recording, "--", *command],
                env={**os.environ, "POLYMP_BACKEND": run.spec.name},
                stdout=sys.stderr,
            )
            if code:
                raise (SetupError if code == 2 else PolympError)(f"The run on {run.name} failed.")
            traces.append(Trace.read(path, run.name))
    return traces
