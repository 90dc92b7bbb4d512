"""What `polymp train --resume` takes from a run, and from which of its checkpoints."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

import polymp
from polymp import registry
from polymp.checkpoint import folders
from polymp.checkpoint.manifest import DamagedCheckpoint, Manifest
from polymp.checkpoint.reader import CheckpointReader
from polymp.cli.inputs import Inputs
from polymp.data.corpus import Corpus
from polymp.distributed import environment
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.errors import SetupError
from polymp.lora.files import stored_adapter
from polymp.models.config import LlamaConfig, differences
from polymp.models.hub import ModelFiles
from polymp.models.ported import PortConfig
from polymp.porting.folder import PROGRAM
from polymp.support.storage import reason_of

_PATHS = ("data", "val_data", "log", "tensorboard", "out")
_NOT_RECALLED = ("model", "resume", "out", "no_save")
_LAYOUT = ("nproc", "tp", "sp", "pp")
_FOR_ONE_BACKEND = ("engine", "compile", "auto_parallel", "device")


def recall_flags(context: typer.Context, resume: Path | None) -> Path | None:
    """Make the flags of the run that is resumed the defaults of this one."""
    manifest = Resume(resume).manifest if resume else None
    if manifest and isinstance(flags := manifest.extra.get("flags"), dict):
        is_same_backend = manifest.written_by.get("backend") == registry.selected().name
        dropped = _NOT_RECALLED + (() if is_same_backend else _FOR_ONE_BACKEND)
        context.default_map = {k: v for k, v in flags.items() if k not in dropped and v is not None}
    return resume


def flags_to_store(context: typer.Context, **decided: Any) -> dict[str, Any]:
    flags = {**context.params, **decided, "resume": None}
    return flags | {name: os.path.abspath(flags[name]) for name in _PATHS if flags[name]}


def is_given(context: typer.Context, flag: str) -> bool:
    """Whether a flag is on the command line, and neither a default nor recalled."""
    source = context.get_parameter_source(flag)
    return source is not None and not source.name.startswith("DEFAULT")


def layout_flags(context: typer.Context) -> tuple[int | None, int, bool, int]:
    """Return --nproc, --tp, --sp and --pp, which a resumed run recalls together or not at all."""
    environment.adopt_task()
    (nproc, tp, sp, pp), started = (
        map(context.params.__getitem__, _LAYOUT),
        environment.world_size(),
    )
    fits = started == 1 or (nproc in (None, started) and started % max(tp * pp, 1) == 0)
    given = {name: context.params[name] for name in _LAYOUT if is_given(context, name)}
    if fits and not given:
        return nproc, tp, sp, pp
    return given.get("nproc"), given.get("tp", 1), given.get("sp", False), given.get("pp", 1)


def with_adapter(inputs: Inputs, rank: int | None, resumed: Resume | None) -> ModelFiles:
    """The files to train from, with the adapter that the model or the resumed run has."""
    files = inputs.files
    if resumed:  # whose checkpoint will fill the adapter
        adapter = stored_adapter(resumed.manifest.model, resumed.path)
        if rank and not adapter:
            raise SetupError(f"{resumed.path} trains all weights. For --lora, give it as --model.")
        files = replace(files, adapter=adapter, adapter_weights=resumed.path if adapter else None)
    if files.adapter and rank not in (None, files.adapter.rank):
        raise SetupError(f"--lora is {rank}, but the adapter has the rank {files.adapter.rank}.")
    if files.adapter and files.adapter.dropout:
        raise SetupError(
            f"{inputs.name} sets lora_dropout, which polymp does not implement. Set it to 0."
        )
    if rank and files.base:  # the adapter is useless without that checkpoint, if it is one
        with contextlib.suppress(OSError):
            (Path(files.base) / folders.PERIODIC).unlink()
    return files


class Resume:
    """The latest whole checkpoint of a run's folder, or the one checkpoint that was named."""

    manifest: Manifest

    def __init__(self, folder: Path) -> None:
        self.latest = folders.find(folder)
        self._candidates = list(folders.checkpoints(folder).values()) or [folder]
        self._is_named, self._damaged = self.latest == folder, dict[Path, str]()
        self._open()

    @property
    def path(self) -> Path:
        return self._candidates[-1]

    @property
    def own_run(self) -> Path | None:
        """The folder in which the run can go on, unless that has later steps or is no run's."""
        run = self.latest.resolve().parent if self._is_named else self.latest.parent
        last = [*folders.checkpoints(run).values()][-1:]
        return run if last and last[0].samefile(self.latest) else None

    def was_saved_in(self, out: Path | None) -> bool:
        flags = self.manifest.extra.get("flags")
        return (
            isinstance(flags, dict) and out is not None and flags.get("out") == os.path.abspath(out)
        )

    def check_same_data(self, key: str, flag: str, corpus: Corpus) -> None:
        """Refuse a recalled file that has changed, which the user may not know."""
        if (saved := self.manifest.extra.get(key, corpus.digest)) != corpus.digest:
            raise SetupError(
                f"{corpus.name} has changed since {self.path} was saved: its sha256 was {saved}, "
                f"and is {corpus.digest}. Put it back, or name it with {flag} to go on with it."
            )

    def check_same_model(self, inputs: Inputs) -> None:
        """Refuse a model whose weights have the run's shapes, but another meaning."""
        settings = self.manifest.model.get("config")
        own, kept = inputs.files.companions(), self.manifest.read_attachments(self.path)
        if isinstance(config := inputs.files.config, PortConfig) or PROGRAM in kept:
            found = ["another program"] * (own.get(PROGRAM) != kept.get(PROGRAM))
        else:
            found = differences(config, LlamaConfig.from_dict(settings) if settings else config)
        changed = [name for name in {*own, *kept} if kept and own.get(name) != kept.get(name)]
        is_same_vocabulary = self.manifest.extra.get("tokenizer") in (None, inputs.tokenizer.digest)
        if set(changed) - {"generation_config.json", PROGRAM} or not is_same_vocabulary:
            found.append("another tokenizer or chat template")
        if found:
            raise SetupError(
                f"{inputs.name} is not the model that {self.path} trained: it has "
                f"{'; '.join(found)}. Leave out --model, or export the run with "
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
        with contextlib.suppress(OSError):  # a checkpoint that was asked for by name stays
            if self._is_named:
                (self.path / folders.PERIODIC).unlink()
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
                self.manifest.read_attachments(self.path)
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
