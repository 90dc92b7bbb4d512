"""The CPU and memory limits that Linux's control groups put on this process.

A container or a scheduler such as Slurm may set one on the process's own group or on any group
above it, in either version of the interface. The lowest counts.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_ESCAPE = re.compile(r"\\([0-7]{3})")  # how mountinfo spells a space


def cpu_limit(process: Path = _PROCESS) -> float | None:
    """Return how many cores' worth of time the process may use, or None without a quota."""
    limits = []
    for folder in _groups(process, "cpu"):
        version_1 = _read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")
        for words in _read(folder / "cpu.max").split(), version_1:
            with contextlib.suppress(ValueError):  # the file is missing, or says "max"
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    limits.append(quota / period)
    return min(limits, default=None)


def memory_limit(process: Path = _PROCESS) -> int | None:
    """Return the bytes that the process may use. Without a limit, that is None or a huge number."""
    values = []
    for folder in _groups(process, "memory"):
        values += [_read(folder / name) for name in ("memory.max", "memory.limit_in_bytes")]
        # Version 1 also tells of the groups above, which a container cannot see.
        values += re.findall(r"hierarchical_memory_limit (\d+)", _read(folder / "memory.stat"))
    return min((int(value) for value in values if value.isdecimal()), default=None)


@functools.cache
def _groups(process: Path, controller: str) -> list[Path]:
    """Return the folders of the process's group and of those above it, as far as they are seen."""
    own_groups = {}
    for names, path in re.findall(r"^\d+:([^:]*):(.*)$", _read(process / "cgroup"), re.M):
        if not names or controller in names.split(","):
            own_groups["cgroup" if names else "cgroup2"] = PurePosixPath(path)
    folders = []
    for kind, root, mount_point in _mounts(process, controller):
        if own := own_groups.get(kind):
            # A container may mount its own group, under a name that the process does not know.
            is_inside = own.is_relative_to(root) and ".." not in own.parts
            inner = own.relative_to(root) if is_inside else PurePosixPath()
            folders += [Path(mount_point, each) for each in (inner, *inner.parents)]
    return folders


def _mounts(process: Path, controller: str) -> Iterator[tuple[str, str, str]]:
    """Yield the type, the mounted group and the mount point of the controller's file systems."""
    line = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, mount_point, kind, options in re.findall(line, _read(process / "mountinfo"), re.M):
        if kind == "cgroup2" or controller in options.split(","):
            yield kind, _unescaped(root), _unescaped(mount_point)


def _unescaped(path: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
