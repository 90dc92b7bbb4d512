"""A training step that never waits for the device, so that it can be captured and replayed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from polymp.engine.batches import GlobalBatch
from polymp.engine.contract import StepOutcome
from polymp.engine.job import Job
from polymp.engine.passes import Passes, Totals, WeightedBatch
from polymp.engine.reduction import Reduction
from polymp.engine.updater import Updater
from polymp.interfaces.compiler import DeviceSettings, NotCompilable
from polymp.interfaces.types import Array, Tensor
from polymp.native.arrays import tensor, to_numpy
from polymp.optim.weight_groups import OptimizerState
from polymp.parallel.gradient_norm import NORM_EPSILON
from polymp.parallel.zero.stage import ZeroStage
from polymp.registry import backend


class CapturedStep:
    """The step of a single rank, for batches of one form. Its inputs lie in fixed tensors."""

    def __init__(
        self,
        job: Job,
        zero: ZeroStage,
        passes: Passes,
        reduction: Reduction,
        updater: Updater,
        batch: GlobalBatch,
        loss_scale: float,
    ) -> None:
        assert job.compiling.compiler is not None
        self._job, self._compiler, self._zero = job, job.compiling.compiler, zero
        self._passes, self._reduction, self._updater = passes, reduction, updater
        self._arrays = batch.own.tensors()
        micro_batches = batch.own.replaced(self._arrays).split(job.micro_batch_size)
        self._micro_batches = [b for b, n in zip(micro_batches, batch.counts, strict=True) if n]
        rates = [0.0] * len(job.optimization.groups)
        self._numbers = _numbers(batch, loss_scale, rates, updates=0, skip=True)
        self._replay: Callable[[], Tensor] | None = None
        self._totals: Totals | None = None
        self._counts: list[tuple[OptimizerState, int]] = []
        """The state of each weight that the step updates, and its count when it was captured."""

    def rehearse(self) -> Array:
        """Run the step without its update: eagerly at first, and replayed once it is captured."""
        return to_numpy(self._replay() if self._replay else self.run())

    def capture(self) -> None:
        self._replay = self._compiler.capture(self.run)

    def counts_agree(self) -> bool:
        """Whether all its weights have had equally many updates since the capture."""
        return len({state.updates - before for state, before in self._counts}) == 1

    def step(self, batch: GlobalBatch, loss_scale: float) -> StepOutcome:
        assert self._replay is not None
        assert self._totals is not None
        tensors, (first, before) = backend().tensors, self._counts[0]
        rates = [group.lr for group in self._job.optimization.groups]
        numbers = _numbers(batch, loss_scale, rates, first.updates - before, skip=False)
        fixed, new = [self._numbers, *self._arrays], [numbers, *batch.own.tensors()]
        for target, values in zip(fixed, new, strict=True):
            tensors.copy_(target, values)
        self._job.transaction.begin_update()
        packed = to_numpy(self._replay()).tolist()
        means, squares = self._reduction.results_from(self._totals, packed)
        norm = math.sqrt(squares) / loss_scale
        for state, _ in self._counts:
            state.updates += math.isfinite(norm)
        return StepOutcome(means, norm, math.isfinite(norm))

    def run(self) -> Tensor:
        """The part that is captured. It returns `Reduction.packed`."""
        numbers = [self._numbers[index] for index in range(self._numbers.shape[0])]
        loss_scale, updates, skip, *rest = numbers
        shares, rates = rest[: len(self._micro_batches)], rest[len(self._micro_batches) :]
        batches = list(map(WeightedBatch, self._micro_batches, shares))
        with self._zero.step(len(batches)):
            totals = self._passes.train(batches, loss_scale, never_wait=True)
            shards = self._reduction.gradients()
            squares = backend().kernels.sum_of_squares([shard.gradient for shard in shards])
            norm = backend().kernels.elementwise("sqrt", squares[0]) / loss_scale
            is_bad = (skip > 0) | ~backend().kernels.elementwise("isfinite", norm)
            for offender in totals.index_checks.offenders:
                is_bad = is_bad | (offender[0] != 0)
            factor = self._clipping_factor(norm) / loss_scale
            updates, factor, is_bad, *rates = (
                backend().tensors.cast(x, "float32") for x in (updates, factor, is_bad, *rates)
            )
            settings = [DeviceSettings(updates, lr, factor, is_bad) for lr in rates]
            states = self._updater.update_on_device(shards, settings, self._compiler)
        if not states:
            raise NotCompilable("its optimizer has none of the weights that it uses")
        self._totals, self._counts = totals, [(state, state.updates) for state in states]
        return self._reduction.packed(totals, squares)

    def _clipping_factor(self, norm: Tensor) -> Tensor:
        limit = self._job.max_grad_norm or math.inf
        return backend().kernels.clamp(limit / (norm + NORM_EPSILON), 0.0, 1.0)


def _numbers(
    batch: GlobalBatch, loss_scale: float, rates: Sequence[float], updates: int, skip: bool
) -> Tensor:
    shares = [count / batch.total for count in batch.counts if count]
    return tensor([loss_scale, updates, skip, *shares, *rates], "float64")
