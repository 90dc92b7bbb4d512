"""Giving a trainer the state of a checkpoint, under whichever layout it was written."""

from __future__ import annotations

import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polymp.checkpoint import folders, placement
from polymp.checkpoint.reader import CheckpointReader
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.engine.contract import Engine
from polymp.engine.job import Job
from polymp.engine.progress import Progress
from polymp.engine.saving import names_by_tensor, random_layout
from polymp.errors import SetupError
from polymp.interfaces.fp8 import ScalingState
from polymp.interfaces.types import Array, Tensor
from polymp.native.arrays import is_float_dtype
from polymp.registry import backend
from polymp.support import listing
from polymp.weights import entries


@dataclass(frozen=True)
class Checkpoint:
    """What `Trainer.load` returns: the checkpoint that it has resumed from.

    Attributes:
        path: The checkpoint's own folder.
        step: How many steps the run had taken.
        extra: What `Trainer.save` was given under that name.
    """

    path: Path
    step: int
    extra: dict[str, Any]


class Resumption:
    """A checkpoint that has been found to fit a job. Making one is collective, and changes nothing.

    It is the `CheckpointSource` from which an engine loads.
    """

    def __init__(self, job: Job, scaling: ScalingState, folder: Path) -> None:
        self._job, self._scaling, self._names = job, scaling, names_by_tensor(job)
        self._carried = entries.carried_counters(each[0] for each in self._names.values())
        group = job.mesh.world_group
        with failing_together(group):  # one rank chooses, in case a save is finishing meanwhile
            chosen = str(folders.find(folder)) if job.mesh.rank == 0 else None
        path = Path(all_gather_json(chosen, group)[0])
        with failing_together(group):
            self._reader = CheckpointReader(path)
            self._manifest = manifest = self._reader.manifest
            self._stored_as = self._match()
            self._check_optimizer()
            self._fp8 = self._read_fp8()
            same_layout = random_layout(job).items() <= manifest.written_by.items()
            self._random = self._whole(f"random/{job.mesh.rank}") if same_layout else None
            self._counters = [
                (layer, int(self._whole(f"weight/{name}").sum()))
                for name, layer in self._carried.items()
                if name in manifest.weights
            ]
        self.updates = manifest.updates
        self.progress = Progress(manifest.step, manifest.updates, manifest.skips_in_a_row)
        self.checkpoint = Checkpoint(path, manifest.step, manifest.extra)

    def has(self, tensor: Tensor, role: str = "weight") -> bool:
        return f"{role}/{self._stored_as.get(id(tensor))}" in self._manifest.tensors

    def updates_of(self, tensor: Tensor) -> int:
        return self._manifest.weights[self._stored_as[id(tensor)]].updates

    def read(self, tensor: Tensor, role: str, start: int, length: int) -> Array:
        entry = self._names[id(tensor)][0]
        stored = self._reader.tensor(f"{role}/{self._stored_as[id(tensor)]}")
        shape = self._job.stages.shapes[entry.slot.name]
        return placement.read_shard(entry, shape, start, length, stored)

    def apply(self, engine: Engine) -> None:
        """Load the state into an engine. Every rank reads its part before anything changes."""
        job = self._job
        with failing_together(job.mesh.world_group):
            commit = engine.prepare_load(self)
        if job.scaler and self._manifest.loss_scale:
            job.scaler.load_state_dict(self._manifest.loss_scale)
        commit()
        self._scaling.load_state_dict(self._fp8)
        for layer, count in self._counters:
            entries.carry(layer, count)
        if self._random is None:
            job.mesh.random.seed_afresh(self._manifest.step, job.mesh.pp_rank)
        else:
            job.mesh.random.loads(self._random.tobytes())

    def _whole(self, name: str) -> Array:
        return self._reader.tensor(name)[...]

    def _match(self) -> dict[int, str]:
        """The name under which each of the model's tensors is stored."""
        weights = self._manifest.weights
        firsts = {name: first for first in weights for name in (first, *weights[first].aliases)}
        stored_as: dict[int, str] = {}
        problems: dict[str, list[str]] = defaultdict(list)
        for key, (entry, *others) in self._names.items():
            found = sorted({firsts[each.name] for each in (entry, *others) if each.name in firsts})
            if len(found) != 1:
                if found or not entry.is_counter:
                    problems["tied only here" if found else "missing"].append(entry.name)
                continue
            stored_as[key], stored = found[0], self._reader.tensor(f"weight/{found[0]}")
            dtype = backend().tensors.dtype(entry.slot.tensor)
            if stored.shape != entry.shape:
                problems["misshapen"].append(f"{entry.name} is {stored.shape}, not {entry.shape}")
            if is_float_dtype(stored.dtype.name) != is_float_dtype(dtype):
                problems["of the wrong type"].append(f"{entry.name} is {stored.dtype}, not {dtype}")
        problems["unexpected"] = sorted(weights.keys() - stored_as.values() - self._carried.keys())
        if listed := listing.listed_problems(problems):
            raise SetupError(f"{self._reader.folder} does not fit the model.{listed}")
        return stored_as

    def _check_optimizer(self) -> None:
        manifest, optimizer = self._manifest, self._job.optimizer
        roles = {name.partition("/")[0] for name in manifest.tensors} - {"weight", "random", "fp8"}
        if manifest.updates and roles != set(optimizer.moments):
            raise SetupError(
                f"{self._reader.folder} holds the state of {manifest.optimizer}, which does not "
                f"fit {optimizer}. polymp.load_weights takes the weights alone."
            )

    def _read_fp8(self) -> dict[str, Array]:
        """The saved FP8 records, or fresh ones if the run begins FP8 here or changes its recipe."""
        own = self._scaling.state_dict()
        stored = {
            name.removeprefix("fp8/"): each.shape
            for name, each in self._manifest.tensors.items()
            if name.startswith("fp8/")
        }
        if stored == {name: list(values.shape) for name, values in own.items()}:
            return {name: self._whole(f"fp8/{name}") for name in own}
        if own and stored:
            warnings.warn(
                f"{self._reader.folder} has other FP8 layers or another window, so the scales "
                "start afresh.",
                stacklevel=4,
            )
        return {name: values * 0 + name.endswith("scale") for name, values in own.items()}
