"""The lock that keeps a second `polymp train` out of a run's folder."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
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
    with _acquire(path):
        os.environ[_HELD_BY_LAUNCHER] = str(out)
        try:
            yield
        finally:
            del os.environ[_HELD_BY_LAUNCHER]
            with contextlib.suppress(OSError):
                path.unlink()
                for folder in made:  # a run that saved nothing leaves nothing
                    folder.rmdir()


def _acquire(path: Path) -> contextlib.AbstractContextManager[object]:
    out = path.parent
    try:
        held = filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=False)
        path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
    except filelock.Timeout:
        raise SetupError(
            f"--out is {out}, which is in use by another run, {path.read_text()[:200]}. Wait for "
            "that one, stop it, or choose another folder."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise SetupError(
                f"--out is {out}, which cannot be written: {reason_of(error)}."
            ) from error
        # Some network file systems have no locks.
        print(f"polymp: {out} cannot be locked. Start no second run in it.", file=sys.stderr)
        return contextlib.nullcontext()
    return held
