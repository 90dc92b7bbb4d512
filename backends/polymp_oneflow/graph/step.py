"""The graph of one training or evaluation step, for one shape of batch."""

from __future__ import annotations

import re
import warnings
from typing import Any

import oneflow as flow

from polymp import layers
from polymp.errors import PolympError
from polymp.interfaces.engine import NotCompilable
from polymp.training.batches import Batch
from polymp.training.job import Job, check_differentiable
from polymp_oneflow import private
from polymp_oneflow.graph import optimizers
from polymp_oneflow.graph.layout import Layout
from polymp_oneflow.graph.variables import Variables


class DanglingCast(Exception):
    """The cast-and-scale fusion would abort the process on a cast whose result nothing uses."""


class StepGraph(flow.nn.Graph):
    """Takes each pass's share and the batch's arrays; returns the loss and metrics of each pass."""

    def __init__(
        self,
        job: Job,
        layout: Layout,
        variables: Variables,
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
        self._batch, self._trains = batch, trains
        self._fuse_cast_scale = trains and fuse_cast_scale
        self.config.allow_fuse_add_to_output(True)
        policy = job.casting.policy
        if policy.is_half and not policy.emulated:
            self.config.enable_amp(True, dtype=getattr(flow, policy.dtype))
        private.keep_collectives_wide(self)
        private.silence(self)
        if trains:
            optimizer = optimizers.native_optimizer(job, variables)
            self.add_optimizer(
                optimizer, lr_sch=optimizers.native_schedule(job.schedule, optimizer)
            )
            self.set_grad_scaler(optimizers.native_scaler(job))
            self.config.allow_fuse_model_update_ops(True)
            self.config.allow_fuse_cast_scale(fuse_cast_scale)
            if passes > 1:
                self.config.set_gradient_accumulation_steps(passes)

    def build(self, share: flow.Tensor, *arrays: flow.Tensor) -> dict[str, flow.Tensor]:
        try:
            values = self._trace(arrays)
        except (PolympError, NotCompilable):
            raise
        except Exception as error:
            plain = re.sub(r"\x1b\[[\d;]*m", "", str(error))
            cause = (plain.strip().splitlines() or [type(error).__name__])[0]
            raise NotCompilable(f"OneFlow cannot compile this model ({cause}).") from error
        whole = {key: self._whole(value) for key, value in values.items()}
        outputs = {key: value.reshape(1) for key, value in whole.items()}
        self._check_operators()
        if self._trains:
            check_differentiable(whole["loss"])
            (outputs["loss"] * share).sum().backward()
        return outputs

    def _trace(self, arrays: tuple[flow.Tensor, ...]) -> dict[str, Any]:
        traced = self._variables.traced(self.variables)
        buffers = [(slot, t) for slot, t in traced if t is not None and not slot.is_parameter]
        with (
            layers.substituted(traced),
            self._layout.tracing(),
            self._job.casting.active(),
            flow.set_grad_enabled(self._trains),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "(?s).* is called in a nn.Graph, but not registered")
            values = self._job.compute(self._batch.with_arrays(arrays))
            producers = private.producers([slot.tensor for slot, _ in buffers])
            for (slot, _), producer in zip(buffers, producers, strict=True):
                if not producer.startswith("variables."):
                    raise NotCompilable(f"A graph would lose the change to {slot.name}.")
        return values

    def _whole(self, value: flow.Tensor) -> flow.Tensor:
        return value.to_global(sbp=self._layout.whole) if value.is_global else value

    def _check_operators(self) -> None:
        operators = [op.user_conf for op in private.traced_operators()]
        if any(op.op_type_name == "dropout" and op.attr["rate"].at_float for op in operators):
            raise NotCompilable(
                "In a graph, OneFlow's functional dropout would draw one mask for every layer; "
                "a Dropout layer or polymp.ops.dropout does not."
            )
        if any(op.op_type_name == "assign" for op in operators):
            raise NotCompilable("A graph would not apply the model's copy_() in each pass.")
        consumed = {blob for op in operators for each in op.input.values() for blob in each.s}
        for op in operators if self._fuse_cast_scale else ():
            if op.op_type_name in ("cast", "scalar_mul") and op.output["out"].s[0] not in consumed:
                raise DanglingCast
