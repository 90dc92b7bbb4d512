"""Writing a trainer's state as a checkpoint."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from polymp.checkpoint import folders, trees, writer
from polymp.checkpoint.manifest import ATTACHMENTS, FrozenWeight, Manifest, WeightInfo, is_inside
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.engine import optimizer_record
from polymp.engine.contract import Engine
from polymp.engine.job import Job
from polymp.engine.neutral_state import names_by_tensor, neutral_boxes, weight_checksums
from polymp.engine.progress import Progress
from polymp.errors import CheckpointError, SetupError
from polymp.interfaces.fp8 import ScalingState
from polymp.interfaces.modules import ModelMethods
from polymp.interfaces.types import Array
from polymp.native import walking
from polymp.optim.schedules import Schedule
from polymp.registry import backend
from polymp.support import storage
from polymp.weights import entries
from polymp.weights.entries import ModelEntry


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
    omissible: Mapping[str, str],
) -> Path:
    """Write each rank's files into a hidden folder, and then publish that. It is collective.

    It leaves out each frozen weight that still has its checksum in `omissible`.
    """
    group, is_first, draft = job.mesh.world_group, job.mesh.rank == 0, None
    with failing_together(group), _explained(run):
        job.optimization.read()
        settings, native_state = _settings(job, engine, extra), optimizer_record.native_state(job)
        draft = folders.begin(run, progress.step, overwrite).name if is_first else None
    folder = run / all_gather_json(draft, group)[0]
    try:
        files, names = writer.RankWriter(folder, job.mesh.rank), names_by_tensor(job)
        now = frozen_checksums(job, engine) if omissible else {}
        frozen = _leave_out(names, dict(now.items() & omissible.items()))
        for entry, shard, boxes in neutral_boxes(job, engine.state_shards(moments=True)):
            if entry.name not in frozen:
                files.add(f"{shard.role}/{entry.name}", entry.shape, shard.values.dtype.name, boxes)
        for name, values in (_small_tensors(job, scaling, names) | native_state).items():
            files.add_whole(name, values)
        with failing_together(group), _explained(run):
            written = files.close()
        everyone = all_gather_json([written, engine.update_counts()], group)
        with failing_together(group), _explained(run):
            if is_first:
                counts = {name: count for _, own in everyone for name, count in own.items()}
                tensors, sizes = writer.merged([theirs for theirs, _ in everyone])
                contents = {"weights": _weights(names, counts), "tensors": tensors, "files": sizes}
                settings["attachments"] = _attach(job, folder)
                Manifest(**asdict(progress), **settings, **contents, frozen=frozen).write(folder)  # type: ignore[arg-type]
                folders.finish(folder, progress.step, keep)
    finally:
        if is_first:  # on a full disk, this gives the room back
            storage.remove(folder)
    return run / folders.name_for(progress.step)


def frozen_checksums(job: Job, engine: Engine) -> dict[str, str]:
    """Those of the parameters that this trainer has never trained, by name. It is collective."""
    trained = {id(weight.tensor) for weight in job.weights}
    if not (frozen := {id(s.tensor) for s in walking.parameter_slots(job.model)} - trained):
        return {}
    names = [each[0].name for key, each in names_by_tensor(job).items() if key in frozen]
    return weight_checksums(job, engine, names)


def _leave_out(
    names: dict[int, list[ModelEntry]], checksums: Mapping[str, str]
) -> dict[str, FrozenWeight]:
    """Take the weights that have a checksum out of `names`, and describe them."""
    left_out = [names.pop(key) for key, each in list(names.items()) if each[0].name in checksums]
    return {
        first.name: FrozenWeight(list(first.shape), [e.name for e in others], checksums[first.name])
        for first, *others in left_out
    }


def _small_tensors(
    job: Job, scaling: ScalingState, names: Mapping[int, list[ModelEntry]]
) -> dict[str, Array]:
    """This rank's random state and, on the first rank, the counters and FP8 records."""
    mesh = job.mesh
    tensors: dict[str, Array] = {
        f"random/{mesh.rank}": np.frombuffer(mesh.random.dumps(), np.uint8)
    }
    if mesh.rank == 0:
        for name, layer in entries.carried_counters(each[0] for each in names.values()).items():
            tensors[f"weight/{name}"] = entries.carried(layer)
        for name, values in scaling.state_dict().items():
            tensors[f"fp8/{name}"] = values
    return tensors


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
    schedule = job.optimization.schedule
    as_data = asdict(schedule) if isinstance(schedule, Schedule) else {"kind": "function"}
    describe = ModelMethods.of(job.model).checkpoint_info or dict
    return {
        "written_by": {"polymp": version("polymp"), "engine": engine.name, **random_layout(job)},
        "optimizer": _as_json("optimizer", optimizer_record.describe(job)),
        "schedule": _as_json("schedule", as_data),
        "loss_scale": job.scaler.state_dict() if job.scaler else None,
        "model": _as_json("checkpoint_info()", describe()),
        **_extra(extra),
    }


def _extra(extra: Mapping[str, Any]) -> dict[str, Any]:
    """JSON turns tuples into lists and keys into strings, so those need a tree."""
    if (plain := _as_json("extra", extra)) == dict(extra):
        return {"extra": plain}
    try:
        tree = _as_json("extra", trees.encode(extra, []))
    except TypeError as error:
        raise SetupError(f"extra would not come back equal, since {error}.") from error
    return {"extra": {}, "extra_tree": tree}


def _attach(job: Job, folder: Path) -> dict[str, str]:
    files = (ModelMethods.of(job.model).checkpoint_files or dict)()
    if not all(map(is_inside, files)):
        raise SetupError(f"checkpoint_files() has a name outside its folder, among {list(files)}.")
    storage.write_files(folder / ATTACHMENTS, files)
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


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
