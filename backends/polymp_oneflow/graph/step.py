"""The graph of one training or evaluation step, for one shape of batch."""

from __future__ import annotations

import functools
import re
import traceback

import oneflow as flow
from oneflow.nn.graph import GraphModule

from polymp.engine.auto_parallel import AutoParallel
from polymp.engine.batches import Batch
from polymp.engine.job import Job, check_differentiable
from polymp.errors import PolympError, SetupError
from polymp.interfaces.compiler import NotCompilable
from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.native.patching import Patches
from polymp.numerics.keyed_dropout import OTHER_DRAWS
from polymp.ops._indices import DeferredIndexChecks
from polymp.support.tree import tree_leaves
from polymp_oneflow import private
from polymp_oneflow.graph import checks, optimizers
from polymp_oneflow.graph.fp8 import GraphScaling
from polymp_oneflow.graph.layout import Layout
from polymp_oneflow.graph.noise import TracedDropout
from polymp_oneflow.graph.trace import STAGE_USES, LossTracer, Region
from polymp_oneflow.graph.variables import Variables


class StepGraph(flow.nn.Graph):
    """An `nn.Graph` that runs the loss over a step's micro-batches (passes), and may train on it.

    It takes each pass's weight in the mean (`share`), its rows' dropout keys, any FP8 scales and
    the batch's arrays. It returns each pass's loss and metrics, its FP8 amax values, and any
    ids that were out of range.
    """

    def __init__(
        self,
        job: Job,
        layout: Layout,
        variables: Variables,
        scaling: GraphScaling,
        batch: Batch,
        passes: int,
        trains: bool,
        fuse_cast_scale: bool = True,
    ) -> None:
        super().__init__()
        for parameter in variables.holder.parameters():
            parameter.grad = None  # a trace that failed leaves its own, which aborts the next
        self.variables = variables.holder
        self._job, self._layout, self._variables = job, layout, variables
        self._scaling, self._batch, self._passes, self._trains = scaling, batch, passes, trains
        self.index_checks = DeferredIndexChecks()
        self._fuse_cast_scale = trains and fuse_cast_scale
        private.keep_collectives_wide(self)
        private.silence(self)
        self.config.allow_fuse_add_to_output(True)
        policy, mesh = job.casting.policy, job.mesh
        if policy.is_half and not policy.emulated:
            self.config.enable_amp(True, dtype=getattr(flow, policy.dtype))
        if mesh.device != "cpu" and mesh.dp_size < mesh.world_size:
            flow.boxing.nccl.enable_use_compute_stream(True)
        self._add_regions()
        if trains:
            self._configure_training(passes)

    def build(
        self, share: flow.Tensor, keys: flow.Tensor, scales: list[flow.Tensor], *arrays: flow.Tensor
    ) -> tuple[dict[str, flow.Tensor], ...]:
        trace = LossTracer(self, self._job, self._layout, self._variables)
        dropout = TracedDropout(self._job.dropout.is_strict)
        # One graph serves every pass of this shape. A pass has the rows of all data ranks.
        is_whole_batch = self._passes == 1 and not self._job.micro_batch_size
        try:
            with (
                flow.set_grad_enabled(self._trains),
                self._scaling.tracing(scales),
                Patches(self._job.model, *[dropout.patch] * self._job.dropout.is_on),
                dropout.forward(keys, is_whole_batch),
            ):
                outputs, offenders, weighted = trace.on_stage(
                    "loss", -1, self._losses, trace, share, arrays
                )
        except (PolympError, NotCompilable):
            raise
        except Exception as error:
            plain = re.sub(r"\x1b\[[\d;]*m", "", str(error))
            cause = (plain.strip().splitlines() or [type(error).__name__])[0]
            where = _failing_layer(error, self._job.model)
            raise NotCompilable(f"OneFlow cannot compile this model ({where}{cause}).") from error
        if dropout.is_strict and checks.has_random_operators():
            raise SetupError(OTHER_DRAWS)
        self.draws = dropout.has_drawn or checks.has_random_operators()
        checks.check_dropout()
        checks.check_batch_norms()
        # The graph follows a new buffer, and never reads a tensor that the step itself replaces.
        buffers = walking.slots(self._job.model, parameters=False)
        replaceable = {
            *(id(slot.tensor) for slot in buffers),
            *map(id, tree_leaves([x.old for x in trace.changes])),
        }
        self.is_current = functools.partial(
            trace.snapshot.is_current, lambda x: id(x) in replaceable
        )
        if self._fuse_cast_scale:
            checks.check_casts_are_used()
        if self._trains:
            check_differentiable(weighted)
            weighted.backward()
            settings = self._job.auto_parallel
            if settings and settings.sbp_collector and self._layout.is_global:
                checks.check_for_sbp_collector()
        trace.writes.check_copies(private.producers(list(outputs.values())))
        return outputs, self._scaling.outputs(), offenders

    def _losses(
        self, trace: LossTracer, share: flow.Tensor, arrays: tuple[flow.Tensor, ...]
    ) -> tuple[dict[str, flow.Tensor], dict[str, flow.Tensor], flow.Tensor]:
        """Return the loss with its metrics, the ids out of range, and the loss to differentiate."""
        with self.index_checks.collecting():
            values = trace.loss(self._batch.with_arrays(arrays), self._passes)
        outputs = {key: self._whole(value) for key, value in values.items()}
        offenders = {str(n): self._whole(x) for n, x in enumerate(self.index_checks.offenders)}
        for offender in offenders.values():  # a share of infinity makes the scaler skip the step
            share = share / (offender == 0).to(share.dtype)
        return outputs, offenders, (outputs["loss"] * share).sum()

    def _whole(self, scalar: flow.Tensor) -> flow.Tensor:
        """Give every rank of the last stage the whole value of a scalar, with shape [1]."""
        if scalar.is_global:
            scalar = self._layout.moved(scalar.to_global(sbp=self._layout.whole), -1)
        return scalar.reshape(1)

    def _add_regions(self) -> None:
        """Add the empty modules through which code gets a pipeline stage or is recomputed."""
        recomputed = self._job.recompute if self._trains else {}
        self.recomputed = flow.nn.ModuleList([Region() for _ in recomputed])
        # A region can only be entered from one scope, so each of its uses has its own.
        for use in STAGE_USES:
            setattr(self, use, flow.nn.ModuleList([Region() for _ in self._layout.placements]))
            for stage, placement in enumerate(self._layout.placements):
                getattr(self, use)[stage].to(GraphModule).set_stage(stage, placement)
        for region in self.recomputed:
            region.to(GraphModule).activation_checkpointing = True

    def _configure_training(self, passes: int) -> None:
        job, config = self._job, self.config
        self.add_optimizer(optimizers.native_optimizer(job, self._variables))
        self.set_grad_scaler(optimizers.native_scaler(job))
        config.allow_fuse_model_update_ops(True)
        config.allow_fuse_cast_scale(self._fuse_cast_scale)
        if passes > 1:
            config.set_gradient_accumulation_steps(passes)
        if job.zero and job.mesh.dp_size > 1:
            # Higher stages only add NCCL settings, which make a CPU plan transfers it cannot run.
            stage = 1 if job.mesh.device == "cpu" else job.zero
            config.enable_zero(stage=stage, shard_min_size=self._variables.smallest_shard())
        if job.auto_parallel and self._layout.is_global:  # with nothing to choose, it may abort
            self._configure_auto_parallel(job.auto_parallel)

    def _configure_auto_parallel(self, settings: AutoParallel) -> None:
        self.config.enable_auto_parallel(True)
        self.config.enable_auto_parallel_ignore_user_sbp_config(settings.ignore_user_sbp)
        self.config.enable_auto_parallel_trunk_algo(settings.trunk_algorithm)
        self.config.enable_auto_parallel_sbp_collector(settings.sbp_collector)
        self.config.set_auto_parallel_computation_cost_ratio(settings.computation_cost_ratio)
        self.config.set_auto_parallel_wait_time(settings.wait_time)


def _failing_layer(error: Exception, model: Module) -> str:
    """Return "name: " for the innermost layer that the error passed through, if it has a name."""
    names = {id(layer): name for name, layer in walking.first_names(model).items()}
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    passed = [name for each in selves if (name := names.get(id(each)))]
    return f"{passed[-1]}: " if passed else ""
