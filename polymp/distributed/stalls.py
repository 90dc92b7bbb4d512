"""Finding the stalled rank that the others are waiting for, and showing its stack.

The launcher keeps an unnamed file for each rank. The rank lists there the functions in which it
waits for other ranks, which `waits_for_ranks` declares. It appends its stack when a collective
fails, and on a signal, even if it hangs in native code. A live rank whose stack has none of those
functions is the one that has stalled.

A rank may also wait anywhere else, for a collective that is queued on its card. Its watchdog says
so in the file's first byte.
"""

from __future__ import annotations

import contextlib
import faulthandler
import inspect
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import TypeVar

_Declared = TypeVar("_Declared", bound=Callable[..., object])

_VARIABLE = "POLYMP_STACK_FILE"
_ASK = signal.SIGURG  # ignored by a process that does not listen
_ANSWER_SECONDS = 0.5
_EXIT_SECONDS = 3.0  # a framework may take this long to unload, after its connections have closed
_WAITS_IN = "waits in "  # starts each line of a rank's file that is no part of a stack
_FRAME = re.compile(r'File "(.*)", line \S+ in (.*)')
_PATH_CHARACTERS = 500  # faulthandler cuts a longer path short
_WAITING, _WORKING = b"w", b"-"

_stack_file: int | None = None
_state_file: int | None = None  # the same file, but not for appending
_waiting_code: list[CodeType] = []


def waits_for_ranks(declared: _Declared) -> _Declared:
    """Declare that a rank inside this function, or any method of this class, waits for others.

    The decorator returns its argument unwrapped, so it adds nothing to the cost of a call.
    """
    members = vars(declared).values() if isinstance(declared, type) else [declared]
    codes = [inspect.unwrap(member).__code__ for member in members if inspect.isfunction(member)]
    _waiting_code.extend(codes)
    _announce(codes)
    return declared


def listen() -> None:
    """Let the launcher ask for this rank's stack. Only `polymp launch` does that."""
    global _stack_file, _state_file
    with contextlib.suppress(KeyError, OSError):
        _stack_file = os.open(os.environ[_VARIABLE], os.O_WRONLY | os.O_APPEND)
        _state_file = os.open(os.environ[_VARIABLE], os.O_WRONLY)
        faulthandler.register(_ASK, _stack_file, all_threads=True)
        _announce(_waiting_code)


def set_waiting(is_waiting: bool) -> None:
    """Tell the launcher whether an unfinished collective holds this rank up, wherever it is."""
    if _state_file is not None:
        with contextlib.suppress(OSError):
            os.pwrite(_state_file, _WAITING if is_waiting else _WORKING, 0)


def report_waiting() -> None:
    """Tell the launcher that this rank has given up waiting, and then pause.

    The pause lets the launcher see the rank at fault end first, or print that rank's stack.
    """
    if _stack_file is not None:
        faulthandler.dump_traceback(_stack_file)
    time.sleep(_EXIT_SECONDS + 2 * _ANSWER_SECONDS)


def _announce(codes: Iterable[CodeType]) -> None:
    """List these functions and those nested in them, spelled as faulthandler spells a frame."""
    if _stack_file is None:
        return
    for code in codes:
        line = f"{_WAITS_IN}{_frame_name(code)}\n"
        with contextlib.suppress(OSError):  # a full disk must not end the run
            os.write(_stack_file, line.encode("ascii", "backslashreplace"))
        _announce(inner for inner in code.co_consts if isinstance(inner, CodeType))


def _frame_name(code: CodeType) -> str:
    path = code.co_filename
    if len(path) > _PATH_CHARACTERS:
        path = f"{path[:_PATH_CHARACTERS]}..."
    return f"{path}:{code.co_name}"


class Stalls(contextlib.ExitStack):
    """The launcher's watch over its ranks' files. `culprit` is the rank that stalled, if any."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._files = [self.enter_context(tempfile.TemporaryFile()) for _ in range(count)]  # noqa: SIM115
        for file in self._files:
            file.truncate(len(_WORKING))
        self._is_reported, self._since = False, 0.0
        self.culprit: int | None = None

    def environment(self, index: int) -> dict[str, str]:
        """Return the variable that tells the local rank `index` where its file is."""
        return {_VARIABLE: f"/proc/{os.getpid()}/fd/{self._files[index].fileno()}"}

    def check(self, ranks: Sequence[subprocess.Popen[bytes]], first_rank: int) -> Iterator[str]:
        """Once a rank has given up waiting, yield a notice on each that is not waiting itself."""
        if self._is_reported or not any(map(self._stack, range(len(ranks)))):
            return
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since < _EXIT_SECONDS:
            return
        self._is_reported = True
        if any(rank.poll() is not None for rank in ranks):
            return
        for index, rank in enumerate(ranks):
            if not self._stack(index):
                rank.send_signal(_ASK)
        time.sleep(_ANSWER_SECONDS)
        for index, rank in enumerate(ranks):
            stack = self._stack(index)
            if rank.poll() is None and not self._is_waiting(index):
                self.culprit = first_rank + index
                main_thread = stack.rpartition("(most recent call first):")[2].rstrip()
                where = f"It is here, innermost call first:{main_thread}" if stack else ""
                notice = f"rank {self.culprit} has stalled, and the others give up."
                yield f"{notice} {where or 'It does not answer.'}"

    def _is_waiting(self, index: int) -> bool:
        if self._stack(index) and os.pread(self._files[index].fileno(), 1, 0) == _WAITING:
            return True
        text = self._read(index)
        frames = {f"{_WAITS_IN}{path}:{name}" for path, name in _FRAME.findall(text)}
        return not frames.isdisjoint(text.splitlines())

    def _stack(self, index: int) -> str:
        lines = self._read(index).splitlines()
        return "\n".join(line for line in lines if not line.startswith(_WAITS_IN))

    def _read(self, index: int) -> str:
        return os.pread(self._files[index].fileno(), 2**20, 1).decode(errors="replace")
