"""Starting the ranks of a run on this machine, and supervising them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any

from polymp import registry
from polymp.distributed import network
from polymp.distributed.stalls import Stalls
from polymp.errors import check_integer
from polymp.launch.cluster import Cluster

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 3.0
# This shell script reads the ranks' process groups, and kills them when its input closes. That
# happens even if the launcher dies of a SIGKILL, which it could not handle itself.
_GUARD = 'while read group; do groups="$groups -$group"; done; kill -s KILL -- $groups'
_ONE_NODE = Cluster()


def launch(
    command: Sequence[str], nproc: int, cluster: Cluster = _ONE_NODE, shared_fds: Sequence[int] = ()
) -> int:
    """Run a command as `nproc` ranks, and return the run's exit code.

    When a rank fails, the launcher names it on standard error and ends the others. Ctrl-C,
    SIGTERM and SIGHUP are passed on, so that the ranks can save; a further Ctrl-C or SIGTERM ends
    them. Every rank inherits the file descriptors `shared_fds`.
    """
    first_rank = cluster.node_rank * nproc
    with (
        Stalls(nproc) as stalls,
        started_ranks([command] * nproc, (), None, cluster, stalls, shared_fds) as ranks,
        _passing_signals_to(ranks) as passed_signals,
    ):
        while True:
            codes = [rank.poll() for rank in ranks]
            failed = [(code, rank) for rank, code in enumerate(codes, first_rank) if code]
            if failed:
                break
            if None not in codes:
                return 0
            for notice in stalls.check(ranks, first_rank):
                _say(notice)
            time.sleep(_POLL_SECONDS)
        # Blame a killed rank before one that raised, and an aborted one last: an abort is often
        # only the effect of another rank's end.
        code, rank = min(failed, key=lambda failure: (failure[0] == -signal.SIGABRT, failure))
        _wait_for(ranks, 1.0)  # ranks that fail together should each get to say why
    if passed_signals and code in (-passed_signals[0], 128 + passed_signals[0]):
        return 128 + passed_signals[0]
    how = f"exited with code {code}" if code > 0 else f"was killed by {_signal_name(-code)}"
    if stalls.culprit is not None and stalls.culprit != rank:
        rank, how = stalls.culprit, "stalled"
    _say(f"rank {rank} {how}, so the run has ended.")
    return 2 if code == 2 else 1


@contextlib.contextmanager
def started_ranks(
    commands: Sequence[Sequence[str]],
    pass_fds: Sequence[int] = (),
    output: IO[bytes] | None = None,
    cluster: Cluster = _ONE_NODE,
    stalls: Stalls | None = None,
    shared_fds: Sequence[int] = (),
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Start one rank for each command. No rank, and no child of one, outlives the block.

    A rank inherits its own entry of `pass_fds`, and all of `shared_fds`.
    """
    check_integer("nproc", len(commands))
    ranks: list[subprocess.Popen[bytes]] = []
    waits_for_rank_zero = registry.selected().rank_zero_first
    with cluster.meeting_point() as meeting, _guard() as guard:
        try:
            for index, command in enumerate(commands):
                if waits_for_rank_zero and index == 1 and cluster.node_rank == 0:
                    network.wait_for_rank_zero(*meeting, lambda: ranks[0].poll() is not None)
                environment = cluster.environment(index, len(commands), *meeting)
                process = subprocess.Popen(
                    command,
                    env=environment | (stalls.environment(index) if stalls else {}),
                    stdin=None if index == 0 else subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[*pass_fds[index : index + 1], *shared_fds],
                    start_new_session=True,
                )
                ranks.append(process)
                guard.write(b"%d\n" % process.pid)
            yield ranks
        finally:
            _signal_groups(ranks, signal.SIGTERM)
            _wait_for(ranks, _GRACE_SECONDS)
            _signal_groups(ranks, signal.SIGKILL)
            for process in ranks:
                process.wait()


@contextlib.contextmanager
def _guard() -> Iterator[IO[bytes]]:
    """Start the `_GUARD` script, and yield the pipe on which it reads process groups."""
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARD], 0, stdin=subprocess.PIPE, start_new_session=True, **quiet
    ) as guard:
        assert guard.stdin is not None
        try:
            yield guard.stdin
        finally:
            guard.kill()


def _wait_for(ranks: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(rank.poll() is None for rank in ranks):
        time.sleep(_POLL_SECONDS)


def _signal_groups(ranks: Sequence[subprocess.Popen[bytes]], number: int) -> None:
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(rank.pid, number)


def _say(notice: str) -> None:
    """Write to standard error, if it is still open.

    `print` would keep the text in its buffer, and failing to flush that changes the exit code.
    """
    with contextlib.suppress(OSError):
        os.write(2, f"polymp: {notice}\n".encode(errors="backslashreplace"))


def _signal_name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


@contextlib.contextmanager
def _passing_signals_to(ranks: Sequence[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    """Forward the first signal to stop, and note it in the yielded list. Exit on a second."""
    passed: list[int] = []

    def receive(number: int, frame: Any) -> None:
        if not passed:
            passed.append(number)
            _signal_groups(ranks, number)
        elif number != signal.SIGHUP:  # a closed terminal sends two: the shell's and the kernel's
            raise SystemExit(128 + number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, receive) for number in numbers}
    try:
        yield passed
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
