"""Proving, before a trainer's first step, that a split model computes what the whole one would."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn, cast

from polymp.distributed.messages import all_gather_json
from polymp.engine.batches import Batch, GlobalBatch
from polymp.engine.contract import Engine
from polymp.engine.job import Job
from polymp.errors import CollectiveError, SetupError
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.patching import Patches, substituted
from polymp.numerics.policy import precision_context
from polymp.ops._indices import DeferredIndexChecks
from polymp.parallel.pipeline import MicroBatch, Pipeline
from polymp.parallel.plan_check import check_plan, is_planned
from polymp.parallel.trials import Samples, first_difference, sampled, trial
from polymp.registry import backend


class _NotTheLastStage(BaseException):
    """Leaves `loss_fn`, whose rest may need the last stage's weights."""


def check_split(job: Job, engine: Engine, batch: GlobalBatch) -> None:
    """Refuse a model that tensor or pipeline parallel changes. It is collective."""
    if any(map(is_planned, walking.distinct_layers(job.model))):
        run = functools.partial(_sample_losses, job, engine, batch)
        check_plan(job.model, run, job.mesh.world_group)
    if job.mesh.pp_size > 1 and job.runs_user_code:
        with engine.reading_weights() as read, trial(job.model, job.loss_fn):
            _check_stages(job, functools.partial(_one_pass, job, read, batch.micro_batches[0]))


def _sample_losses(job: Job, engine: Engine, batch: GlobalBatch, samples: Samples) -> None:
    def end_early(patches: Patches) -> None:
        if job.mesh.pp_rank < job.mesh.pp_size - 1:
            patches.wrap(job.model, _leave_after)

    def compute(model: Module, rows: Any) -> None:
        with contextlib.suppress(_NotTheLastStage), Patches(model, end_early):
            samples.extend(sampled("the loss", job.compute(rows)["loss"]))

    with trial(job.model, job.loss_fn):
        engine.predict(compute, batch)


def _leave_after(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NoReturn:
    forward(*args, **kwargs)
    raise _NotTheLastStage


def _check_stages(job: Job, run: Callable[[bool], Samples]) -> None:
    world, expected = job.mesh.world_group, None
    try:
        with trial(job.model, job.loss_fn):
            expected = run(False)
    except CollectiveError:
        raise
    except Exception:  # the model has only stages, or the step will report its own fault
        pass
    if any(all_gather_json(expected is None, world)) or expected is None:
        return
    with trial(job.model, job.loss_fn):
        differing = all_gather_json(first_difference(run(True), expected), world)
    if name := next(filter(None, differing), None):
        run(False)  # so that a model which draws random numbers draws other ones
        if not any(all_gather_json(first_difference(run(False), expected), world)):
            raise SetupError(
                f"Pipeline parallel changes {name}. In their order, the stages' layers must do all "
                "that forward does, and only what a stage returns reaches the next one or the "
                "loss. For a penalty on the weights, use the optimizer's weight_decay."
            )


def _one_pass(job: Job, read: Callable[[Tensor], Tensor], batch: Batch, staged: bool) -> Samples:
    """The output and the loss: on the last stage, or else on every stage by the model's `forward`.

    That fetches each weight when it is read, so no rank needs room for the whole model.
    """
    stages, samples = job.stages, Samples()
    pipeline = Pipeline(job.model, stages, job.mesh.pp_group, job.loss_fn)

    def fetch(slot: walking.Slot, _: object = None) -> Tensor:
        value = backend().tensors.clone(read(slot.tensor))  # `forward` may write to it
        return value if staged else stages.from_holder(slot, value)

    def fetch_parameters(patches: Patches) -> None:
        for slot in walking.parameter_slots(job.model):
            patches.convert_parameters(slot.owner, functools.partial(fetch, slot), True, [slot.key])

    def note_output(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        samples.extend(sampled("the model's output", output))
        return output

    def compute() -> Tensor:
        loss = job.compute(batch.with_arrays(batch.tensors()))["loss"]
        samples.extend(sampled("the loss", loss))
        return loss

    features = fetch_parameters, *[pipeline.patch] * staged, job.casting.patch
    with (
        substituted((s, fetch(s)) for s in walking.slots(job.model) if not s.is_parameter),
        Patches(job.model, *features, lambda patches: patches.wrap(job.model, note_output)),
        precision_context(job.casting.policy),
        DeferredIndexChecks(always=True).collecting(),  # a bad id must not stop one rank alone
    ):
        if staged:
            pipeline.evaluate([MicroBatch(compute, cast(Any, None))])
        else:
            compute()
    return samples
