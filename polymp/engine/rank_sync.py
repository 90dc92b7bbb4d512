"""Keeping the ranks of a trainer in step: the same settings, calls and buffers on each."""

from __future__ import annotations

import dataclasses
from typing import Any, Protocol

from polymp.distributed.messages import all_gather_json, check_same
from polymp.engine.batches import Batch, CountFunction, GlobalBatch, RankBatch
from polymp.engine.job import Job
from polymp.errors import CollectiveError, PolympError, SetupError
from polymp.interfaces.collectives import Collectives
from polymp.native import replicas
from polymp.numerics.fp8_recipe import FP8
from polymp.registry import backend


def check_same_job(job: Job, fp8: FP8 | None, engine: str | None) -> None:
    """Raise on all ranks if their settings or their models differ."""
    plain = ("zero", "fp8_reduce", "max_grad_norm", "auto_parallel")
    settings = {
        **job.optimization.described(),
        **{name: getattr(job, name) for name in (*plain, "micro_batch_size", "precision")},
        "emulate": job.casting.policy.products_emulated,
        "fp8": fp8 and dataclasses.replace(fp8, layers=None),
        "loss_scale": job.scaler and (job.scaler.value, job.scaler.growth_interval),
        "recompute": list(job.recompute),
        "compile": list(job.compiling.layers),
        "engine": engine,
        "same_dropout": job.dropout.is_strict,
    }
    check_same(job.mesh.world_group, settings)
    replicas.check_same_model(job.model, job.mesh.world_group)


class Inspector(Protocol):
    """Looks at the model before each of a trainer's calls."""

    def report(self) -> Any:
        """What the other ranks need to know of this rank's model, as JSON."""

    def act_on(self, reports: list[Any], compare_values: bool) -> None:
        """Follow any change, or raise on all ranks. It gets every rank's report."""


class RankSync:
    """Opens each collective call of a trainer, so that a rank out of step is named at once.

    It also averages the model's buffers over the data ranks, if a step may have changed them.
    """

    def __init__(self, job: Job, count_fn: CountFunction | None, inspector: Inspector) -> None:
        self._job, self._count_fn, self._inspector = job, count_fn, inspector
        self.buffers_may_differ = True
        self._partially_updated = False

    def announce(self, action: str, report: Any = None, compare_values: bool = True) -> list[Any]:
        """Return every rank's report. All ranks raise if their actions or their models differ."""
        own = [action, report, self._job.transaction.partially_updated, self._inspector.report()]
        answers = all_gather_json(own, self._job.mesh.world_group)
        actions, reports, partial, inspections = map(list, zip(*answers, strict=True))
        self._partially_updated = any(partial)
        for rank, other_action in enumerate(actions):
            if other_action != actions[0]:
                self.check_fully_updated()  # that rank has counted one step less
                raise CollectiveError(
                    f"Rank 0 is at {actions[0]} while rank {rank} is at {other_action}. Every "
                    "rank must make the same calls, so each needs the same number of batches."
                )
        self._inspector.act_on(inspections, compare_values and not self._partially_updated)
        return reports

    def check_fully_updated(self) -> None:
        """Raise on all ranks if, at the last announcement, any had an incomplete update."""
        if self._partially_updated:
            raise PolympError(
                "An update or a load was interrupted after it had changed some of the weights. "
                "Go on from a checkpoint with trainer.load; state_dict() still gives the weights."
            )

    def announce_batch(self, action: str, tree: Any, by_rows: bool = False) -> GlobalBatch:
        """Cut this rank's batch, and weigh it against the others'. All raise if one is bad.

        With `by_rows` it is weighed without `count_fn`, which may need labels that it lacks.
        """
        job, mesh = self._job, self._job.mesh
        try:
            own = Batch(tree, None if by_rows else self._count_fn)
            micro_batches = own.split(job.micro_batch_size)
            counts = [each.count() for each in micro_batches]
        except Exception as error:
            self.announce(action, str(error))
            raise
        # A checksum of the buffers travels along, since equal ones need no collective.
        compares = self.buffers_may_differ and mesh.dp_size > 1
        buffers = replicas.checksum(replicas.floating_buffers(job.model)) if compares else None
        total_rows = sum(each.rows for each in micro_batches)
        described = [own.rows, total_rows, counts, replicas.fingerprint(own.layout())]
        values = own.checksum() if mesh.dp_size < mesh.world_size else None
        reports = self.announce(action, [mesh.dp_rank, described, values, buffers])
        batch = GlobalBatch(own, micro_batches, counts, _by_data_rank(reports))
        if not all(rank.rows for rank in batch.ranks):
            batch = _lend_rows(batch, mesh.dp_group)
        if not batch.total:
            raise SetupError("count_fn gives 0 for the whole batch, so it has no mean loss.")
        self.buffers_may_differ &= buffers is None or any(each[-1] != buffers for each in reports)
        self.average_buffers()
        return batch

    def average_buffers(self) -> None:
        group = self._job.mesh.dp_group
        if self.buffers_may_differ and group.size > 1:
            replicas.average_buffers(replicas.common_buffers(self._job.model, group), group)
        self.buffers_may_differ = False


def _lend_rows(batch: GlobalBatch, group: Collectives) -> GlobalBatch:
    """Give each rank without rows a micro-batch of weight 0, so that it can run with the others."""
    lender = next((number for number, rank in enumerate(batch.ranks) if rank.rows), None)
    if lender is None:
        raise SetupError("A batch needs a leading dimension of at least 1, on some rank.")
    tensors, own = backend().tensors, batch.micro_batches[0].tensors()
    forms = all_gather_json([[list(each.shape), tensors.dtype(each)] for each in own], group)
    if len(set(map(len, forms))) > 1:
        raise SetupError("A rank without rows must pass the same arrays as the others, but empty.")
    if group.rank != lender:
        own = [tensors.full(shape, 0, dtype, group.device) for shape, dtype in forms[lender]]
    lent = [group.broadcast(each, lender) for each in own]
    rows = lent[0].shape[0]
    filler = RankBatch(rows, rows, [0.0], batch.ranks[lender].layout, is_borrowed=True)
    ranks = [rank if rank.rows else filler for rank in batch.ranks]
    if batch.own.rows:
        return dataclasses.replace(batch, ranks=ranks)
    borrowed = batch.own.replaced(lent)
    return GlobalBatch(borrowed, [borrowed], filler.counts, ranks, is_borrowed=True)


def _by_data_rank(reports: list[Any]) -> list[RankBatch]:
    """Each data rank's batch, once its tensor and pipeline peers are known to have the same."""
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
    return [RankBatch(*reports[rank][1]) for rank in first.values()]
