"""The factors by which a step's gradients are clipped."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from polymp.distributed.messages import all_gather_json
from polymp.engine.job import Job
from polymp.native.arrays import to_numpy
from polymp.optim.weight_groups import Clipping
from polymp.parallel.gradient_norm import clipping_factor, squared_norm
from polymp.parallel.zero.stage import ParameterShard
from polymp.registry import backend


def gradient_factors(
    job: Job,
    shards: Sequence[ParameterShard],
    norm: float,
    loss_scale: float,
    counts_here: Callable[[ParameterShard], bool],
    clippings: Mapping[int, Clipping],
) -> dict[int, float]:
    """The factor that unscales and clips each weight's gradient, by the weight's `id`.

    `norm` is that of all gradients. `clippings` has the optimizer's own clipping for each weight,
    which follows the trainer's. It is collective if those, or exempt weights, need further norms.
    """
    keys = [id(weight.tensor) for weight in job.weights]
    exempt = job.optimization.exempt_from_clipping()
    by_norm = {key: each for key, each in clippings.items() if each.by != "value"}
    if not by_norm and not (exempt and job.max_grad_norm):
        return dict.fromkeys(keys, clipping_factor(norm, job.max_grad_norm) / loss_scale)

    squares = _squares_by_weight(job, [each for each in shards if counts_here(each)])
    clipped = [key for key in keys if key not in exempt]
    norm = math.sqrt(sum(squares[key] for key in clipped)) / loss_scale
    factor = clipping_factor(norm, job.max_grad_norm) / loss_scale
    factors = dict.fromkeys(keys, 1 / loss_scale) | dict.fromkeys(clipped, factor)
    sharing_a_norm: dict[tuple[Clipping, Hashable], list[int]] = {}
    for key in filter(by_norm.__contains__, clipped):
        alone = key if by_norm[key].by == "own norm" else None
        sharing_a_norm.setdefault((by_norm[key], alone), []).append(key)
    for (clipping, _), members in sharing_a_norm.items():
        norm = math.sqrt(sum(squares[key] for key in members)) * factor + clipping.epsilon
        if norm > clipping.high:
            factors |= dict.fromkeys(members, factor * clipping.high / norm)
    return factors


def _squares_by_weight(job: Job, shards: Sequence[ParameterShard]) -> dict[int, float]:
    """The squared norm of each weight's whole gradient, from the shards that all ranks count."""
    names = {id(weight.tensor): weight.name for weight in job.weights}
    parts = [squared_norm([shard.gradient]) for shard in shards]
    values = to_numpy(backend().kernels.concat(parts, 0)).tolist() if parts else []
    own = {names[id(shard.parameter)]: value for shard, value in zip(shards, values, strict=True)}
    totals: Counter[Any] = Counter()
    for theirs in all_gather_json(own, job.mesh.world_group):
        totals.update(theirs)
    return {key: totals[name] for key, name in names.items()}
