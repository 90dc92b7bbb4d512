"""polymp's optimizers and schedules, as the native ones that a graph compiles."""

from __future__ import annotations

import oneflow as flow
from oneflow.optim import lr_scheduler

from polymp.engine.job import Job
from polymp.interfaces.compiler import NotCompilable
from polymp.optim.optimizers import SGD, AdamW
from polymp.optim.schedules import Schedule
from polymp_oneflow import private
from polymp_oneflow.graph.variables import Variables

# A graph computes the gradient norm only in order to clip. No finite norm reaches this.
_NO_CLIPPING = 1e30
_NEVER = 2**40


def native_optimizer(job: Job, variables: Variables) -> flow.optim.Optimizer:
    """Build OneFlow's optimizer with one parameter group, since it clips each group by itself."""
    settings = job.optimizer
    group = {
        "params": [variables.variable_of(weight.tensor).value for weight in job.weights],
        "clip_grad_max_norm": job.max_grad_norm or _NO_CLIPPING,
        "clip_grad_norm_type": 2.0,
    }
    optimizer: private.ExemptingAdamW | private.ExemptingSGD
    if isinstance(settings, AdamW):
        optimizer = private.ExemptingAdamW(
            [group], settings.lr, settings.betas, settings.eps, settings.weight_decay
        )
    elif isinstance(settings, SGD):
        optimizer = private.ExemptingSGD(
            [group],
            settings.lr,
            momentum=settings.momentum,
            nesterov=settings.nesterov,
            weight_decay=settings.weight_decay,
        )
    else:
        raise NotCompilable(f"A graph has no operator for {type(settings).__name__}.")
    optimizer.exempt = [
        variables.variable_of(weight.tensor).value for weight in job.weights if not weight.decays
    ]
    return optimizer


def native_schedule(schedule: Schedule, optimizer: flow.optim.Optimizer) -> object:
    decay_steps = schedule.total_steps - schedule.warmup_steps
    if schedule.kind == "cosine":  # CosineAnnealingLR would rise again after its end
        main = lr_scheduler.CosineDecayLR(optimizer, decay_steps, schedule.final_factor)
    elif schedule.kind == "linear":
        main = lr_scheduler.LinearLR(optimizer, 1.0, schedule.final_factor, decay_steps)
    elif schedule.kind == "step" and schedule.gamma < 1:
        main = lr_scheduler.StepLR(optimizer, schedule.step_size, schedule.gamma)
    else:
        main = lr_scheduler.ConstantLR(optimizer, 1.0, 1)
    if not schedule.warmup_steps:
        return main
    steps = schedule.warmup_steps
    warmup = lr_scheduler.LinearLR(optimizer, 1 / steps, 1.0, max(steps - 1, 1))
    return lr_scheduler.SequentialLR(optimizer, [warmup, main], [steps], interval_rescaling=True)


def native_scaler(job: Job) -> flow.amp.GradScaler:
    if job.scaler is None:  # fixed at 1, it still skips a step whose gradients are not finite
        return flow.amp.GradScaler(1.0, growth_interval=_NEVER)
    return flow.amp.GradScaler(job.scaler.value, growth_interval=job.scaler.growth_interval)
