"""Choosing the class that implements a ZeRO stage."""

from __future__ import annotations

from collections.abc import Sequence

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.native.roles import Roles
from polymp.parallel.stages import Stages
from polymp.parallel.summation import summation
from polymp.parallel.zero.local_gradients import LocalGradients
from polymp.parallel.zero.sharded_gradients import ShardedGradients
from polymp.parallel.zero.sharded_weights import ShardedWeights
from polymp.parallel.zero.stage import ZeroStage
from polymp.parallel.zero.whole_gradients import WholeGradients


def zero_stage(
    number: int,
    trainable: Sequence[Tensor],
    roles: Roles,
    stages: Stages,
    group: Collectives,
    fp8_reduce: bool,
    has_user_code: bool,
) -> ZeroStage:
    """The stage for this rank's pipeline stage, over the data ranks of `group`."""
    number = number if group.size > 1 else 0
    sums = summation(group, fp8_reduce, scatter=number > 0)
    own = [weight for weight in trainable if stages.is_own(weight)]
    if number == 3:
        return ShardedWeights(own, roles, stages, sums, has_user_code)
    tied = {id(weight) for weight in own if len(stages.holders(weight)) > 1}
    if group.size == 1 and not tied:
        return LocalGradients(own)
    if number == 2:
        return ShardedGradients(own, tied, sums)
    return WholeGradients(own, tied, sums, shards_updates=number == 1)
