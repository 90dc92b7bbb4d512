"""What this machine's CPU can do, and how its memory is allocated."""

from __future__ import annotations

import ctypes
import functools
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def cpu_flags() -> frozenset[str]:
    """Linux's names for the CPU's instruction sets, among other words; nothing elsewhere."""
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return frozenset()


def keep_freed_memory() -> None:
    """Stop glibc from giving back each step's activations, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
