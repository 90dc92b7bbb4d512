"""The check, before each collective call of a trainer, that all ranks are making it."""

from __future__ import annotations

import dataclasses
from typing import Any

from polymp.distributed.mesh import Mesh
from polymp.distributed.messages import all_gather_json, check_same
from polymp.engine.batches import Batch, CountFunction, GlobalBatch, RankBatch
from polymp.engine.job import Job
from polymp.errors import CollectiveError, SetupError
from polymp.native.replicas import check_same_model, fingerprint
from polymp.numerics.fp8_recipe import FP8


def check_same_job(job: Job, precision: str, fp8: FP8 | None, engine: str | None) -> None:
    """All ranks raise if their settings or their models differ."""
    plain = ("optimizer", "schedule", "zero", "fp8_reduce", "max_grad_norm", "auto_parallel")
    settings = {
        **{name: getattr(job, name) for name in (*plain, "micro_batch_size")},
        "precision": precision,
        "emulate": job.casting.policy.products_emulated,
        "fp8": fp8 and dataclasses.replace(fp8, layers=None),
        "loss_scale": job.scaler and (job.scaler.value, job.scaler.growth_interval),
        "recompute": list(job.recompute),
        "engine": engine,
    }
    check_same(job.mesh.world_group, settings)
    check_same_model(job.model, job.mesh.world_group)


def roll_call(mesh: Mesh, action: str, report: Any = None) -> list[Any]:
    """Every rank's report. All ranks raise if their actions differ."""
    answers = all_gather_json([action, report], mesh.world_group)
    for rank, (theirs, _) in enumerate(answers):
        if theirs != answers[0][0]:
            raise CollectiveError(
                f"Rank 0 is at {answers[0][0]} while rank {rank} is at {theirs}. Every rank must "
                "make the same calls, so each needs the same number of batches."
            )
    return [theirs for _, theirs in answers]


def share_batch(
    mesh: Mesh,
    action: str,
    tree: Any,
    micro_batch_size: int | None,
    count_fn: CountFunction | None,
    buffers: int | None,
) -> GlobalBatch:
    """Weigh this rank's batch against the others'. All ranks raise if one's batch is bad.

    The checksum of the model's `buffers` travels along, since that may save a collective.
    """
    try:
        own = Batch(tree, count_fn)
        micro_batches = own.split(micro_batch_size)
        counts = [each.count() for each in micro_batches]
    except Exception as error:
        roll_call(mesh, action, str(error))
        raise
    has_peers = mesh.dp_size < mesh.world_size
    share, checksum = [own.rows, counts, fingerprint(own.layout())], has_peers and own.checksum()
    reports = roll_call(mesh, action, [mesh.dp_rank, share, checksum, buffers])
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise SetupError(f"Rank {rank} has a bad batch: {report}")
    first: dict[int, int] = {}
    for rank, report in enumerate(reports):
        peer = first.setdefault(report[0], rank)
        if report[:-1] != reports[peer][:-1]:
            raise SetupError(
                f"Ranks {peer} and {rank} hold parts of one model, so they must pass the same "
                "batch. Choose a rank's share by mesh.dp_rank, not by mesh.rank."
            )
    shares = [RankBatch(*reports[rank][1]) for rank in first.values()]
    are_equal = buffers is not None and all(report[-1] == buffers for report in reports)
    batch = GlobalBatch(own, micro_batches, counts, shares, are_equal)
    if not batch.total:
        raise SetupError("count_fn gives 0 for the whole batch, so it has no mean loss.")
    return batch
