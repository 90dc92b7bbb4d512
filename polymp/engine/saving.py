"""Writing a trainer's state as a checkpoint."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from polymp.checkpoint import folders, placement, writer
from polymp.checkpoint.manifest import Manifest, WeightInfo
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.engine.contract import Engine, StateShard
from polymp.engine.job import Job
from polymp.engine.progress import Progress
from polymp.errors import CheckpointError, SetupError
from polymp.interfaces.fp8 import ScalingState
from polymp.interfaces.modules import ModelMethods
from polymp.interfaces.types import Array, Shape
from polymp.registry import backend
from polymp.support import storage
from polymp.weights import entries
from polymp.weights.entries import ModelEntry


def names_by_tensor(job: Job) -> dict[int, list[ModelEntry]]:
    """The neutral names of each of the model's tensors, by its `id`. A tied one has several."""
    return entries.by_tensor(entries.describe(job.model, job.stages.shapes))


def neutral_boxes(
    job: Job, shards: Iterable[StateShard]
) -> Iterator[tuple[ModelEntry, StateShard, Iterator[tuple[Shape, Array]]]]:
    """Cut shards into the checkpoint's boxes, leaving out those that another rank also holds."""
    mesh, names = job.mesh, names_by_tensor(job)
    for shard in shards:
        entry = names[id(shard.tensor)][0]
        is_first_holder = job.stages.holders_of(entry.slot)[0] == mesh.pp_rank
        if is_first_holder and (entry.slot.split or mesh.tp_rank == 0):
            shape = job.stages.shapes[entry.slot.name]
            yield entry, shard, placement.to_boxes(entry, shape, shard.start, shard.values)


def random_layout(job: Job) -> dict[str, Any]:
    """What a resumed run must share with the saved one to continue its random streams."""
    mesh = job.mesh
    sizes = {"dp": mesh.dp_size, "tp": mesh.tp_size, "pp": mesh.pp_size}
    return {"backend": backend().name, "device": mesh.device.partition(":")[0], **sizes}


def save(
    job: Job,
    engine: Engine,
    scaling: ScalingState,
    progress: Progress,
    run: Path,
    keep: int | None,
    overwrite: bool,
    extra: Mapping[str, Any],
    include_frozen: bool = True,
) -> Path:
    """Write each rank's files into a hidden folder, and then publish that. It is collective."""
    group, is_first, draft = job.mesh.world_group, job.mesh.rank == 0, None
    with failing_together(group), _explained(run):
        settings = _settings(job, engine, extra)
        draft = folders.begin(run, progress.step, overwrite).name if is_first else None
    folder = run / all_gather_json(draft, group)[0]
    try:
        files, names = writer.RankWriter(folder, job.mesh.rank), names_by_tensor(job)
        _add_tensors(files, job, engine, scaling, names)
        with failing_together(group), _explained(run):
            written = files.close()
        everyone = all_gather_json([written, engine.update_counts()], group)
        with failing_together(group), _explained(run):
            if is_first:
                counts = {name: count for _, own in everyone for name, count in own.items()}
                tensors, sizes = writer.merged([theirs for theirs, _ in everyone])
                contents = {"weights": _weights(names, counts), "tensors": tensors, "files": sizes}
                Manifest(**asdict(progress), **settings, **contents).write(folder)  # type: ignore[arg-type]
                folders.finish(folder, progress.step, keep)
    finally:
        if is_first:  # on a full disk, this gives the room back
            storage.remove(folder)
    return run / folders.name_for(progress.step)


def _add_tensors(
    files: writer.RankWriter,
    job: Job,
    engine: Engine,
    scaling: ScalingState,
    names: Mapping[int, list[ModelEntry]],
) -> None:
    mesh = job.mesh
    for entry, shard, boxes in neutral_boxes(job, engine.state_shards(moments=True)):
        files.add(f"{shard.role}/{entry.name}", entry.shape, shard.values.dtype.name, boxes)
    files.add_whole(f"random/{mesh.rank}", np.frombuffer(mesh.random.dumps(), np.uint8))
    if mesh.rank == 0:
        for name, layer in entries.carried_counters(each[0] for each in names.values()).items():
            files.add_whole(f"weight/{name}", entries.carried(layer))
        for name, values in scaling.state_dict().items():
            files.add_whole(f"fp8/{name}", values)


def _weights(
    names: Mapping[int, list[ModelEntry]], counts: Mapping[str, int]
) -> dict[str, WeightInfo]:
    weights = {
        first.name: WeightInfo(first.kind, [e.name for e in others], counts.get(first.slot.name, 0))
        for first, *others in names.values()
    }
    carried = entries.carried_counters(each[0] for each in names.values())
    return weights | dict.fromkeys(carried, WeightInfo("batch_norm", [], 0))


def _settings(job: Job, engine: Engine, extra: Mapping[str, Any]) -> dict[str, Any]:
    optimizer = {k: v for k, v in vars(job.optimizer).items() if k != "no_decay"}
    describe = ModelMethods.of(job.model).checkpoint_info or dict
    return {
        "written_by": {"polymp": version("polymp"), "engine": engine.name, **random_layout(job)},
        "optimizer": _as_json("optimizer", {"kind": type(job.optimizer).__name__, **optimizer}),
        "schedule": _as_json("schedule", asdict(job.schedule)),
        "loss_scale": job.scaler.state_dict() if job.scaler else None,
        "model": _as_json("checkpoint_info()", describe()),
        "extra": _as_json("extra", extra),
    }


def _as_json(setting: str, value: Mapping[str, Any]) -> dict[str, Any]:
    def plain(number: object) -> object:
        if not isinstance(number, np.generic):
            raise TypeError(f"it holds a {type(number).__name__}")
        return number.item()

    try:
        content: dict[str, Any] = json.loads(json.dumps(dict(value), default=plain))
        storage.check_depth([content])
    except (TypeError, ValueError, RecursionError) as error:
        reason = str(error) or "it nests too deeply"
        raise SetupError(f"{setting} must be a dict that JSON can hold, but {reason}.") from error
    return content


@contextlib.contextmanager
def _explained(run: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = " Every rank must see this folder." if isinstance(error, FileNotFoundError) else ""
        problem = f"Cannot save in {run}: {storage.reason_of(error)}."
        raise CheckpointError(f"{problem} Earlier checkpoints are whole.{hint}") from error
