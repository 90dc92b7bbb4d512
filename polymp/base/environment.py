"""The variables through which a launcher tells a process its place."""

from __future__ import annotations

import os
import socket

from polymp.errors import SetupError


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def required(name: str) -> str:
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
