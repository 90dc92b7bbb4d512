"""polymp's optimizers, as the update operators of a compiled job.

OneFlow would clip each parameter group by itself, fix the rates when it compiles, and keep one step
count for all weights. So it is given one plain group, and each weight's operator is then edited:
its constant settings are written into it, and the others come from Python in each step.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import oneflow as flow

from polymp.engine.job import Job
from polymp.interfaces.compiler import NotCompilable
from polymp.optim.optimizers import SGD, AdamW
from polymp.optim.weight_groups import WeightGroup
from polymp_oneflow.graph.job_editor import UPDATE_COUNT, JobEditor
from polymp_oneflow.graph.variables import Variable, Variables

STEP_NUMBERS = "polymp-StepNumbers"

# A graph computes the gradient norm only in order to clip. No finite norm reaches this.
_NO_CLIPPING = 1e30
_NEVER = 2**40
_FED_INPUTS = ("learning_rate", "bias_correction1", "bias_correction2")


def check_optimizer(job: Job) -> None:
    """Raise `NotCompilable` if a graph cannot take this step's update."""
    if reason := job.optimization.needs_eager():
        raise NotCompilable(reason)
    for group in job.optimization.groups:
        if not isinstance(group.algorithm, AdamW | SGD):
            raise NotCompilable(f"A graph has no operator for {type(group.algorithm).__name__}.")
        if group.clipping or not group.is_clipped:
            raise NotCompilable("A graph clips only by the trainer's max_grad_norm.")


def native_optimizer(job: Job, variables: Variables) -> flow.optim.Optimizer:
    """Build the optimizer from which OneFlow generates the operators that `Updates` edits."""
    group = {
        "params": list(variables.holder.parameters()),
        "clip_grad_max_norm": job.max_grad_norm or _NO_CLIPPING,
        "clip_grad_norm_type": 2.0,
    }
    if isinstance(job.optimization.algorithm, AdamW):
        return flow.optim.AdamW([group])
    return flow.optim.SGD([group], momentum=0.9 if job.optimization.moments else 0.0)


def native_scaler(job: Job) -> flow.amp.GradScaler:
    if job.scaler is None:  # fixed at 1, it still skips a step whose gradients are not finite
        return flow.amp.GradScaler(1.0, growth_interval=_NEVER)
    return flow.amp.GradScaler(job.scaler.value, growth_interval=job.scaler.growth_interval)


@dataclass(frozen=True)
class _Cohort:
    """Weights of one group that have had equally many updates, and so need the same numbers."""

    group: int
    members: list[Variable]


class Updates:
    """One graph's update operators. Making it edits the job.

    `counts` says how often each variable has been updated.
    """

    def __init__(
        self, job: Job, variables: Variables, editor: JobEditor, counts: Mapping[Variable, int]
    ) -> None:
        self._optimization = job.optimization
        groups = job.optimization.groups
        group_of = {id(p): index for index, group in enumerate(groups) for p in group.parameters}
        operators: dict[Variable, Any] = {}
        members: dict[tuple[int, int], list[Variable]] = {}
        for variable in variables:
            if not (operator := editor.operators.get(f"{variable.name}_optimizer")):
                continue  # it is frozen, or this graph's loss does not depend on it
            operators[variable], index = operator.user_conf, group_of.get(id(variable.tensor))
            if index is None:
                _disable(operator.user_conf)
            else:
                _configure(operator.user_conf, groups[index])
                members.setdefault((index, counts.get(variable, 0)), []).append(variable)
        self._cohorts = [_Cohort(index, found) for (index, _), found in members.items()]
        self.variables = [variable for cohort in self._cohorts for variable in cohort.members]
        """Those that a step of this graph updates."""
        self._connect(editor, operators)

    def fit(self, counts: Mapping[Variable, int]) -> bool:
        """Whether the cohorts still hold. Another graph or a checkpoint may have divided one."""
        return not isinstance(self._optimization.algorithm, AdamW) or all(
            len({counts.get(variable, 0) for variable in cohort.members}) == 1
            for cohort in self._cohorts
        )

    def step_numbers(self, counts: Mapping[Variable, int]) -> list[float]:
        """Return the values of `STEP_NUMBERS` for this step: each cohort's `_FED_INPUTS`."""
        numbers, shared_count = [], self._optimization.shared_count
        for cohort in self._cohorts:
            group = self._optimization.groups[cohort.group]
            betas = group.algorithm.betas if isinstance(group.algorithm, AdamW) else (0, 0)
            step = 1 + (counts.get(cohort.members[0], 0) if shared_count is None else shared_count)
            # The kernel averages with float32 betas, and the correction must be for those.
            numbers += [group.lr, *(1 - float(np.float32(beta)) ** step for beta in betas)]
        return numbers

    def _connect(self, editor: JobEditor, operators: Mapping[Variable, Any]) -> None:
        neighbour, width = editor.operators[UPDATE_COUNT], len(_FED_INPUTS)
        if not self._cohorts:
            return
        numbers = editor.add_variable(neighbour, STEP_NUMBERS, [len(self._cohorts) * width])
        for row, cohort in enumerate(self._cohorts):
            for column, name in enumerate(_FED_INPUTS):
                if name in operators[cohort.members[0]].input:
                    blob = editor.element(neighbour, numbers, row * width + column)
                    for variable in cohort.members:
                        operators[variable].input[name].s[:] = [blob]


def _configure(operator: Any, group: WeightGroup) -> None:
    algorithm, settings = group.algorithm, {"l1": group.l1, "l2": group.l2}
    if isinstance(algorithm, AdamW):
        settings["beta1"], settings["beta2"] = algorithm.betas
        settings |= {"epsilon": algorithm.eps, "weight_decay": group.weight_decay}
    elif isinstance(algorithm, SGD):
        settings["l2"] += group.weight_decay
        if "momentum" in operator.input:
            settings["beta"] = algorithm.momentum
            operator.attr["nesterov"].at_bool = algorithm.nesterov
    for name, value in settings.items():
        operator.attr[name].at_float = value


def _disable(operator: Any) -> None:
    """Keep a weight that is in no group, and its moments, as they are."""
    operator.attr["learning_rate_scale"].at_float = 0
    for name in ("beta1", "beta2", "beta", "dampening"):
        if name in operator.attr:
            operator.attr[name].at_float = 1
