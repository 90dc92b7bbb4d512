"""Bringing the ranks' results together after the passes of a step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from polymp.distributed.messages import all_gather_json
from polymp.engine.job import Job
from polymp.engine.passes import Totals
from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native.arrays import to_numpy
from polymp.parallel.gradient_norm import squared_norm
from polymp.parallel.pipeline import sum_over_stages_
from polymp.parallel.zero.stage import ParameterShard, ZeroStage
from polymp.registry import backend
from polymp.support.listing import abridged


class Reduction:
    """The engine's part that completes the gradients, and finds the loss and the gradient norm."""

    def __init__(self, job: Job, zero: ZeroStage) -> None:
        self._job, self._zero = job, zero
        self._weights = {id(weight.tensor): weight for weight in job.weights}
        self._replicas_checked = job.mesh.tp_size == 1

    def gradients(self) -> list[ParameterShard]:
        """The shards that this rank updates, each with the whole batch's gradient."""
        shards, stages = self._zero.finish(), self._job.stages
        tied = [each for each in shards if len(stages.holders(each.parameter)) > 1]
        for shard in sorted(tied, key=lambda each: self._weights[id(each.parameter)].name):
            holders = stages.holders(shard.parameter)
            sum_over_stages_(shard.gradient, holders, self._job.mesh.pp_group)
        return shards

    def results(
        self, totals: Totals, shards: Sequence[ParameterShard]
    ) -> tuple[dict[str, float], float]:
        """The means and the squared gradient norm over all ranks. It waits for the device once."""
        own = squared_norm(each.gradient for each in shards if self.counts_here(each))
        return self.results_from(totals, to_numpy(self.packed(totals, own)).tolist())

    def packed(self, totals: Totals, squares: Tensor) -> Tensor:
        """All that the host needs of a step in one tensor, since each read waits for the device."""
        tensors, kernels = backend().tensors, backend().kernels
        scalars = [squares, *totals.means.values(), *totals.index_checks.offenders]
        return kernels.concat(
            [kernels.reshape(tensors.cast(x, "float64"), [1]) for x in scalars], 0
        )

    def results_from(self, totals: Totals, packed: list[float]) -> tuple[dict[str, float], float]:
        """Like `results`, from the values of `packed`. All ranks raise for one's bad id."""
        mesh, (squares, *numbers) = self._job.mesh, packed
        means = dict(zip(totals.means, numbers, strict=False)) if mesh.tp_rank == 0 else {}
        complaint = totals.index_checks.complaint(numbers[len(totals.means) :])
        reports = all_gather_json([means, squares, complaint], mesh.world_group)
        sums: Counter[Any] = Counter()
        for rank_means, _, complaint in reports:
            if complaint:
                raise SetupError(complaint)
            sums.update(rank_means)
        return dict(sums), sum(rank_squares for _, rank_squares, _ in reports)

    def check_replicas_once(self, shards: Sequence[ParameterShard]) -> None:
        """A weight that each tensor rank holds whole must get one gradient, or its copies drift."""
        if self._replicas_checked:
            return
        mesh = self._job.mesh
        own = {
            weight.name: to_numpy(squared_norm([shard.gradient])).item()
            for shard in shards
            if (weight := self._weights[id(shard.parameter)]).split is None
        }
        first, *others = all_gather_json(own, mesh.tp_group)
        differing = [
            name
            for name, squares in first.items()
            if not all(math.isclose(squares, other.get(name, 0), rel_tol=1e-3) for other in others)
        ]
        by_rank = all_gather_json(differing, mesh.world_group)
        if anywhere := sorted({name for names in by_rank for name in names}):
            raise SetupError(
                f"The tensor ranks computed different gradients for {abridged(anywhere)}. Only "
                "parallel layers, and norms under sequence parallel, can take split activations."
            )
        self._replicas_checked = True

    def counts_here(self, shard: ParameterShard) -> bool:
        """Of the ranks that hold the same gradient, only the first adds it to the norm."""
        mesh = self._job.mesh
        return (
            (self._zero.shards_updates or mesh.dp_rank == 0)
            and (self._weights[id(shard.parameter)].split is not None or mesh.tp_rank == 0)
            and self._job.stages.holders(shard.parameter)[0] == mesh.pp_rank
        )
