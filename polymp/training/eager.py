"""The eager engine, which every backend can run."""

from __future__ import annotations

import math
from collections import Counter

from polymp import layers
from polymp.arrays import numel, to_numpy
from polymp.interfaces.all_reduce import DEFAULT_BUCKET_BYTES
from polymp.interfaces.engine import Outcome
from polymp.interfaces.types import Tensor
from polymp.parallel.buckets import plan_buckets
from polymp.parallel.gradient_norm import clipping_factor, squared_norm
from polymp.parallel.messages import exchange
from polymp.parallel.reducer import GradientReducer
from polymp.parallel.splits import gathered
from polymp.registry import backend
from polymp.training.batches import SharedBatch
from polymp.training.job import Job, check_differentiable
from polymp.training.updater import Piece, Updater, check_peers_agree


class EagerEngine:
    """Implements `polymp.interfaces.engine.Engine`."""

    name = "eager"

    def __init__(self, job: Job) -> None:
        self._job = job
        self._weights = {id(weight.tensor): weight for weight in job.weights}
        buckets = plan_buckets((w.tensor for w in reversed(job.weights)), DEFAULT_BUCKET_BYTES)
        # Each loss carries its share of the whole batch, so gradients are summed, not averaged.
        self._reducer = GradientReducer(buckets, job.mesh.dp_group, divisor=1)
        self._updater = Updater(job.optimizer)
        self._peers_checked = False

    def step(self, batch: SharedBatch, lr: float, loss_scale: float) -> Outcome:
        self._reducer.zero()
        self._reducer.begin(sum(count > 0 for count in batch.counts))
        try:
            sums = self._run(batch, loss_scale)
            pieces = self._pieces(self._reducer.finish())
        finally:
            self._reducer.stop()
        values, squares = self._combine(sums, pieces)
        norm = math.sqrt(squares) / loss_scale
        if math.isfinite(norm):
            if not self._peers_checked:
                check_peers_agree(pieces, self._job.mesh.tp_group)
                self._peers_checked = True
            factor = clipping_factor(norm, self._job.max_grad_norm) / loss_scale
            self._updater.apply(pieces, lr, factor)
        return Outcome(values, norm, math.isfinite(norm))

    def evaluate(self, batch: SharedBatch) -> Outcome:
        with backend().autograd.no_grad():
            return Outcome(self._combine(self._run(batch, loss_scale=None), [])[0])

    def state_dict(self) -> dict[str, Tensor]:
        found = layers.slots(self._job.model)
        return {s.name: gathered(s.tensor, s.split) for s in found if s.persistent}

    def optimizer_bytes(self) -> int:
        return self._updater.bytes_held()

    def _run(self, batch: SharedBatch, loss_scale: float | None) -> dict[str, Tensor]:
        """This rank's part of each mean. With a loss scale, the backward passes run as well."""
        sums: dict[str, Tensor] = {}
        for micro_batch, count in zip(batch.micro_batches, batch.counts, strict=True):
            if not count:  # its loss is 0 / 0
                continue
            with self._job.casting.active():
                values = self._job.compute(micro_batch.with_arrays(micro_batch.tensors()))
            self._job.mesh.random.select(split=False)
            share = count / batch.total
            if loss_scale is not None:
                check_differentiable(values["loss"])
                (values["loss"] * (share * loss_scale)).backward()
            for key, value in values.items():
                exact = backend().tensors.cast(backend().autograd.detach(value), "float64")
                sums[key] = exact * share + sums.get(key, 0.0)
        return sums

    def _combine(
        self, sums: dict[str, Tensor], pieces: list[Piece]
    ) -> tuple[dict[str, float], float]:
        """The means and the squared gradient norm. What several ranks hold, the first reports."""
        mesh = self._job.mesh
        values = {key: to_numpy(value).item() for key, value in sums.items() if mesh.tp_rank == 0}
        counted = [p for p in pieces if mesh.dp_rank == 0 and (p.weight.split or mesh.tp_rank == 0)]
        squares = to_numpy(squared_norm(piece.gradient for piece in counted)).item()
        reports = exchange([values, squares], mesh.world_group)
        totals: Counter[str] = Counter()
        for theirs, _ in reports:
            totals.update(theirs)
        return dict(totals), sum(theirs for _, theirs in reports)

    def _pieces(self, used: list[list[bool]]) -> list[Piece]:
        def flat(tensor: Tensor) -> Tensor:
            return backend().tensors.view(tensor, 0, [numel(tensor)])

        return [
            Piece(self._weights[id(member)], flat(member), flat(self._reducer.gradient(n, index)))
            for n, bucket in enumerate(self._reducer.buckets)
            for index, member in enumerate(bucket.members)
            if used[n][index]
        ]
