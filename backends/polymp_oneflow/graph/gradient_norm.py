"""Edits to a compiled job, so that its gradient norm is accurate and can be read.

They rely on the operators that OneFlow generates for clipping, which are not public.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import oneflow as flow

from polymp_oneflow import private

GRADIENT_NORM = "polymp-GradientNorm"
UPDATE_COUNT = "System-Train-TrainStep"


def edit_job(job: Any) -> None:
    """Make a job store its gradient norm in a variable, and on a CPU sum it in float64."""
    on_cpu = all(group.parallel_conf.device_tag == "cpu" for group in job.placement.placement_group)
    editor = _Editor(job)
    for operator in list(job.net.op):
        if "GlobalNorm-MultiReduceSumPowAbs" in operator.name and on_cpu:
            editor.sum_in_float64(operator)
    editor.store_norm()


class _Editor:
    """Adds and removes operators in a job's protobuf, where a tensor is called a blob."""

    def __init__(self, job: Any) -> None:
        self._job, self._numbers = job, itertools.count()
        self._groups = {
            name: group for group in job.placement.placement_group for name in group.op_set.op_name
        }

    def sum_in_float64(self, total: Any) -> None:
        """Replace the operator that sums the gradients' squares with one that uses float64.

        The CPU kernel adds all squares to one float32, which loses 1e-3 at a million of them.
        """
        sums = []
        for gradient in total.user_conf.input["x"].s:
            wide = self._cast(total, gradient, flow.float64)
            squares = self._user_operator(total, "multi_reduce_sum_pow_abs", {"x": [wide]}, "y")
            squares.user_conf.attr["p"].at_float = 2
            sums.append(self._cast(total, f"{squares.name}/y_0", flow.float32))
        if len(sums) > 1:
            sums = [f"{self._user_operator(total, 'add_n', {'in': sums}, 'out').name}/out_0"]
        self._replace(total, total.user_conf.output["y"].s[0], sums[0])

    def store_norm(self) -> None:
        """Assign the norm to a new variable, since a graph has no way to return it."""
        operators = {operator.name: operator for operator in self._job.net.op}
        norm = next(op for name, op in operators.items() if "GlobalNorm-GlobalPow" in name)
        variable = self._beside(norm, GRADIENT_NORM).variable_conf
        variable.CopyFrom(operators[UPDATE_COUNT].variable_conf)
        variable.data_type = private.proto_dtype(flow.float32)
        variable.initializer.constant_conf.value = 0
        del variable.shape.dim[:]
        axes = len(self._groups[norm.name].parallel_conf.hierarchy.dim)
        variable.nd_sbp[:] = ["B"] * max(axes, 1)
        inputs = {"ref": [f"{GRADIENT_NORM}/out"], "value": norm.user_conf.output["out"].s}
        self._user_operator(norm, "assign", inputs, output=None)

    def _replace(self, operator: Any, old: str, new: str) -> None:
        """Remove an operator, and give its consumers another blob of the same layout."""
        for consumer in self._job.net.op:
            for blobs in consumer.user_conf.input.values():
                if old in blobs.s:
                    blobs.s[:] = [new if blob == old else blob for blob in blobs.s]
        layouts = self._job.job_parallel_view_conf
        for chosen in layouts.op_name2sbp_signature_conf, layouts.op_name2nd_sbp_signature_conf:
            chosen.pop(operator.name, None)
        self._groups[operator.name].op_set.op_name.remove(operator.name)
        self._job.net.op.remove(operator)

    def _cast(self, neighbour: Any, blob: str, dtype: flow.dtype) -> str:
        cast = self._user_operator(neighbour, "cast", {"in": [blob]}, "out")
        cast.user_conf.attr["dtype"].at_data_type = private.proto_dtype(dtype)
        cast.user_conf.attr["pin_memory"].at_bool = False
        return f"{cast.name}/out_0"

    def _user_operator(
        self, neighbour: Any, kind: str, inputs: dict[str, Sequence[str]], output: str | None
    ) -> Any:
        operator = self._beside(neighbour, f"{GRADIENT_NORM}-{kind}-{next(self._numbers)}")
        conf = operator.user_conf
        conf.op_type_name = kind
        for name, blobs in inputs.items():
            conf.input[name].s.extend(blobs)
            conf.input_order.append(name)
        if output:
            conf.output[output].s.append(f"{operator.name}/{output}_0")
            conf.output_order.append(output)
        return operator

    def _beside(self, neighbour: Any, name: str) -> Any:
        """Add an empty operator on the same ranks and stage as `neighbour`."""
        self._groups[neighbour.name].op_set.op_name.append(name)
        return self._job.net.op.add(
            name=name, device_tag=neighbour.device_tag, scope_symbol_id=neighbour.scope_symbol_id
        )
