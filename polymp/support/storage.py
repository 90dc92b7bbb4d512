"""Reading JSON within limits, and writing files so that a crash leaves none half written."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from polymp.errors import SetupError

JSON_BYTES = 256 * 2**20
JSON_DEPTH = 32
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # of Linux's renameat2


def read_json(path: Path, limit: int = JSON_BYTES) -> dict[str, Any]:
    """Read a JSON object, and refuse a file that is over `limit` bytes or nests too deeply."""
    try:
        with path.open("rb") as file:
            text = file.read(min(os.fstat(file.fileno()).st_size, limit) + 1)
        if len(text) > limit:
            raise ValueError(f"it is larger than the limit of {limit // 2**20} MiB")
        content = json.loads(text)
        check_depth(content)
    except RecursionError:
        raise SetupError(f"Cannot read {path}: it nests deeper than {JSON_DEPTH} levels.") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path}: {reason_of(error)}.") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content


def check_depth(content: Any) -> None:
    """Raise `RecursionError` if parsed JSON nests deeper than `JSON_DEPTH` levels."""
    level = [content]
    for _ in range(JSON_DEPTH + 1):
        nested = (value.values() if isinstance(value, dict) else value for value in level)
        level = [
            item for items in nested if not _is_leaf(items) for item in items if not _is_leaf(item)
        ]
    if level:
        raise RecursionError


def _is_leaf(value: object) -> bool:
    return value is None or isinstance(value, (str, int, float))


def reason_of(error: BaseException) -> str:
    """Describe an error for a message, without the number and the path of an `OSError`."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def write_durably(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    flush(path)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files durably. Their names may have subfolders."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_durably(folder / name, content)
        flush((folder / name).parent)


def flush(path: Path) -> None:
    """Force a file's contents, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def hidden_beside(path: Path, purpose: str) -> Path:
    """Return a random hidden name in the folder of `path`, with `purpose` as its suffix."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.{purpose}")


def publish(draft: Path, path: Path) -> None:
    """Rename a finished file or folder to `path`, and only then delete what was there."""
    flush(draft)
    old = hidden_beside(path, "replaced")
    if not (path.is_dir() or (draft.is_dir() and path.exists())):  # a rename replaces only a file
        draft.replace(path)
    elif _exchange(draft, path):
        old = draft
    else:
        path.rename(old)
        draft.rename(path)
    flush(path.parent)
    remove(old)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, which some file systems, such as NFS, cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    names = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second)
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


def _clear_leftovers(path: Path) -> None:
    """Delete what killed writers left. If one was killed between its renames, undo the first."""
    for each in path.parent.iterdir():
        pattern = rf"\.{re.escape(path.name)}\.[0-9a-f]{{8}}\.(partial|replaced)"
        if found := re.fullmatch(pattern, each.name):
            if found[1] == "replaced" and not os.path.lexists(path):
                each.rename(path)
            else:
                remove(each)


def foreign_files(folder: Path, own: Sequence[str]) -> list[str]:
    """List what lies in a folder, but matches none of the glob patterns `own`."""
    known = {each for pattern in own for each in folder.glob(pattern)}
    known |= {parent for each in known for parent in each.parents}
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each not in known)


def check_replaceable(path: Path, overwrite: bool, own: Sequence[str] = ()) -> None:
    """Refuse what exists, unless asked to overwrite it, and a folder with more than `own` files."""
    if path.is_dir() and (foreign := foreign_files(path, own)):
        raise SetupError(
            f"{path} is a folder with other things in it, such as {foreign[0]}. "
            "Choose another name."
        )
    is_empty_folder = path.is_dir() and not any(path.iterdir())
    if os.path.lexists(path) and not (overwrite or (own and is_empty_folder)):
        raise SetupError(f"{path} exists. Choose another name, or ask to overwrite it.")


@contextlib.contextmanager
def atomic_output(path: Path, overwrite: bool, own: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a temporary path, whose file or folder is renamed to `path` if the block succeeds.

    `own` has patterns for the files that such a folder may hold. If the block fails, whatever it
    wrote is deleted. An `OSError` becomes a `SetupError`.
    """
    path = path if path.name not in ("", "..") else path.resolve()
    draft = hidden_beside(path, "partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_leftovers(path)
        check_replaceable(path, overwrite, own)
        yield draft
        for inner in draft.rglob("*") if draft.is_dir() else ():
            flush(inner)
        publish(draft, path)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {reason_of(error)}.") from error
    finally:
        with contextlib.suppress(OSError):
            remove(draft)
