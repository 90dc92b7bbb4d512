"""Reading a process's place in the run from its launcher's variables, and probing the machine."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from pathlib import Path

from polymp.errors import SetupError
from polymp.registry import specs


def world_size() -> int:
    return _number("WORLD_SIZE", 1)


def local_rank() -> int:
    return _number("LOCAL_RANK", 0)


def local_world_size() -> int:
    return _number("LOCAL_WORLD_SIZE", 1)


def _number(name: str, default: int) -> int:
    """Read a variable under its usual name, or under the name that a framework's launcher uses."""
    names = [name, *(spec.launcher_variables.get(name, name) for spec in specs().values())]
    value = next(filter(None, map(os.environ.get, names)), str(default))
    if not value.strip().isdecimal():
        raise SetupError(f"{name} is {value!r}; it must be a whole number.")
    return int(value)


def required(name: str) -> str:
    """Read a variable that a launcher must have set."""
    if name not in os.environ:
        raise SetupError(
            f"This process is one of several ranks, but {name} is not set. "
            "Start the ranks with `polymp launch`."
        )
    return os.environ[name]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


def usable_cores() -> int:
    """Count the cores that this process may run on, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores
