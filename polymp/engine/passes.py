"""The forward and backward passes of one step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from polymp.engine import prediction
from polymp.engine.batches import Batch, GlobalBatch
from polymp.engine.compiling.compilation import Compilation
from polymp.engine.contract import Observer
from polymp.engine.job import Job, check_differentiable
from polymp.engine.prediction import PredictFunction
from polymp.engine.recompute import Recomputation
from polymp.interfaces.types import Operand, Tensor
from polymp.native import walking
from polymp.native.patching import Patches
from polymp.numerics.policy import precision_context
from polymp.ops._indices import DeferredIndexChecks
from polymp.parallel.max_norm import merge_rows_
from polymp.parallel.pipeline import MicroBatch, Pipeline
from polymp.parallel.zero.stage import ZeroStage
from polymp.registry import backend


@dataclass(frozen=True)
class WeightedBatch:
    """A micro-batch, and its share of the mean over all ranks' micro-batches."""

    batch: Batch
    share: Operand | None
    """None for a filler, which runs only so that this rank communicates in step with the others."""
    keys: Tensor | None = None
    """Those of its rows, for keyed dropout."""
    is_whole_batch: bool = False


@dataclass
class Totals:
    """What this rank's passes have added up, still on the device."""

    index_checks: DeferredIndexChecks
    means: dict[str, Tensor] = field(default_factory=dict)
    """This rank's part of the mean loss and of each metric, in float64."""


class Passes:
    """Runs micro-batches through the model, with each part of the engine in its place."""

    def __init__(self, job: Job, zero: ZeroStage, compilation: Compilation) -> None:
        self._job, self._zero, self._compilation = job, zero, compilation
        self._pipeline = Pipeline(job.model, job.stages, job.mesh.pp_group, job.loss_fn)
        has_replicas = job.mesh.dp_size > 1 and not zero.shards_weights
        tables = map(
            walking.limited_table, walking.distinct_layers(job.model) if has_replicas else ()
        )
        self._limited_tables = [table for table in tables if table is not None]
        # From the inside out: a weight is gathered before it is cast, a compiled layer includes
        # its casts, and recomputation calls the compiled layer again.
        self._patches = Patches(
            job.model,
            zero.patch_parameters,
            self._pipeline.patch,
            job.casting.patch,
            zero.patch_calls,
            compilation.patch,
            Recomputation(job.recompute, job.mesh.random).patch,
            follows_model=False,
        )
        self._keyed = Patches(job.model, job.dropout.patch, follows_model=False)

    def weigh(self, batch: GlobalBatch, trains: bool = True) -> list[WeightedBatch]:
        """This rank's micro-batches, less those without weight, whose loss would be 0 / 0."""
        dropout = self._job.dropout
        every = [
            WeightedBatch(
                each,
                count / batch.total,
                dropout.keys(batch.step, rows, trains) if dropout.is_on else None,
                is_whole_batch=len(rows) == batch.rows,
            )
            for each, count, rows in zip(
                batch.micro_batches, batch.counts, batch.row_numbers(), strict=True
            )
        ]
        weighted = [each for each in every if each.share]
        if self._zero.communicates_each_pass:
            most = max(sum(map(bool, rank.counts)) for rank in batch.ranks)
            weighted += [replace(every[0], share=None)] * (most - len(weighted))
        return weighted

    def train(
        self,
        batches: Sequence[WeightedBatch],
        loss_scale: Operand,
        observer: Observer | None = None,
        never_wait: bool = False,
    ) -> Totals:
        """Leave the gradients, times `loss_scale`, with the ZeRO stage.

        With `never_wait`, ids and labels are checked on the device even if that is the CPU.
        """
        totals = Totals(DeferredIndexChecks(always=never_wait))
        with self._running(totals, is_observed=observer is not None):
            self._pipeline.train(self._scheduled(batches, totals, loss_scale, observer))
        if observer is None:
            self._compilation.note_step()
        return totals

    def evaluate(self, batches: Sequence[WeightedBatch], observer: Observer | None) -> Totals:
        totals = Totals(DeferredIndexChecks())
        with self._running(totals, is_observed=observer is not None), backend().autograd.no_grad():
            self._pipeline.evaluate(self._scheduled(batches, totals, None, observer))
        return totals

    def predict(self, function: PredictFunction, batch: GlobalBatch) -> list[Any]:
        """Return the function's result for each of this rank's micro-batches."""
        batches = list(batch.micro_batches)
        if self._zero.shards_weights:  # the ranks gather weights together, in every pass
            batches += batches[:1] * (max(len(rank.counts) for rank in batch.ranks) - len(batches))
        with self._zero.running(), self._pipeline.returning_everywhere():
            results = prediction.predict(self._job, function, batches, self._patches)
        self._merge_limited_tables()
        return results[: len(batch.micro_batches)]

    @contextlib.contextmanager
    def _running(self, totals: Totals, is_observed: bool) -> Iterator[None]:
        checks, dropout = totals.index_checks, self._job.dropout
        dropout.forget_calls()
        with (
            self._keyed if dropout.is_on else contextlib.nullcontext(),
            self._patches,
            self._zero.running(),
            self._compilation.running(checks, eagerly=is_observed or dropout.is_on),
            checks.collecting(),
        ):
            yield
        self._merge_limited_tables()

    def _merge_limited_tables(self) -> None:
        for table in self._limited_tables:
            merge_rows_(table, self._job.mesh.dp_group)

    def _scheduled(
        self,
        batches: Sequence[WeightedBatch],
        totals: Totals,
        loss_scale: Operand | None,
        observer: Observer | None,
    ) -> list[MicroBatch]:
        return [
            MicroBatch(
                functools.partial(self._forward, each, totals, loss_scale, observer),
                functools.partial(self._backward, counts=each.share is not None),
            )
            for each in batches
        ]

    def _precision(self, autocasts: bool = True) -> contextlib.AbstractContextManager[None]:
        policy = self._job.casting.policy
        return precision_context(policy, autocasts, policy.emulated and self._job.runs_user_code)

    def _backward(self, run: Callable[[], None], counts: bool) -> None:
        with self._precision(autocasts=False):
            self._zero.backward(run, counts)

    def _forward(
        self,
        weighted: WeightedBatch,
        totals: Totals,
        loss_scale: Operand | None,
        observer: Observer | None,
    ) -> Tensor:
        """Add this pass's part of each mean to `totals`, and return the loss to differentiate."""
        job, batch, share = self._job, weighted.batch, weighted.share
        watching = observer.forward() if observer and share else contextlib.nullcontext()
        keyed: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if weighted.keys is not None:
            keyed = job.dropout.forward(weighted.keys, weighted.is_whole_batch)
        try:
            with self._precision(), self._zero.forward(), keyed, watching:
                values = job.compute(batch.with_arrays(batch.tensors()))
        finally:
            job.mesh.random.select(split=False)
        if share is not None:
            for key, value in values.items():
                exact = backend().tensors.cast(backend().autograd.detach(value), "float64")
                totals.means[key] = exact * share + totals.means.get(key, 0.0)
        if loss_scale is None:
            return values["loss"]
        check_differentiable(values["loss"])
        return values["loss"] * (0.0 if share is None else share * loss_scale)
