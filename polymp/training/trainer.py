"""The trainer: the front for every engine."""

from __future__ import annotations

import os
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from polymp import registry
from polymp.distributed.mesh import current_mesh
from polymp.engine import saving
from polymp.engine.auto_parallel import AutoParallel
from polymp.engine.batches import CountFunction, GlobalBatch
from polymp.engine.contract import Engine, NotCompilable, Observer, StepOutcome
from polymp.engine.eager import EagerEngine
from polymp.engine.job import Job, LossFunction, master_weights
from polymp.engine.recompute import choose_layers
from polymp.engine.resuming import Checkpoint, Resumption
from polymp.engine.roll_call import check_same_job, roll_call, share_batch
from polymp.errors import (
    NonFiniteError,
    SetupError,
    UnsupportedError,
    check_choice,
    check_integer,
    check_number,
)
from polymp.interfaces.fp8 import ScalingState
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module, Tensor
from polymp.native import patching, walking
from polymp.native.replicas import (
    align_replicas,
    average_buffers,
    checksum,
    floating_buffers,
)
from polymp.numerics.fp8_recipe import FP8
from polymp.numerics.policy import Policy
from polymp.optim.optimizers import SGD, AdamW, Optimizer
from polymp.optim.schedules import Schedule
from polymp.parallel.stages import Stages
from polymp.precision.casting import Casting
from polymp.precision.loss_scale import LossScaler
from polymp.recording.recorder import requested
from polymp.recording.steps import StepRecorder

# As many skips in a row as the default loss scale needs to fall to 1.
_SKIPS_ALLOWED = 16

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class EvalResult:
    """Means over all ranks' batches, whose total weight is `count`."""

    loss: float
    metrics: dict[str, float]
    count: float


@dataclass(frozen=True)
class StepResult(EvalResult):
    """The loss is from before the update, and the norm from before clipping."""

    lr: float
    grad_norm: float
    skipped: bool
    """Whether a gradient was not finite, so that no rank updated anything."""
    loss_scale: float
    """The scale after this step; 1 without loss scaling."""


class Trainer:
    """Trains a native or polymp model. Making one, and each of its methods, is collective.

        trainer = polymp.Trainer(model, loss_fn, optimizer=polymp.AdamW(1e-3), precision="bf16")
        result = trainer.step({"x": x, "y": y})

    Args:
        model: Trained in place, on the mesh's device. Every replica takes data rank 0's weights.
        loss_fn: Takes the model and a batch. Returns the batch's mean loss, or a dict with it under
            "loss" and with scalar metrics under other keys.
        optimizer: `AdamW` (the default) or `SGD`.
        schedule: A factor on the optimizer's rate; constant by default.
        precision: "fp32", "bf16", "fp16", or "fp8", which is bf16 with FP8 linears.
        fp8: The recipe for "fp8".
        fp8_reduce: As for `FusedAllReduceBuffer`, in any precision. It needs the eager engine.
        keep_fp32: As for `PrecisionWrapper`.
        emulate: As for `PrecisionWrapper`.
        loss_scale: Whether to scale the loss, or the scaler to use. By default only fp16 does.
        micro_batch_size: Accumulate gradients over passes of at most this many rows a rank.
        count_fn: A batch's weight in the mean, such as its number of labelled tokens. It sees
            slices of what was passed to `step`. By default, the number of rows.
        max_grad_norm: Clip gradients to this global norm.
        zero: The ZeRO stage. Over the data ranks, 1 shards the optimizer's state, 2 the gradients
            too, and 3 the weights too. Under stage 3 or pipeline parallel, the model's own
            parameters are no longer whole: read them through `state_dict`.
        recompute: Layers whose activations the backward pass computes again, by name pattern,
            class or identity. True takes them from the model's `recompute_layers()`.
        auto_parallel: True or an `AutoParallel`, for OneFlow's graph.
        engine: "graph" or "eager". By default a graph, if the backend has one and the model
            compiles.
    """

    def __init__(
        self,
        model: Module,
        loss_fn: LossFunction,
        *,
        optimizer: Optimizer | None = None,
        schedule: Schedule | None = None,
        precision: str = "fp32",
        fp8: FP8 | None = None,
        fp8_reduce: bool = False,
        keep_fp32: LayerChoice | Iterable[LayerChoice] = (),
        emulate: bool | None = None,
        loss_scale: bool | LossScaler | None = None,
        micro_batch_size: int | None = None,
        count_fn: CountFunction | None = None,
        max_grad_norm: float | None = None,
        zero: int = 0,
        recompute: bool | LayerChoice | Iterable[LayerChoice] = False,
        auto_parallel: bool | AutoParallel = False,
        engine: Literal["graph", "eager"] | None = None,
    ) -> None:
        walking.check_module(model)
        _check_type("loss_fn", loss_fn, Callable, "a function of the model and a batch")
        _check_type("count_fn", count_fn, Callable | None, "a function of a batch")
        _check_type("optimizer", optimizer, AdamW | SGD | None, "polymp.AdamW() or polymp.SGD()")
        _check_type("schedule", schedule, Schedule | None, "a polymp.Schedule")
        _check_type("loss_scale", loss_scale, bool | LossScaler | None, "a bool or a LossScaler")
        _check_type(
            "auto_parallel", auto_parallel, bool | AutoParallel, "a bool or an AutoParallel"
        )
        check_integer("zero", zero, 0)
        check_choice("zero", zero, range(4))
        check_choice("engine", engine, ("graph", "eager", None))
        if micro_batch_size is not None:
            check_integer("micro_batch_size", micro_batch_size)
        if max_grad_norm is not None:
            check_number("max_grad_norm", max_grad_norm, bounds="()")
        mesh = current_mesh()
        for feature, is_needed in (
            ("zero", zero),
            ("recompute", recompute),
            ("all_reduce", mesh.dp_size > 1),
        ):
            if is_needed:
                registry.require(feature, mesh.device)
        if auto_parallel:
            registry.require("auto_parallel", mesh.device)
            check_choice("With auto_parallel, engine", engine or "graph", ["graph"])
            engine = "graph"
        if fp8_reduce:
            reason = registry.require("fp8_reduce", mesh.device).reason
            if engine == "graph":
                raise UnsupportedError(f"fp8_reduce does not go with a graph. {reason}")
            engine = "eager"
        if engine == "graph":
            registry.require("graph", mesh.device)
        optimizer = optimizer or AdamW()
        policy = Policy.resolve(precision, emulate, mesh.device)
        walking.move_(model, mesh.device)
        if not isinstance(loss_scale, LossScaler):
            wanted = precision == "fp16" if loss_scale is None else loss_scale
            loss_scale = LossScaler() if wanted else None
        self._job = Job(
            model=model,
            loss_fn=loss_fn,
            mesh=mesh,
            casting=Casting(model, policy, keep_fp32, recipe=fp8, fresh_records=True),
            stages=Stages(model, mesh),
            zero=zero,
            fp8_reduce=fp8_reduce,
            recompute=choose_layers(model, recompute),
            auto_parallel=AutoParallel() if auto_parallel is True else auto_parallel or None,
            weights=master_weights(model, optimizer),
            optimizer=optimizer,
            schedule=schedule or Schedule(),
            scaler=loss_scale,
            max_grad_norm=max_grad_norm,
            micro_batch_size=micro_batch_size,
        )
        check_same_job(self._job, precision, fp8, engine)
        self.model = model
        self._precision, self._count_fn = precision, count_fn
        self._progress = saving.Progress()
        self._loaded: Resumption | None = None
        """Kept until the first update, in case another engine has to take over."""
        self._buffers_may_differ = True
        self.scaling_state: ScalingState = registry.backend().scaling_state()
        """The FP8 records, if there are any. The trainer updates it."""
        if policy.fp8:
            self.scaling_state.register(model)
        trace = requested()
        self._recorder = trace and StepRecorder(self._job, self.scaling_state, precision, trace)
        align_replicas(model, mesh)
        mesh.random.seed_stage(mesh.pp_rank)
        has_graph = registry.capability("graph", mesh.device).support != "unsupported"
        self._may_turn_eager = engine is None
        self._engine: Engine = (
            pkgutil.resolve_name(str(registry.selected().graph_engine))(self._job)
            if has_graph and engine != "eager"
            else EagerEngine(self._job)
        )

    @property
    def steps(self) -> int:
        """The steps taken, skipped ones included."""
        return self._progress.step

    def step(self, batch: Any) -> StepResult:
        """Train on this rank's share of a batch: NumPy arrays or native tensors, in containers."""
        job = self._job
        shared = self._share(f"step {self.steps + 1}", batch)
        self._buffers_may_differ = True
        lr = job.optimizer.lr * job.schedule.factor(self._progress.updates)
        scale = job.scaler.value if job.scaler else 1.0

        def run(observer: Observer | None = None) -> StepOutcome:
            return self._on_engine(lambda engine: engine.step(shared, lr, scale, observer))

        if self._recorder:
            outcome = self._recorder.record(self.steps + 1, shared, lambda: self._engine, run)
        else:
            outcome = run()
        self._record(outcome.updated)
        return StepResult(
            *_means(outcome, shared),
            lr=lr,
            grad_norm=outcome.grad_norm,
            skipped=not outcome.updated,
            loss_scale=job.scaler.value if job.scaler else 1.0,
        )

    def evaluate(self, batch: Any) -> EvalResult:
        """The loss in evaluation mode, with the current weights and the training precision."""
        shared = self._share(f"an evaluation after step {self.steps}", batch)
        with patching.evaluating(self.model):
            outcome = self._on_engine(lambda engine: engine.evaluate(shared))
        return EvalResult(*_means(outcome, shared))

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the whole model's fp32 weights and its buffers, on every rank."""
        roll_call(self._job.mesh, f"state_dict() after step {self.steps}")
        self._sync_buffers()
        return self._engine.state_dict()

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        overwrite: bool = False,
        extra: Mapping[str, Any] | None = None,
    ) -> Path:
        """Write a checkpoint that any backend and layout can resume, and return its path.

        Args:
            folder: The run's folder, which every rank must see. It gets one for this step.
            keep: How many of the latest checkpoints stay; None for all.
            overwrite: Replace a checkpoint of this very step. A later one is always an error.
            extra: Anything that JSON can hold, such as the position of a data loader.
        """
        run = Path(folder).expanduser()
        if keep is not None:
            check_integer("keep", keep)
        roll_call(self._job.mesh, f"save({run}) after step {self.steps}")
        self._sync_buffers()
        state = self._job, self._engine, self.scaling_state, self._progress
        return saving.save(*state, run, keep, overwrite, extra or {})

    def load(self, folder: str | os.PathLike[str]) -> Checkpoint:
        """Go on from a checkpoint, or a run's latest. After an error nothing has changed.

        The settings, such as the rate and the schedule, remain this trainer's own.
        """
        path = Path(folder).expanduser()
        roll_call(self._job.mesh, f"load({path})")
        resumption = Resumption(self._job, self.scaling_state, path)
        self._on_engine(resumption.apply)
        self._loaded = resumption if self._engine.name == "graph" else None
        self._progress, self._buffers_may_differ = resumption.progress, False
        return resumption.checkpoint

    def plan(self) -> dict[str, Any]:
        """What the trainer is really doing. Sizes are this rank's, and complete after a step."""
        job, held = self._job, self._engine.bytes_held()
        in_use = {
            self._precision: job.casting.policy.is_half,
            "graph": self._engine.name == "graph",
            "tensor_parallel": job.mesh.tp_size > 1,
            "pipeline": job.mesh.pp_size > 1,
            "zero": job.zero > 0,
            "fp8_reduce": job.fp8_reduce and job.mesh.dp_size > 1,
            "recompute": bool(job.recompute),
            "auto_parallel": job.auto_parallel is not None,
        }
        support = {
            feature: registry.capability(feature, job.mesh.device).support
            for feature, used in in_use.items()
            if used
        }
        if job.casting.policy.is_half:  # `emulate` may have overruled the table
            support[self._precision] = (
                "emulated" if job.casting.policy.products_emulated else "native"
            )
        return {
            "backend": registry.backend().name,
            "engine": self._engine.name,
            "precision": self._precision,
            "emulated": job.casting.policy.products_emulated,
            "dp": job.mesh.dp_size,
            "tp": job.mesh.tp_size,
            "sequence_parallel": job.mesh.sequence_parallel,
            "pp": job.mesh.pp_size,
            "zero": job.zero,
            "transport": job.mesh.world_group.transport,
            "stage_layers": job.stages.own_layers if job.mesh.pp_size > 1 else [],
            "recompute": list(job.recompute),
            "fp8_layers": len(job.casting.fp8.layers) if job.casting.fp8 else 0,
            "support": support,
            "weight_bytes": held.weights,
            "gradient_bytes": held.gradients,
            "optimizer_bytes": held.optimizer,
        }

    def _share(self, action: str, batch: Any) -> GlobalBatch:
        job = self._job
        compares = self._buffers_may_differ and job.mesh.dp_size > 1
        buffers = checksum(floating_buffers(self.model)) if compares else None
        shared = share_batch(job.mesh, action, batch, job.micro_batch_size, self._count_fn, buffers)
        self._buffers_may_differ &= not shared.buffers_are_equal
        self._sync_buffers()
        return shared

    def _sync_buffers(self) -> None:
        if self._buffers_may_differ and self._job.mesh.dp_size > 1:
            average_buffers(floating_buffers(self.model), self._job.mesh.dp_group)
        self._buffers_may_differ = False

    def _on_engine(self, run: Callable[[Engine], _Result]) -> _Result:
        try:
            return run(self._engine)
        except NotCompilable as refusal:
            if not self._may_turn_eager:
                message = f'{refusal} Trainer(engine="eager") runs the model without a graph.'
                raise SetupError(message) from refusal.__cause__
            reason = str(refusal)
        graph, self._engine = self._engine, EagerEngine(self._job)
        try:
            if self._loaded:
                self._loaded.apply(self._engine)
            outcome = run(self._engine)
        except Exception:
            # Then the fault was not the graph's. It stays, unless weights were sharded meanwhile.
            if self._job.zero < 3 and self._job.mesh.pp_size == 1:
                self._engine = graph
            raise
        warnings.warn(f"{reason} The trainer runs eagerly.", stacklevel=3)
        return outcome

    def _record(self, updated: bool) -> None:
        progress = self._progress
        progress.step += 1
        progress.updates += updated
        progress.skips_in_a_row = 0 if updated else progress.skips_in_a_row + 1
        if updated:
            self._may_turn_eager, self._loaded = False, None
        self.scaling_state.update(skipped=not updated)
        if self._job.scaler:
            self._job.scaler.update(updated)
        elif progress.skips_in_a_row > _SKIPS_ALLOWED:
            raise NonFiniteError(
                f"The last {progress.skips_in_a_row} steps were skipped: the loss itself is not "
                "finite, or its gradient is not. Check the data and the learning rate."
            )


def _means(outcome: StepOutcome, batch: GlobalBatch) -> tuple[float, dict[str, float], float]:
    metrics = dict(outcome.values)
    return metrics.pop("loss"), metrics, batch.total


def _check_type(setting: str, value: object, allowed: Any, wanted: str) -> None:
    if not isinstance(value, allowed):
        raise SetupError(f"{setting} is a {type(value).__name__}; it must be {wanted}.")
