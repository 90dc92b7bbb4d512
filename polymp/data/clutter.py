"""Recognising what lies in a folder of data, but is not data."""

from __future__ import annotations

import re
from pathlib import Path

from polymp.checkpoint import manifest
from polymp.data import signatures
from polymp.data.formats import RECORD_SUFFIXES, format_suffix
from polymp.data.records import has_data_field
from polymp.data.streams import opened, start_of
from polymp.errors import SetupError
from polymp.support.storage import read_json, reason_of

_ABOUT_THE_DATA = "a description of the data"
_RUN_OUTPUT = "the output of a run"
_SETTINGS_BYTES = 2**24

_SYSTEM_FILES = {"__MACOSX", "Thumbs.db", "desktop.ini"}
_DESCRIPTIONS = re.compile(
    r"(readme([._-][a-z]{2})?|licen[cs]e|copying|citation|(md5|sha\d+)sums)(\.(md|txt|rst|cff))?"
    r"|dataset_(infos?|dict)\.json|_success|_(common_)?metadata",
    re.IGNORECASE,
)
# The whole first line of a --log file, whose values are numbers and flags, or a trace's start.
_LOG_OR_TRACE = re.compile(
    rb'\{"step": \d+, "\w*loss": [\w.+-]+(, "\w+": [\w.+-]+)*\}\r?\n|\{"plan": \{"backend"'
    rb'|\{"format": "polymp-trace"'
)


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in _SYSTEM_FILES


def unreadable(error: OSError) -> str:
    return f"unreadable ({reason_of(error)})"


def of_folder(entries: list[Path]) -> str | None:
    """Return what a folder with these entries is, if it is a checkpoint or a model."""
    by_name = {entry.name: entry for entry in entries}
    if not any(name.endswith(".safetensors") for name in by_name):
        return None
    if manifest.NAME in by_name:
        return _RUN_OUTPUT
    return "a model" if "config.json" in by_name else None


def among_files(root: Path, files: list[Path]) -> dict[Path, str]:
    """Return the files under `root` that are not data, each with what it is."""
    found = {file: kind for file in files if (kind := _of_file(file))}
    # A data set on the Hugging Face hub may have a loading script, which has the set's name.
    script = root / f"{root.resolve().name}.py"
    if script in files and any(
        format_suffix(file) in RECORD_SUFFIXES and found.get(file) != _ABOUT_THE_DATA
        for file in files
    ):
        found[script] = _ABOUT_THE_DATA
    return found


def _of_file(path: Path) -> str | None:
    if _DESCRIPTIONS.fullmatch(path.name):
        return _ABOUT_THE_DATA
    if path.name.startswith("events.out.tfevents."):
        return _RUN_OUTPUT
    try:
        with opened(path, path.name) as stream:
            start = start_of(stream)
    except SetupError:
        return None  # reading it raises again, so that no run trains on a part of its files
    suffix = format_suffix(path)
    if not start:
        return "empty"
    if _LOG_OR_TRACE.match(start):
        return _RUN_OUTPUT
    if signatures.is_parquet(start, suffix):
        return None
    found = signatures.identify(start, suffix)
    # A file whose suffix promises data is refused when it is read, unless it was never fetched.
    if found is signatures.LFS_POINTER:
        return "a Git LFS pointer (run `git lfs pull` to fetch the data)"
    if found and suffix not in (*RECORD_SUFFIXES, ".txt"):
        return found.kind
    if suffix == ".json" and _holds_settings(path):
        return 'a JSON object with no "text" or chat'
    return None


def _holds_settings(path: Path) -> bool:
    try:
        return path.stat().st_size <= _SETTINGS_BYTES and not has_data_field(read_json(path))
    except SetupError:  # an array, or JSON Lines
        return False
