"""Giving a trainer the state of a checkpoint, under whichever layout it was written."""

from __future__ import annotations

import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polymp.checkpoint import folders, placement, trees
from polymp.checkpoint.manifest import FrozenWeight, WeightInfo
from polymp.checkpoint.reader import CheckpointReader
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.engine.contract import Engine
from polymp.engine.job import Job
from polymp.engine.neutral_state import names_by_tensor, weight_checksums
from polymp.engine.optimizer_record import SavedOptimizer
from polymp.engine.progress import Progress
from polymp.engine.saving import random_layout
from polymp.errors import SetupError
from polymp.interfaces.fp8 import ScalingState
from polymp.interfaces.types import Array, Tensor
from polymp.native.arrays import is_float_dtype
from polymp.registry import backend
from polymp.support import listing
from polymp.weights import entries
from polymp.weights.entries import without_wrappers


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
            self._optimizer = SavedOptimizer(job, self._reader)
            self._fp8 = self._read_fp8()
            self._is_same_layout = random_layout(job).items() <= manifest.written_by.items()
            rank = job.mesh.rank if self._is_same_layout else 0
            self._random = self._whole(f"random/{rank}").tobytes()
            self._counters = [
                (self._carried[own], int(self._whole(f"weight/{name}").sum()))
                for name in manifest.weights
                if (own := without_wrappers(name)) in self._carried
            ]
        tree = manifest.extra_tree
        extra = trees.decode(tree, list[Array]().__getitem__) if tree else manifest.extra
        self.updates = manifest.updates
        self.progress = Progress(manifest.step, manifest.updates, manifest.skips_in_a_row)
        self.checkpoint = Checkpoint(path, manifest.step, extra)

    def has(self, tensor: Tensor, role: str = "weight") -> bool:
        return f"{role}/{self._stored_as.get(id(tensor))}" in self._manifest.tensors

    def updates_of(self, tensor: Tensor) -> int:
        info = self._manifest.weights.get(self._stored_as[id(tensor)])
        return info.updates if info else 0

    def read(self, tensor: Tensor, role: str, start: int, length: int) -> Array:
        entry = self._names[id(tensor)][0]
        stored = self._reader.tensor(f"{role}/{self._stored_as[id(tensor)]}")
        shape = self._job.stages.shapes[entry.slot.name]
        return placement.read_shard(entry, shape, start, length, stored)

    def apply(self, engine: Engine) -> None:
        """Load the state into an engine. Every rank reads its part before anything changes."""
        job = self._job
        if self._manifest.frozen:
            self._check_frozen(engine)
        with failing_together(job.mesh.world_group):
            commit, native_state = engine.prepare_load(self), self._optimizer.read_state()
        if job.scaler and self._manifest.loss_scale:
            job.scaler.load_state_dict(self._manifest.loss_scale)
        self._optimizer.clear()
        commit()
        self._optimizer.restore(native_state)
        self._scaling.load_state_dict(self._fp8)
        for layer, count in self._counters:
            entries.carry(layer, count)
        if self._is_same_layout:
            job.mesh.random.loads(self._random)
        else:
            job.mesh.random.seed_afresh(self._manifest.step, job.mesh.pp_rank, self._random)

    def _whole(self, name: str) -> Array:
        return self._reader.tensor(name)[...]

    def _match(self) -> dict[int, str]:
        """The name under which each of the model's tensors is stored."""
        frozen = self._manifest.frozen
        weights: dict[str, WeightInfo | FrozenWeight] = {**self._manifest.weights, **frozen}
        firsts = {
            without_wrappers(name): first
            for first, info in weights.items()
            for name in (first, *info.aliases)
        }
        stored_as: dict[int, str] = {}
        problems: dict[str, list[str]] = defaultdict(list)
        for key, (entry, *others) in self._names.items():
            found = sorted({firsts[each.name] for each in (entry, *others) if each.name in firsts})
            if len(found) != 1:
                if found or not entry.is_counter:
                    problems["tied only here" if found else "missing"].append(entry.name)
                continue
            stored_as[key], stored = found[0], self._manifest.tensors.get(f"weight/{found[0]}")
            dtype = backend().tensors.dtype(entry.slot.tensor)
            if (shape := tuple((stored or frozen[found[0]]).shape)) != entry.shape:
                problems["misshapen"].append(f"{entry.name} is {shape}, not {entry.shape}")
            if stored and is_float_dtype(stored.dtype) != is_float_dtype(dtype):
                problems["of the wrong type"].append(f"{entry.name} is {stored.dtype}, not {dtype}")
        unused = map(without_wrappers, weights.keys() - stored_as.values())
        problems["unexpected"] = sorted(set(unused) - self._carried.keys())
        if listed := listing.listed_problems(problems):
            raise SetupError(f"{self._reader.folder} does not fit the model.{listed}")
        return stored_as

    def _check_frozen(self, engine: Engine) -> None:
        """Refuse a model whose values differ from those that the checkpoint left out."""
        frozen = self._manifest.frozen
        expected = {
            self._names[key][0].name: frozen[name].checksum
            for key, name in self._stored_as.items()
            if name in frozen
        }
        found = weight_checksums(self._job, engine, expected)
        if differing := [name for name in expected if found[name] != expected[name]]:
            raise SetupError(
                f"{self._reader.folder} leaves out the frozen weights, and this model has other "
                f"values for {listing.abridged(differing)}. Build it from the same pretrained "
                "weights, rounded to the same dtype."
            )

    def _read_fp8(self) -> dict[str, Array]:
        """The saved FP8 records, or fresh ones if the run begins FP8 here or changes its recipe."""
        own = self._scaling.state_dict()
        names = {
            _plain_record(name.removeprefix("fp8/")): name
            for name in self._manifest.tensors
            if name.startswith("fp8/")
        }
        stored = {plain: self._manifest.tensors[name].shape for plain, name in names.items()}
        if stored == {_plain_record(name): list(values.shape) for name, values in own.items()}:
            return {name: self._whole(names[_plain_record(name)]) for name in own}
        if own and stored:
            warnings.warn(
                f"{self._reader.folder} has other FP8 layers or another window, so the scales "
                "start afresh.",
                stacklevel=4,
            )
        return {name: values * 0 + name.endswith("scale") for name, values in own.items()}


def _plain_record(name: str) -> str:
    """An FP8 record's name, "LAYER/ROLE/FIELD", as it is without `torch.compile`."""
    layer, slash, rest = name.partition("/")
    return without_wrappers(layer) + slash + rest
