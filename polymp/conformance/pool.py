"""Ranks that stay up from one test to the next, since starting a framework takes seconds."""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from multiprocessing.connection import Connection, wait
from typing import Any

import pytest

import polymp
from polymp import registry
from polymp.errors import UnsupportedError
from polymp.interfaces.capabilities import FEATURES
from polymp.launch.supervisor import started_ranks

TEST_SECONDS = 240
_MANY_MODULES = 100


class RankFailure(Exception):
    """After this, the ranks may be out of step, and the pool must not be used again."""


class Pool(contextlib.ExitStack):
    def __init__(self, size: int, device: str) -> None:
        super().__init__()
        self.size = size
        self._connections, theirs = zip(*(multiprocessing.Pipe() for _ in range(size)), strict=True)
        self._output = self.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        descriptors = [each.fileno() for each in theirs]
        commands = [[sys.executable, "-m", __name__, str(number), device] for number in descriptors]
        self.enter_context(started_ranks(commands, descriptors, self._output))
        for connection in theirs:
            connection.close()

    def run(self, module: str, function: str, arguments: dict[str, Any]) -> str | None:
        """Call a function on every rank.

        Returns None if it passed, or the refusal's message if every rank met the same gap in the
        backend's capability table. Any other outcome raises `RankFailure`.
        """
        self._output.truncate(0)
        for connection in self._connections:
            connection.send((module, function, arguments))
        pending, deadline = list(self._connections), time.monotonic() + TEST_SECONDS
        gaps: set[str | None] = set()
        while pending:
            ready = wait(pending, deadline - time.monotonic())
            if not ready:
                raise self._failure(pending[0], f"It did not finish in {TEST_SECONDS} s.")
            for connection in ready:
                assert isinstance(connection, Connection)
                try:
                    report, gap = connection.recv()
                except (EOFError, ConnectionError):
                    report = "Its process died."
                if report:
                    raise self._failure(connection, report)
                gaps.add(gap)
                if len(gaps) > 1:
                    raise self._failure(connection, f"The ranks met different gaps: {gaps}")
                pending.remove(connection)
        return gaps.pop()

    def _failure(self, connection: Connection, report: str) -> RankFailure:
        self._output.seek(0)
        output = self._output.read().decode(errors="replace")[:4000]
        rank = self._connections.index(connection)
        return RankFailure(f"Rank {rank} of {self.size} failed.\n{report}\n{output}")


def _is_declared_gap(error: BaseException, device: str) -> bool:
    """Look the feature up, since a broken backend can raise `UnsupportedError` for anything."""
    return (
        isinstance(error, UnsupportedError)
        and error.feature is not None
        and error.feature in FEATURES
        and registry.capability(error.feature, device).support == "unsupported"
    )


def _serve(connection: Connection, device: str) -> None:
    # Falling back to the eager engine would let a test of the graph pass without one.
    warnings.filterwarnings("error", ".*runs eagerly")
    if device == "cuda":  # ranks share cards if there are too few
        cards = max(polymp.backend().runtime.cuda_devices(), 1)
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % cards}"
    polymp.init(device=device)  # at once, since the launcher may be waiting for rank 0 to listen
    modules = 0
    while True:
        module, function, arguments = connection.recv()
        report = gap = None
        try:
            polymp.init(seed=0)
            getattr(importlib.import_module(module), function)(**arguments)
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            if _is_declared_gap(error, device):
                gap = str(error)
            else:
                report = str(pytest.ExceptionInfo.from_current().getrepr(True, style="short"))
                if isinstance(error, UnsupportedError | pytest.skip.Exception):
                    report += "\nThe capability table declares no such gap, so this is a failure."
        if report is None:
            gc.collect()  # every rank drops the last test's graphs at the same point
            # Imports leave so many objects that scanning them again takes longer than most tests.
            if len(sys.modules) > modules + _MANY_MODULES:
                modules = len(sys.modules)
                gc.freeze()
        connection.send((report, gap))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2])
