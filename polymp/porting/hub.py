"""Downloading a model's files from the Hugging Face hub, into the hub's own cache."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from polymp.errors import SetupError, import_extra
from polymp.porting import files

# A repository often holds the same weights in several forms. These are tried in turn, and the
# first that it has is the only one to be downloaded.
_WEIGHT_FILES = (
    ("model.safetensors",),
    ("model.safetensors.index.json", "model-*.safetensors", "model.safetensors-*.safetensors"),
    ("diffusion_pytorch_model.safetensors",),
    ("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model-*.safetensors"),
    ("pytorch_model.bin",),
    ("pytorch_model.bin.index.json", "pytorch_model-*.bin"),
    ("model_state.pdparams",),
)


def is_id(name: str) -> bool:
    """Whether `name` reads as owner/name, and not as a path that exists or was mistyped."""
    path = Path(name)
    is_local = path.parent.is_dir() or path.suffix.lower() in files.suffixes()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_local


def download_weights(name: str) -> Path:
    """Download a hub model's weights, and return their file or index."""
    for patterns in _WEIGHT_FILES:
        if (found := download(name, patterns) / patterns[0]).is_file():
            return found
    expected = ", ".join(patterns[0] for patterns in _WEIGHT_FILES)
    raise SetupError(
        f"{name} on the hub has none of {expected}. Download its weights, and give their path."
    )


def download(name: str, patterns: Sequence[str]) -> Path:
    """Download those of a hub model's files that match `patterns`, and return their folder."""
    hub = import_extra("huggingface_hub", "hub")
    try:
        with _progress_only_if_needed(hub, name, patterns[0]):
            return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        reason = (str(error).splitlines() or [type(error).__name__])[0]
        raise SetupError(f"{name} is no folder, and the hub did not give it: {reason}") from error


@contextlib.contextmanager
def _progress_only_if_needed(hub: Any, name: str, file: str) -> Iterator[None]:
    """Hide the hub's progress bars if `file` is cached, and when stderr is not a terminal.

    The hub would draw them on every rank, also for files that it has already.
    """
    is_cached = isinstance(hub.try_to_load_from_cache(name, file), str)
    hides = (is_cached or not sys.stderr.isatty()) and not hub.utils.are_progress_bars_disabled()
    if hides:
        hub.utils.disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            hub.utils.enable_progress_bars()
