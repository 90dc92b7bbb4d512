"""The eager engine, which every backend can run."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from polymp.distributed.messages import all_gather_json
from polymp.engine import eager_state
from polymp.engine.batches import Batch, GlobalBatch
from polymp.engine.contract import BytesHeld, CheckpointSource, Observer, StateShard, StepOutcome
from polymp.engine.job import Job, check_differentiable
from polymp.engine.recompute import Recomputation
from polymp.engine.updater import Updater, check_peers_agree
from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native import walking
from polymp.native.arrays import nbytes, to_numpy
from polymp.numerics.policy import precision_context
from polymp.ops._indices import DeferredIndexChecks
from polymp.parallel.gradient_norm import clipping_factor, squared_norm
from polymp.parallel.pipeline import MicroBatch, Pipeline, sum_over_stages_
from polymp.parallel.summation import summation
from polymp.parallel.zero.local_gradients import LocalGradients
from polymp.parallel.zero.sharded_gradients import ShardedGradients
from polymp.parallel.zero.sharded_weights import ShardedWeights
from polymp.parallel.zero.stage import ParameterShard, ZeroStage
from polymp.parallel.zero.whole_gradients import WholeGradients
from polymp.registry import backend


class EagerEngine:
    """Implements `polymp.engine.contract.Engine`, from a pipeline, a store and an updater."""

    name = "eager"

    def __init__(self, job: Job) -> None:
        self._job = job
        self._weights = {id(weight.tensor): weight for weight in job.weights}
        self._recomputation = Recomputation(job.recompute, job.mesh.random)
        self._pipeline = Pipeline(job.model, job.stages, job.mesh.pp_group)
        job.stages.release_foreign_weights()
        self._store = _store(job)
        self._updater = Updater(job.optimizer, self._weights)
        self._peers_checked = False
        self._index_checks = DeferredIndexChecks()

    def step(
        self, batch: GlobalBatch, lr: float, loss_scale: float, observer: Observer | None
    ) -> StepOutcome:
        sums: dict[str, Tensor] = {}
        passes = self._passes(batch, sums, loss_scale, observer)
        self._store.begin(len(passes))
        try:
            with self._installed(), self._recomputation.installed():
                self._pipeline.train(passes)
            pieces = self._store.finish()
            self._sum_tied_gradients(pieces)
            if observer:
                observer.gradients(eager_state.gradients(self._job, self._store, pieces))
            values, squares = self._combine(sums, pieces)
            norm = math.sqrt(squares) / loss_scale
            if math.isfinite(norm):
                self._update(
                    pieces, lr, clipping_factor(norm, self._job.max_grad_norm) / loss_scale
                )
        finally:
            self._store.end()
        return StepOutcome(values, norm, math.isfinite(norm))

    def evaluate(self, batch: GlobalBatch) -> StepOutcome:
        sums: dict[str, Tensor] = {}
        with self._installed(), backend().autograd.no_grad():
            self._pipeline.evaluate(self._passes(batch, sums, loss_scale=None, observer=None))
        return StepOutcome(self._combine(sums, [])[0])

    def state_dict(self) -> dict[str, Tensor]:
        return self._job.stages.state_dict(self._store.whole)

    def runs(self, moments: bool) -> Iterator[StateShard]:
        return eager_state.runs(self._job, self._store, self._updater.states if moments else {})

    def update_counts(self) -> dict[str, int]:
        return {name: state.updates for name, state in self._updater.states.items()}

    def prepare_load(self, saved: CheckpointSource) -> Callable[[], None]:
        return eager_state.prepare_load(self._job, self._store, self._updater, saved)

    def bytes_held(self) -> BytesHeld:
        weights = sum(nbytes(slot.tensor) for slot in walking.parameter_slots(self._job.model))
        return BytesHeld(weights, self._store.gradient_bytes, self._updater.bytes_held())

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        # From the inside out: a weight is gathered before it is cast.
        with (
            self._store.installed(),
            self._pipeline.installed(),
            self._job.casting.installed(),
            self._index_checks.collecting(),
        ):
            yield

    def _passes(
        self,
        batch: GlobalBatch,
        sums: dict[str, Tensor],
        loss_scale: float | None,
        observer: Observer | None,
    ) -> list[MicroBatch]:
        """A micro-batch without weight has the loss 0 / 0, so it runs only as filling."""
        weighted = zip(batch.micro_batches, batch.counts, strict=True)
        shares = [(each, count / batch.total) for each, count in weighted if count]
        if self._store.lockstep:
            most = max(sum(map(bool, share.counts)) for share in batch.shares)
            shares += [(batch.micro_batches[0], 0.0)] * (most - len(shares))
        return [
            MicroBatch(
                functools.partial(self._forward, each, share, sums, loss_scale, observer),
                functools.partial(self._store.backward, counts=share > 0),
            )
            for each, share in shares
        ]

    def _forward(
        self,
        batch: Batch,
        share: float,
        sums: dict[str, Tensor],
        loss_scale: float | None,
        observer: Observer | None,
    ) -> Tensor:
        """Adds this pass's part of each mean to `sums`, and returns the loss to differentiate."""
        watching = observer.forward() if observer and share else contextlib.nullcontext()
        try:
            with precision_context(self._job.casting.policy), self._store.forward(), watching:
                values = self._job.compute(batch.with_arrays(batch.tensors()))
        finally:
            self._job.mesh.random.select(split=False)
        for key, value in values.items() if share else ():
            exact = backend().tensors.cast(backend().autograd.detach(value), "float64")
            sums[key] = exact * share + sums.get(key, 0.0)
        if loss_scale is not None:
            check_differentiable(values["loss"])
        return values["loss"] * (share * (loss_scale or 1))

    def _sum_tied_gradients(self, pieces: list[ParameterShard]) -> None:
        tied = [each for each in pieces if len(self._job.stages.holders(each.parameter)) > 1]
        for piece in sorted(tied, key=lambda each: self._weights[id(each.parameter)].name):
            holders = self._job.stages.holders(piece.parameter)
            sum_over_stages_(piece.gradient, holders, self._job.mesh.pp_group)

    def _combine(
        self, sums: dict[str, Tensor], pieces: list[ParameterShard]
    ) -> tuple[dict[str, float], float]:
        """The means and the squared gradient norm. What several ranks hold, the first reports."""
        mesh = self._job.mesh
        counted = (
            piece.gradient
            for piece in pieces
            if (self._store.shards_updates or mesh.dp_rank == 0)
            and (self._weights[id(piece.parameter)].split or mesh.tp_rank == 0)
            and self._job.stages.holders(piece.parameter)[0] == mesh.pp_rank
        )
        offenders = self._index_checks.offenders
        squares, *numbers = _read([squared_norm(counted), *sums.values(), *offenders])
        values = dict(zip(sums, numbers, strict=False)) if mesh.tp_rank == 0 else {}
        complaint = self._index_checks.complaint(numbers[len(sums) :])
        reports = all_gather_json([values, squares, complaint], mesh.world_group)
        totals: Counter[Any] = Counter()
        for theirs, _, complaint in reports:
            if complaint:
                raise SetupError(complaint)
            totals.update(theirs)
        return dict(totals), sum(theirs for _, theirs, _ in reports)

    def _update(self, pieces: list[ParameterShard], lr: float, gradient_factor: float) -> None:
        if not self._peers_checked:
            check_peers_agree(pieces, self._weights, self._job.mesh)
            self._peers_checked = True
        # Backwards, since the norm has left the last gradients in the cache.
        self._updater.apply(reversed(pieces), lr, gradient_factor)
        self._store.publish()


def _read(scalars: list[Tensor]) -> list[float]:
    """All in one transfer, since each makes the host wait for the device."""
    tensors, kernels = backend().tensors, backend().kernels
    flat = [kernels.reshape(tensors.cast(each, "float64"), [1]) for each in scalars]
    return list(to_numpy(kernels.concat(flat, 0)).tolist())


def _store(job: Job) -> ZeroStage:
    group, stages = job.mesh.dp_group, job.stages
    stage = job.zero if group.size > 1 else 0
    sums = summation(group, job.fp8_reduce, scatter=stage > 0)
    if stage == 3:
        return ShardedWeights([slot for slot in stages.slots if stages.is_own(slot.tensor)], sums)
    own = [weight.tensor for weight in job.weights if stages.is_own(weight.tensor)]
    tied = {id(tensor) for tensor in own if len(stages.holders(tensor)) > 1}
    if group.size == 1 and not tied:
        return LocalGradients(own)
    if stage == 2:
        return ShardedGradients(own, tied, sums)
    return WholeGradients(own, tied, sums, shards_updates=stage == 1)
