"""Starting the ranks of a run on this machine, and supervising them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any

from polymp import registry
from polymp.base.environment import free_port
from polymp.errors import check_integer

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 3.0
_RANK_ZERO_SECONDS = 10.0
_PR_SET_PDEATHSIG = 1


def launch(command: Sequence[str], nproc: int) -> int:
    """Run a command as `nproc` ranks, and return the run's exit code.

    The first rank to fail is named on standard error, and ends the others. Ctrl-C and SIGTERM are
    passed on, so that the ranks can save; a second one ends them.
    """
    with started_ranks([command] * nproc) as ranks, _passing_signals_to(ranks) as passed:
        while True:
            codes = [rank.poll() for rank in ranks]
            failed = [(code, rank) for rank, code in enumerate(codes) if code]
            if failed:
                break
            if None not in codes:
                return 0
            time.sleep(_POLL_SECONDS)
        # A kill is likelier the cause than an error, and an abort is often just the effect.
        code, rank = min(failed, key=lambda each: (each[0] == -signal.SIGABRT, each))
        _wait_for(ranks, 1.0)  # ranks that fail together should each get to say why
    if passed and code in (-passed[0], 128 + passed[0]):
        return 128 + passed[0]
    how = f"exited with code {code}" if code > 0 else f"was killed by {_signal_name(-code)}"
    print(f"polymp: rank {rank} {how}, so the run has ended.", file=sys.stderr)
    return 2 if code == 2 else 1


@contextlib.contextmanager
def started_ranks(
    commands: Sequence[Sequence[str]],
    pass_fds: Sequence[int] = (),
    output: IO[bytes] | None = None,
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """One process for each command. None of them, nor a child of one, outlives the block."""
    check_integer("nproc", len(commands))
    port = free_port()
    ranks: list[subprocess.Popen[bytes]] = []
    try:
        for rank, command in enumerate(commands):
            process = subprocess.Popen(
                command,
                env=_rank_environment(rank, len(commands), port),
                stdin=None if rank == 0 else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=pass_fds[rank : rank + 1],
                start_new_session=True,
                preexec_fn=_die_with_parent if sys.platform == "linux" else None,
            )
            ranks.append(process)
            if rank == 0 and len(commands) > 1 and registry.selected().rank_zero_first:
                _wait_for_port(port, process)
        yield ranks
    finally:
        _signal_groups(ranks, signal.SIGTERM)
        _wait_for(ranks, _GRACE_SECONDS)
        _signal_groups(ranks, signal.SIGKILL)
        for process in ranks:
            process.wait()


def _rank_environment(rank: int, world_size: int, port: int) -> dict[str, str]:
    spec = registry.selected()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(cores // world_size, 1))
    defaults = {
        "MKL_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": threads,
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "PYTHONUNBUFFERED": "1",
    }
    own = {
        "OMP_NUM_THREADS": threads,
        "POLYMP_BACKEND": spec.name,
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": str(port),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
    }
    if spec.rank_environment:
        own.update(spec.rank_environment(rank, world_size, _HOST, port))
    return {**defaults, **os.environ, **own}


def _die_with_parent() -> None:
    """So that even a SIGKILL of the launcher leaves no rank behind."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait_for_port(port: int, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _RANK_ZERO_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((_HOST, port)) == 0:
                return
        time.sleep(_POLL_SECONDS)


def _wait_for(ranks: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(rank.poll() is None for rank in ranks):
        time.sleep(_POLL_SECONDS)


def _signal_groups(ranks: Sequence[subprocess.Popen[bytes]], number: int) -> None:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(rank.pid, number)


def _signal_name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


@contextlib.contextmanager
def _passing_signals_to(ranks: Sequence[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    passed: list[int] = []

    def receive(number: int, frame: Any) -> None:
        if passed:
            raise SystemExit(128 + number)
        passed.append(number)
        _signal_groups(ranks, number)

    previous = {
        number: signal.signal(number, receive) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield passed
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
