"""`polymp conformance`."""

from __future__ import annotations

import os
from importlib import resources
from typing import Annotated

import typer

from polymp import registry
from polymp.cli import options
from polymp.errors import SetupError, check_choice, import_extra

_NOTHING_SELECTED = (4, 5)  # pytest's codes for a malformed selection and an empty one


def conformance(
    select: Annotated[
        str, typer.Option("-k", help='Only the tests that match, as in "scaling and not 4ranks".')
    ] = "",
    junit: options.Junit = None,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    first_failure: Annotated[bool, typer.Option("-x", help="Stop at the first failure.")] = False,
) -> None:
    """Run the conformance suite on the selected backend, and print a table by interface."""
    check_choice("--device", device, ("cpu", "cuda"))
    options.check_output("--junit", junit)
    registry.selected()
    pytest, _ = (import_extra(name, "conformance") for name in ("pytest", "hypothesis"))
    suite = str(resources.files("polymp.conformance"))
    # Neither the settings nor the plug-ins of the user's own project apply to the suite.
    os.environ.pop("PYTEST_ADDOPTS", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    isolated = [
        "-c",
        os.devnull,
        "--rootdir",
        suite,
        "--confcutdir",
        suite,
        "-p",
        "no:cacheprovider",
    ]
    flags = ["-q", "-k", select, "--device", device, *["-x"] * first_failure]
    code = pytest.main([suite, *isolated, *flags, *([f"--junit-xml={junit}"] if junit else [])])
    if code in _NOTHING_SELECTED:
        raise SetupError(f"-k is {select!r}, which selects no test.")
    raise typer.Exit(int(code != 0))
