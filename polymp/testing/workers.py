"""The workers of a test run: one for each backend, which all of xdist's processes share.

They meet in a private folder, where each worker has a socket, a lock and a log. Every test process
holds the folder's `users` pipe open. When the last has gone, in whatever way, the workers die.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
import zlib
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from filelock import FileLock

from polymp import registry
from polymp.distributed.schedulers import ALONE
from polymp.errors import SetupError
from polymp.interfaces.backend import BackendSpec
from polymp.launch import interpreters
from polymp.testing import messages

TIMEOUT = "POLYMP_TEST_TIMEOUT"
IN_WORKER = "POLYMP_TEST_WORKER"
_SECONDS, _GRACE_SECONDS, _START_SECONDS = 120, 5, 300
# A guard beside the worker, since a thread could not end one that hangs. Its read returns once
# nobody holds the pipe. That comes as standard output, because the worker's socket is the input.
_GUARDED = '(read _ <&1; rm -rf "$0"; kill -s KILL 0) </dev/null & exec "$@" >&2'


class WorkerFailure(Exception):
    """Its message continues a sentence that begins with the backend's name."""


class Worker:
    """A handle on a backend's worker, which starts it unless it is running."""

    def __init__(self, spec: BackendSpec) -> None:
        self._spec, self._python = spec, interpreters.python_for(spec)
        self._folder, descriptor = _meeting_folder()
        name = f"{spec.name}-{zlib.crc32(os.fsencode(self._python)):x}"
        self._lock = FileLock(self._folder / f"{name}.lock")
        self._log, self._pid = (self._folder / f"{name}.{end}" for end in ("log", "pid"))
        self._address = f"/proc/self/fd/{descriptor}/{name}"  # a socket's path must be short

    def start(self) -> None:
        """Start it without waiting, so that several can import their frameworks at once."""
        if not self._pid.exists():
            with self._lock:
                self._connect().close()

    def run(self, case: messages.Case) -> messages.Report:
        seconds = _time_limit()
        folders = [
            each for each in map(os.path.abspath, sys.path) if not messages.is_installed(each)
        ]
        request = pickle.dumps((seconds, os.getcwd(), folders, messages.dumps(case)), 4)
        with self._lock, self._connect() as connection:
            try:
                _receive(connection, _START_SECONDS)  # it is ready
                connection.send_bytes(request)
                started = time.monotonic()
                try:
                    reply = pickle.loads(_receive(connection, seconds + _GRACE_SECONDS))
                except EOFError:
                    if time.monotonic() - started >= seconds:
                        raise TimeoutError from None
                    raise
            except BaseException as error:  # Ctrl-C too must not leave it busy
                _kill(self._pid)
                if not isinstance(error, (EOFError, OSError)):
                    raise
                late = f"took more than {seconds:g} s, the limit that {TIMEOUT} sets"
                what = late if isinstance(error, TimeoutError) else "crashed"
                raise WorkerFailure(f"{what}, in {self._python}.\n{self._output()}") from None
            print(self._output(), end="")
        if isinstance(reply, str):
            raise WorkerFailure(f"raised an error, in {self._python}.\n{reply}")
        report: messages.Report = reply
        return report

    def _connect(self) -> Connection:
        with socket.socket(socket.AF_UNIX) as client:
            if client.connect_ex(self._address):
                self._spawn()
                client.connect(self._address)
            client.setblocking(True)
            return Connection(client.detach())

    def _spawn(self) -> None:
        spec, variable = self._spec, interpreters.variable(self._spec)
        if not shutil.which(self._python):
            raise WorkerFailure(f"is missing: {variable} is {self._python}, which cannot be run.")
        if not os.environ.get(variable) and not registry.is_installed(spec):
            raise WorkerFailure(
                f"is not installed. {spec.install_hint} {variable} may name another Python."
            )
        _kill(self._pid)
        Path(self._address).unlink(missing_ok=True)
        users = os.open(self._folder / "users", os.O_RDONLY)
        with (
            socket.socket(socket.AF_UNIX) as server,
            open(users) as pipe,
            self._log.open("ab") as log,
        ):
            server.bind(self._address)
            server.listen(64)
            worker = self._python, "-u", "-m", "polymp.testing.worker"
            process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARDED, self._folder, *worker],
                env={**os.environ, "POLYMP_BACKEND": spec.name, ALONE: "1", IN_WORKER: "1"},
                stdin=server.fileno(),
                stdout=pipe,
                stderr=log,
                start_new_session=True,
            )
        _children.append(process)
        self._pid.write_text(str(process.pid))

    def _output(self) -> str:
        """Take what the worker has printed since the last call."""
        text = self._log.read_text(errors="replace")
        if text:
            os.truncate(self._log, 0)
        return text


_children: list[subprocess.Popen[bytes]] = []


def _receive(connection: Connection, seconds: float) -> bytes:
    if not connection.poll(seconds):
        raise TimeoutError
    return connection.recv_bytes()


def _time_limit() -> float:
    given = os.environ.get(TIMEOUT) or _SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(given) < 1e6:
            return float(given)
    raise SetupError(f"{TIMEOUT} is {given!r}; it must be a positive number of seconds.")


@functools.cache
def _meeting_folder() -> tuple[Path, int]:
    """Join the run's folder for the life of this process, and return it with a descriptor."""
    shared = os.environ.get("PYTEST_XDIST_TESTRUNUID")
    # A run that a test starts inherits the variable, but has another parent.
    run = f"{shared}-{os.getppid()}" if shared else uuid.uuid4().hex
    folder = Path(tempfile.gettempdir(), f"polymp-{run}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise SetupError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    with contextlib.suppress(FileExistsError):
        os.mkfifo(folder / "users")
    atexit.register(_leave, folder, os.open(folder / "users", os.O_RDWR))
    return folder, os.open(folder, os.O_RDONLY)


def _leave(folder: Path, held: int) -> None:
    """The last process to leave waits for the workers' end."""
    with contextlib.suppress(OSError):  # the read raises while another process holds the pipe
        pipe = os.open(folder / "users", os.O_RDONLY | os.O_NONBLOCK)
        workers = [int(each.read_text()) for each in folder.glob("*.pid")]
        os.close(held)
        os.read(pipe, 1)
        for pid in workers:
            _wait_for_end(pid)
        shutil.rmtree(folder)


def _kill(pid_file: Path) -> None:
    """Its guard stays in the worker's process group, so the number cannot have been reused."""
    with contextlib.suppress(OSError):
        pid = int(pid_file.read_text())
        pid_file.unlink()
        os.killpg(pid, signal.SIGKILL)
        _wait_for_end(pid)


def _wait_for_end(pid: int) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.suppress(psutil.Error):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.01)
    for child in _children:
        child.poll()
