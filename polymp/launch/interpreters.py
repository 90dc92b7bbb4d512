"""Finding and probing the Python interpreter in which each backend is installed."""

from __future__ import annotations

import os
import re
import subprocess
import sys

from polymp import registry
from polymp.distributed.schedulers import ALONE
from polymp.errors import SetupError
from polymp.interfaces.backend import BackendSpec

_PROBE_SECONDS = 120
# A probe runs in its own process, since a process binds one backend and a broken one may crash it.
_PROBE = """
import polymp
polymp.to_numpy(polymp.tensor([1.0]) * 2)
print(polymp.backend().version, polymp.current_mesh().device)
"""


def variable(spec: BackendSpec) -> str:
    """Return the name of the environment variable that can point to the backend's Python."""
    return "POLYMP_PYTHON_" + re.sub(r"\W", "_", spec.name.upper())


def python_for(spec: BackendSpec) -> str:
    return os.environ.get(variable(spec)) or sys.executable


def probe(spec: BackendSpec) -> list[str]:
    """Try the backend in a new process, and return its version and the device that it takes.

    The message of a `SetupError` from here continues a sentence that begins with the backend's
    name.
    """
    if not os.environ.get(variable(spec)) and not registry.is_installed(spec):
        raise SetupError(f"not installed. {spec.install_hint}")
    try:
        done = subprocess.run(
            [python_for(spec), "-c", _PROBE],
            env={**os.environ, "POLYMP_BACKEND": spec.name, ALONE: "1"},
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"broken. {error}") from error
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        hint = "" if spec.install_hint in cause else f" {spec.install_hint}"
        raise SetupError(f"broken. {cause}{hint}")
    return done.stdout.split()[-2:]
