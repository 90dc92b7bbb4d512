"""Reading JSON within limits, and writing files so that a crash leaves none half written."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polymp.errors import SetupError

JSON_BYTES = 256 * 2**20
JSON_DEPTH = 32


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
    if path.is_dir() or (draft.is_dir() and path.exists()):  # a rename replaces only a file
        path.rename(old)
    draft.replace(path)
    flush(path.parent)
    remove(old)


@contextlib.contextmanager
def atomic_output(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, whose file or folder is renamed to `path` if the block succeeds.

    If the block fails, whatever it wrote is deleted. An `OSError` becomes a `SetupError`.
    """
    if os.path.lexists(path) and not overwrite:
        raise SetupError(f"{path} exists. Choose another name, or ask to overwrite it.")
    draft = hidden_beside(path, "partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for inner in draft.rglob("*") if draft.is_dir() else ():
            flush(inner)
        publish(draft, path)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {reason_of(error)}.") from error
    finally:
        with contextlib.suppress(OSError):
            remove(draft)
