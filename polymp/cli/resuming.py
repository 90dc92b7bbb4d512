"""What `polymp train --resume` takes from a run, and from which of its checkpoints."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

import polymp
from polymp.checkpoint import folders
from polymp.checkpoint.manifest import DamagedCheckpoint, Manifest
from polymp.checkpoint.reader import CheckpointReader
from polymp.cli.inputs import Inputs
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.errors import SetupError
from polymp.models.config import LlamaConfig, differences
from polymp.support.storage import reason_of

# A resumed run inherits the flags that decide what is learnt and how it is judged. The layout's
# flags are given anew.
REMEMBERED = (
    "data", "model", "steps", "batch", "seq_len", "lr", "schedule", "warmup", "clip", "seed",
    "precision", "fp8_scaling", "fp8_reduce", "val_data", "eval_every",
)  # fmt: skip


def recall_flags(context: typer.Context, resume: Path | None) -> Path | None:
    """Make the flags of the run that is resumed the defaults of this one."""
    flags = Resume(resume).manifest.extra.get("flags") if resume else None
    if isinstance(flags, dict):
        context.default_map = {k: v for k, v in flags.items() if k in REMEMBERED and v is not None}
    return resume


class Resume:
    """The latest whole checkpoint of a run's folder, or the one checkpoint that was named."""

    manifest: Manifest

    def __init__(self, folder: Path) -> None:
        self.latest = folders.find(folder)
        self._candidates = list(folders.checkpoints(folder).values()) or [folder]
        self._damaged: dict[Path, str] = {}
        self._open()

    @property
    def path(self) -> Path:
        return self._candidates[-1]

    def check_same_model(self, inputs: Inputs) -> None:
        """Refuse a model whose weights have the run's shapes, but another meaning."""
        settings = self.manifest.model.get("config")
        saved = LlamaConfig.from_dict(settings) if settings else inputs.files.config
        found = differences(inputs.files.config, saved)
        if self.manifest.extra.get("tokenizer") not in (None, inputs.tokenizer.digest):
            found.append("another tokenizer")
        if found:
            raise SetupError(
                f"{inputs.name} is not the model that {self.path} trained: it has "
                f"{'; '.join(found)}. Give the run's own model, or export the run with "
                "`polymp convert --to hf`, change that folder, and start a new run from it."
            )

    def load(
        self, trainer: polymp.Trainer, out: Path | None, notice: Callable[[str], None]
    ) -> dict[str, Any]:
        """Load the checkpoint, or an older one if reading shows damage. Return its `extra`."""
        mesh = polymp.current_mesh()
        while True:
            try:
                extra = trainer.load(self.path).extra
                break
            except SetupError as error:
                own = error.fault if isinstance(error, DamagedCheckpoint) else None
                if not (fault := next(filter(None, all_gather_json(own, mesh.world_group)), None)):
                    raise
                self._give_up(fault)
                self._open()
        with failing_together(mesh.world_group):
            for path, fault in self._damaged.items() if mesh.rank == 0 else ():
                is_in_the_way = out is not None and path.parent.resolve() == out.resolve()
                aside = f" It is set aside as {_set_aside(path)}." if is_in_the_way else ""
                notice(f"Warning: {fault}{aside}")
        notice(f"Resumed from step {trainer.steps}: {self.path}")
        return extra

    def _open(self) -> None:
        while True:
            try:
                self.manifest = CheckpointReader(self.path).manifest
                return
            except DamagedCheckpoint as error:
                self._give_up(error.fault)

    def _give_up(self, fault: str) -> None:
        self._damaged[self._candidates.pop()] = fault
        if not self._candidates:
            faults = " ".join(self._damaged.values())
            raise SetupError(f"{faults} That leaves no whole checkpoint to resume.")


def _set_aside(checkpoint: Path) -> Path:
    """Rename a checkpoint, so that the run can save that step again and never deletes this one."""
    suffixes = itertools.chain([".damaged"], (f".damaged-{n}" for n in itertools.count(2)))
    names = (checkpoint.with_name(checkpoint.name + suffix) for suffix in suffixes)
    try:
        return checkpoint.rename(next(name for name in names if not name.exists()))
    except OSError as error:
        raise SetupError(f"Cannot set {checkpoint} aside: {reason_of(error)}.") from error
