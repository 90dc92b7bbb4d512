"""The trainer: the public front of every engine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import failing_together
from polymp.engine import prediction, saving
from polymp.engine.auto_parallel import AutoParallel
from polymp.engine.batches import CountFunction
from polymp.engine.job import Job, LossFunction
from polymp.engine.master_weights import master_weights
from polymp.engine.rank_sync import RankSync, check_same_job
from polymp.engine.resuming import Checkpoint
from polymp.errors import check_integer
from polymp.interfaces.fp8 import ScalingState
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module, Tensor
from polymp.native import deferring, patching, walking
from polymp.native.replicas import align_parameters, check_parallel_layers
from polymp.numerics.fp8_recipe import FP8
from polymp.numerics.keyed_dropout import KeyedDropout
from polymp.numerics.policy import Policy
from polymp.optim.optimization import Optimization
from polymp.optim.schedules import Schedule
from polymp.parallel.plan_check import skip_first_call_check
from polymp.parallel.stages import Stages
from polymp.parallel.transformers import split_by_own_plan
from polymp.precision.loss_scale import LossScaler
from polymp.training import filling, plan, settings
from polymp.training.layer_settings import LayerSettings
from polymp.training.model_changes import ModelChangeHandler
from polymp.training.results import EvalResult, StepResult, means
from polymp.training.stepping import Stepper
from polymp.training.whole_model import whole_copy


class Trainer:
    """Trains a native or polymp model. Making one, and each of its methods, is collective.

    Args:
        model: Trained in place, on the mesh's device. Every replica takes data rank 0's weights.
            Between calls, every rank may freeze or unfreeze weights, and replace or add layers.
        loss_fn: Takes the model and a batch. Returns the batch's mean loss, or a dict with it under
            "loss" and with scalar metrics under other keys.
        optimizer: `AdamW` (the default), `SGD`, or the framework's own optimizer over the model's
            parameters. Step its own scheduler after `step`, as in a plain loop.
        schedule: A `Schedule`, or a function from the number of updates so far to a factor on the
            optimizer's rates.
        precision: "fp32", "bf16", "fp16", or "fp8", which is bf16 with FP8 linears.
        fp8: The recipe for "fp8".
        fp8_reduce: As for `FusedAllReduceBuffer`, in any precision. It needs the eager engine.
        keep_fp32: As for `PrecisionWrapper`.
        emulate: As for `PrecisionWrapper`.
        cast_inputs: As for `PrecisionWrapper`.
        loss_scale: Whether to scale the loss, or the scaler to use. By default only fp16 does.
        micro_batch_size: Accumulate gradients over passes of at most this many rows a rank.
        count_fn: A batch's weight in the mean, such as its number of labelled tokens. It sees
            slices of what was passed to `step`. By default the number of rows, or for
            `models.next_token_loss` of targets.
        max_grad_norm: Clip gradients to this global norm.
        zero: The ZeRO stage. Over the data ranks, 1 shards the optimizer's state, 2 the gradients
            too, and 3 the weights too. Under stage 3 or pipeline parallel, the model's own
            parameters are no longer whole: use `predict`, `state_dict` or `whole_model`.
        recompute: Layers whose activations the backward pass computes again, by name pattern,
            class or identity. True means the model's blocks.
        auto_parallel: True or an `AutoParallel`, for OneFlow's graph.
        engine: "graph" or "eager". By default a graph, if the backend has one and the model
            compiles.
        compile: True compiles the model's repeated blocks, and refuses one that cannot be
            compiled; layers may also be named, as for `recompute`. "auto" compiles only where
            that is known to pay, and runs eagerly what it cannot. On OneFlow, True means the graph.
        replay: Whether to replay the whole step as a CUDA graph, which needs one rank on a card.
            True promises that the Python of the model and of `loss_fn` may be skipped. By default
            only polymp's own models and losses are replayed, and only with `compile=True` or
            named layers.
        same_dropout: Draw masks that depend only on the seed, the step, the call and the place in
            the whole batch, so that every backend and layout gives the same losses.

    Raises:
        SetupError: An argument is wrong, the backend cannot do what it asks for, or the ranks
            differ in their arguments or their models.

    Example:
        >>> def loss_fn(model, batch):
        ...     return ops.mse_loss(model(batch["x"]), batch["y"])
        >>> trainer = polymp.Trainer(nn.Linear(2, 1), loss_fn, optimizer=polymp.SGD(0.1))
        >>> batch = {"x": np.ones((4, 2)), "y": np.full((4, 1), 3.0)}
        >>> trainer.step(batch).loss > trainer.evaluate(batch).loss
        True
    """

    seen_by_traces = ("steps",)  # a loss may follow it, as when it anneals a weight

    def __init__(
        self,
        model: Module,
        loss_fn: LossFunction,
        *,
        optimizer: Any = None,
        schedule: Schedule | Callable[[int], float] | None = None,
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
        recompute: settings.LayerSetting = False,
        auto_parallel: bool | AutoParallel = False,
        engine: Literal["graph", "eager"] | None = None,
        compile: settings.LayerSetting = False,
        replay: bool | None = None,
        cast_inputs: bool = True,
        same_dropout: bool = False,
    ) -> None:
        walking.check_module(model)
        walking.check_whole(model, "Give a new Trainer the first one's whole_model().")
        settings.check_types(loss_fn=loss_fn, count_fn=count_fn, loss_scale=loss_scale)
        settings.check_types(auto_parallel=auto_parallel)
        settings.check_types(compile=compile, replay=replay, same_dropout=same_dropout)
        settings.check_ranges(zero, micro_batch_size, max_grad_norm)
        mesh = current_mesh()
        device = mesh.device
        settings.require_features(
            device, zero=zero, recompute=recompute, all_reduce=mesh.dp_size > 1
        )
        required = settings.required_engine(
            engine, compile, bool(auto_parallel), fp8_reduce, device
        )
        if same_dropout:
            compile = settings.compile_with_same_dropout(compile, replay, device)
        policy = Policy.resolve(precision, emulate, device)
        deferring.move_filled_(model, device)
        split_by_own_plan(model, mesh)
        skip_first_call_check(model)  # the first step makes it, and compares the loss too
        optimization = Optimization(model, optimizer, schedule, mesh, zero)
        required = required or ("eager" if optimization.needs_eager() else None)
        by_layer = LayerSettings(policy, keep_fp32, fp8, cast_inputs, recompute, compile, replay)
        job = Job(
            model=model,
            loss_fn=loss_fn,
            mesh=mesh,
            precision=precision,
            **by_layer.job_fields(model, zero, mesh),
            stages=(stages := Stages(model, mesh)),
            zero=zero,
            fp8_reduce=fp8_reduce,
            auto_parallel=AutoParallel() if auto_parallel is True else auto_parallel or None,
            weights=master_weights(model, stages.shapes),
            optimization=optimization,
            scaler=settings.loss_scaler(loss_scale, precision),
            max_grad_norm=max_grad_norm,
            micro_batch_size=micro_batch_size,
            dropout=KeyedDropout(is_strict=same_dropout),
        )
        check_same_job(job, fp8, required)
        check_parallel_layers(model, mesh)
        is_eager = required == "eager" or not settings.has_graph(device)
        filled = filling.fill_(job, may_shard=is_eager)
        align_parameters(
            [s for s in walking.parameter_slots(model) if id(s.tensor) not in filled], mesh
        )
        mesh.random.seed_stage(mesh.pp_rank)
        self.model, self._changes = model, ModelChangeHandler(job, by_layer, required)
        self._engines, self._stepper = self._changes.engines, Stepper(self._changes)
        with self._changes.running():
            self._frozen_at_start = saving.frozen_checksums(job, self._engines.current)
        self._ranks = RankSync(job, count_fn or getattr(loss_fn, "count_fn", None), self._changes)

    @property
    def steps(self) -> int:
        """The steps taken, skipped ones included."""
        return self._stepper.progress.step

    @property
    def scaling_state(self) -> ScalingState:
        """The FP8 records, if there are any. The trainer updates it."""
        return self._changes.scaling

    def step(self, batch: Any) -> StepResult:
        """Train on this rank's share of a batch, and update the weights once.

        Args:
            batch: NumPy arrays or native tensors with one leading dimension, in any nesting of
                dicts, tuples and dataclasses. Tensor and pipeline peers pass the same one. Some
                data ranks' arrays may have no rows.

        Raises:
            SetupError: The batch, an id in it or what `loss_fn` returns is wrong, a layer that
                had to be compiled cannot be, or the model has changed in a way that the ranks do
                not share or the layout cannot follow. No weight or buffer has changed.
            NonFiniteError: The gradients stay infinite or NaN, step after step.
            CollectiveError: Another rank has ended, or is making another call.
            PolympError: An error has cut an earlier update short, and no `load` has followed.
        """
        with self._changes.running():
            whole = self._ranks.announce_batch(f"step {self.steps + 1}", batch)
            self._ranks.check_fully_updated()
            self._ranks.buffers_may_differ = True
            return self._stepper.step(replace(whole, step=self.steps + 1))

    def evaluate(self, batch: Any) -> EvalResult:
        """Find a batch's loss in evaluation mode, with the training precision.

        It takes a batch and raises errors as `step` does, and changes no weight.
        """
        with self._changes.running():
            whole = self._ranks.announce_batch(f"an evaluation after step {self.steps}", batch)
            with patching.evaluating(self.model):
                outcome = self._stepper.evaluate(replace(whole, step=self.steps))
        return EvalResult(*means(outcome, whole))

    def predict(self, function: prediction.PredictFunction, batch: Any) -> Any:
        """Run the model on this rank's batch in evaluation mode, with the training precision.

        Args:
            function: Takes the model and a batch, as `loss_fn` does. Under ZeRO 3 it must call the
                same layers on every rank, so generate text with `whole_model` instead.
            batch: As for `step`. With `micro_batch_size`, the results are joined by rows.

        Returns:
            What `function` returns for this rank's rows, without gradients, and with half
            precision as float32. Tensor and pipeline peers get the same.

        Raises:
            SetupError: The batch is wrong, or the micro-batches' results cannot be joined.

        Example:
            >>> trainer = polymp.Trainer(nn.Linear(2, 3), lambda model, x: ops.mean(model(x)))
            >>> tuple(trainer.predict(lambda model, x: model(x), np.ones((4, 2))).shape)
            (4, 3)
        """
        settings.check_types(function=function)
        with self._changes.running():
            action = f"a prediction after step {self.steps}"
            whole = self._ranks.announce_batch(action, batch, by_rows=True)
            with patching.evaluating(self.model):
                results = self._stepper.predict(function, replace(whole, step=self.steps))
        with failing_together(self._changes.job.mesh.world_group):
            return prediction.joined(results, whole)

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the whole model's fp32 weights and its buffers, on every rank."""
        with self._changes.running():
            self._ranks.announce(f"state_dict() after step {self.steps}")
            self._ranks.average_buffers()
            return self._engines.current.state_dict()

    def whole_model(self) -> Any:
        """Return a copy of the model with whole fp32 weights, on every rank and under any layout.

        The copy needs no other rank, so one rank alone can call its `save_pretrained` or
        `generate`. Training can go on, and does not change it.

        Example:
            >>> trainer = polymp.Trainer(nn.Linear(2, 3), lambda m, x: ops.mean(m(x)), zero=3)
            >>> tuple(trainer.whole_model().weight.shape)
            (3, 2)
        """
        state = self.state_dict()
        with self._changes.running():
            return whole_copy(self.model, state, self._changes.job.mesh)

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = None,
        overwrite: bool = False,
        extra: Mapping[str, Any] | None = None,
        include_frozen: bool = True,
    ) -> Path:
        """Write a checkpoint that any backend and layout can resume, and return its path.

        Args:
            folder: The run's folder, which every rank must see. It gets a subfolder for this step.
            keep: Make this a periodic checkpoint, and delete the periodic ones that are not among
                the `keep` latest. A checkpoint that was saved without it is never deleted.
            overwrite: Replace a checkpoint of this very step. A later one is always an error.
            extra: Numbers and strings in dicts, lists and tuples, such as a scheduler's state.
            include_frozen: False leaves out the parameters that have neither trained nor changed,
                as under LoRA. `load` then checks that the model already has the same values.

        Raises:
            SetupError: The folder holds this step or a later one, or a checkpoint cannot hold
                `extra` or the state of the framework's own optimizer.
            CheckpointError: Writing failed. Earlier checkpoints are whole.

        Example:
            >>> trainer = polymp.Trainer(nn.Linear(2, 1), lambda model, x: ops.mean(model(x)))
            >>> _ = trainer.step(np.ones((4, 2)))
            >>> trainer.save("run", extra={"epoch": 1}).name
            'step-00000001'
            >>> trainer.load("run").extra
            {'epoch': 1}
        """
        run = Path(folder).expanduser()
        if keep is not None:
            check_integer("keep", keep)
        with self._changes.running():
            self._ranks.announce(f"save({run}) after step {self.steps}")
            self._ranks.check_fully_updated()
            self._ranks.average_buffers()
            job, progress = self._changes.job, self._stepper.progress
            state = job, self._engines.current, self.scaling_state, progress
            omissible = {} if include_frozen else self._frozen_at_start
            return saving.save(*state, run, keep, overwrite, extra or {}, omissible)

    def load(self, folder: str | os.PathLike[str]) -> Checkpoint:
        """Go on from a checkpoint. The settings, such as the rate, remain this trainer's own.

        Only what a scheduler has changed in the framework's own optimizer is restored too.

        Args:
            folder: One checkpoint, or a run's folder, whose latest checkpoint is taken.

        Raises:
            SetupError: There is no checkpoint, it is damaged, or it does not fit the model or the
                optimizer. Nothing has changed.
        """
        path = Path(folder).expanduser()
        with self._changes.running():
            self._ranks.announce(f"load({path})", compare_values=False)
            resumption = self._changes.load(path)
        self._stepper.progress, self._ranks.buffers_may_differ = resumption.progress, False
        return resumption.checkpoint

    def plan(self) -> dict[str, Any]:
        """Say what the trainer really does: its engine, layout, layers and memory.

        It is this rank's view, is complete after the first step, and is not collective.
        """
        return plan.describe(self._changes.job, self._engines.current)
