"""The lock that keeps a second `polymp train` out of a run's folder."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import filelock

from polymp.errors import SetupError
from polymp.support.storage import reason_of

_HELD_BY_LAUNCHER = "POLYMP_LOCKED_RUN"


@contextlib.contextmanager
def locked(out: Path | None, is_first_rank: bool) -> Iterator[None]:
    """Hold the folder for one run. The system releases the lock however its process ends."""
    if out is None or not is_first_rank or os.environ.get(_HELD_BY_LAUNCHER) == str(out):
        yield
        return
    made, path = [each for each in (out, *out.parents) if not each.exists()], out / ".lock"
    try:
        held = filelock.FileLock(path).acquire(blocking=False)
        path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
    except filelock.Timeout:
        raise SetupError(
            f"--out is {out}, which is in use by another run, {path.read_text()[:200]}. Wait for "
            "that one, stop it, or choose another folder."
        ) from None
    except OSError as error:
        raise SetupError(f"--out is {out}, which cannot be written: {reason_of(error)}.") from error
    with held:
        os.environ[_HELD_BY_LAUNCHER] = str(out)
        try:
            yield
        finally:
            del os.environ[_HELD_BY_LAUNCHER]
            with contextlib.suppress(OSError):
                path.unlink()
                for folder in made:  # a run that saved nothing leaves nothing
                    folder.rmdir()
