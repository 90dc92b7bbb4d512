"""Downloading a model's files from the Hugging Face hub, into the hub's own cache."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from polymp.errors import SetupError, import_extra
from polymp.weight_files import files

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
_LOG_IN = "log in with `hf auth login` or by setting HF_TOKEN."


def is_id(name: str) -> bool:
    """Whether `name` reads as owner/name[@revision], and not as a path, existing or mistyped."""
    repository, _ = split_revision(name)
    path = Path(repository)
    is_local = path.parent.is_dir() or path.suffix.lower() in files.suffixes()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository)) and not is_local


def split_revision(name: str) -> tuple[str, str | None]:
    """Split a hub id from the branch, tag or commit that follows its "@", if there is one."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def reason_for(error: BaseException, name: str) -> str:
    """Say why the hub did not give the model `name`, and what to do about it."""
    repository, revision = split_revision(name)
    cause: BaseException | None = error
    while cause is not None:  # the client, and transformers after it, wrap the HTTP error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if type(cause).__name__ == "RevisionNotFoundError":
            return f"it has no branch, tag or commit {revision}."
        if type(cause).__name__ == "GatedRepoError":
            return f"it is gated. Accept the terms on the page of {repository}, and {_LOG_IN}"
        if status in (401, 403, 404):
            return f"it is missing, private or gated ({status}). Check the name, or {_LOG_IN}"
        cause = cause.__cause__
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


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
    repository, revision = split_revision(name)
    options = {"revision": revision, "allow_patterns": list(patterns)}
    try:
        with _progress_only_if_needed(hub, name, patterns[0]):
            return Path(hub.snapshot_download(repository, **options))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        reason = reason_for(error, name)
        raise SetupError(f"{name} is no folder, and the hub did not give it: {reason}") from error


@contextlib.contextmanager
def _progress_only_if_needed(hub: Any, name: str, file: str) -> Iterator[None]:
    """Hide the hub's progress bars if `file` is cached, and when stderr is not a terminal.

    The hub would draw them on every rank, also for files that it has already.
    """
    repository, revision = split_revision(name)
    is_cached = isinstance(hub.try_to_load_from_cache(repository, file, revision=revision), str)
    hides = (is_cached or not sys.stderr.isatty()) and not hub.utils.are_progress_bars_disabled()
    if hides:
        hub.utils.disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            hub.utils.enable_progress_bars()
