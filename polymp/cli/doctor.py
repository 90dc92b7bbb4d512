"""`polymp doctor`."""

from __future__ import annotations

import os
import platform
import subprocess
import sys

import typer
from rich.console import Console
from rich.table import Table

import polymp
from polymp import registry
from polymp.errors import SetupError
from polymp.interfaces.backend import BackendSpec
from polymp.interfaces.capabilities import FEATURES

_PROBE_SECONDS = 120
# Each in a process of its own: one binds only one backend, and a broken one may crash it.
_PROBE = """
import polymp
polymp.to_numpy(polymp.tensor([1.0]) * 2)
print(polymp.backend().version, polymp.current_mesh().device)
"""


def doctor() -> None:
    """Show the backends, what each can do here, and how to mend a broken install."""
    console = Console(highlight=False, markup=False)
    console.print(f"polymp {polymp.__version__}, Python {platform.python_version()}")
    working = {spec.name for spec in registry.specs().values() if _examine(spec, console)}
    chosen = registry.selected().name
    console.print(f"\nSelected: {chosen}")
    if chosen not in working:
        raise typer.Exit(2)


def _examine(spec: BackendSpec, console: Console) -> bool:
    try:
        version, device = _probe(spec)
    except SetupError as error:
        console.print(f"\n{spec.name}: {error}", soft_wrap=True)
        return False
    console.print(f"\n{spec.name} {version} on {device}", style="bold")
    table = Table("Feature", "Support", "Reason", box=None)
    capabilities = spec.capabilities(device.partition(":")[0])
    for feature in FEATURES:
        table.add_row(feature, capabilities[feature].support, capabilities[feature].reason)
    console.print(table)
    return True


def _probe(spec: BackendSpec) -> list[str]:
    python = os.environ.get(f"POLYMP_PYTHON_{spec.name.upper()}")
    if not python and not registry.is_installed(spec):
        raise SetupError(f"not installed. {spec.install_hint}")
    try:
        probe = subprocess.run(
            [python or sys.executable, "-c", _PROBE],
            env={**os.environ, "POLYMP_BACKEND": spec.name},
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"broken. {error}") from error
    if probe.returncode:
        cause = (probe.stderr.strip().splitlines() or [f"exit code {probe.returncode}"])[-1]
        hint = "" if spec.install_hint in cause else f" {spec.install_hint}"
        raise SetupError(f"broken. {cause}{hint}")
    return probe.stdout.split()[-2:]
