"""The lock that keeps a second `polymp train` out of a run's folder."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from polymp.errors import SetupError
from polymp.support.storage import reason_of

_NAME = ".lock"
_HELD_BY_LAUNCHER = "POLYMP_LOCKED_RUN"


@contextlib.contextmanager
def locked(out: Path | None, is_first_rank: bool) -> Iterator[None]:
    """Hold the folder for one run. The system releases the lock however its process ends."""
    if out is None or not is_first_rank or os.environ.get(_HELD_BY_LAUNCHER) == str(out):
        yield
        return
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    with _acquire(out):
        os.environ[_HELD_BY_LAUNCHER] = str(out)
        try:
            yield
        finally:
            del os.environ[_HELD_BY_LAUNCHER]
            with contextlib.suppress(OSError):
                (out / _NAME).unlink()
                for folder in made:  # a run that saved nothing leaves nothing
                    folder.rmdir()


def _acquire(out: Path) -> IO[bytes]:
    while True:
        try:
            out.mkdir(parents=True, exist_ok=True)
            file = (out / _NAME).open("a+b", buffering=0)
        except OSError as error:
            raise SetupError(
                f"--out is {out}, which cannot be written: {reason_of(error)}."
            ) from error
        _lock(file, out)
        if os.fstat(file.fileno()).st_nlink:  # or else the last holder has just deleted it
            with contextlib.suppress(OSError):
                file.truncate(0)
                file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
            return file
        file.close()


def _lock(file: IO[bytes], out: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        with file:
            file.seek(0)
            holder = file.read(200).decode(errors="replace") or "which has just begun"
        raise SetupError(
            f"--out is {out}, which is in use by another run, {holder}. Wait for that one, stop "
            "it, or choose another folder."
        ) from None
    except OSError as error:  # some network file systems have no locks
        notice = f"{out} cannot be locked ({reason_of(error)}). Start no second run in it."
        print(f"polymp: {notice}", file=sys.stderr)
