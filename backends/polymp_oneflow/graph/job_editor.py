"""Editing a graph's job, after OneFlow's own passes and before it plans the execution."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import oneflow as flow

from polymp_oneflow import private

UPDATE_COUNT = "System-Train-TrainStep"


class JobEditor:
    """Adds and removes operators in a job's protobuf, where a tensor is called a blob.

    A new operator runs on the same ranks and stage as its `neighbour`.
    """

    def __init__(self, job: Any) -> None:
        self._job, self._numbers = job, itertools.count()
        self._groups = {
            name: group for group in job.placement.placement_group for name in group.op_set.op_name
        }
        self.operators: dict[str, Any] = {operator.name: operator for operator in job.net.op}
        """The operators that OneFlow made, by name."""
        self.on_cpu = all(g.parallel_conf.device_tag == "cpu" for g in self._groups.values())

    def add_variable(self, neighbour: Any, name: str, shape: Sequence[int]) -> str:
        """Add a float32 variable of zeros, which Python can reach by `name`; return its blob."""
        variable = self._beside(neighbour, name).variable_conf
        variable.CopyFrom(self.operators[UPDATE_COUNT].variable_conf)
        variable.data_type = private.proto_dtype(flow.float32)
        variable.initializer.constant_conf.value = 0
        variable.shape.dim[:] = shape
        axes = len(self._groups[neighbour.name].parallel_conf.hierarchy.dim)
        variable.nd_sbp[:] = ["B"] * max(axes, 1)
        return f"{name}/out"

    def add_operator(
        self, neighbour: Any, kind: str, inputs: dict[str, Sequence[str]], output: str | None
    ) -> Any:
        operator = self._beside(neighbour, f"polymp-{kind}-{next(self._numbers)}")
        conf = operator.user_conf
        conf.op_type_name = kind
        for name, blobs in inputs.items():
            conf.input[name].s.extend(blobs)
            conf.input_order.append(name)
        if output:
            conf.output[output].s.append(f"{operator.name}/{output}_0")
            conf.output_order.append(output)
        return operator

    def cast(self, neighbour: Any, blob: str, dtype: flow.dtype) -> str:
        cast = self.add_operator(neighbour, "cast", {"in": [blob]}, "out")
        cast.user_conf.attr["dtype"].at_data_type = private.proto_dtype(dtype)
        cast.user_conf.attr["pin_memory"].at_bool = False
        return f"{cast.name}/out_0"

    def element(self, neighbour: Any, blob: str, index: int) -> str:
        """Take one element of a vector, with the shape [1]."""
        narrow = self.add_operator(neighbour, "narrow", {"in": [blob]}, "out")
        for name, value in {"dim": 0, "start": index, "length": 1}.items():
            narrow.user_conf.attr[name].at_int64 = value
        return f"{narrow.name}/out_0"

    def replace(self, operator: Any, old: str, new: str) -> None:
        """Remove an operator, and give its consumers another blob of the same layout."""
        for consumer in self._job.net.op:
            for blobs in consumer.user_conf.input.values():
                if old in blobs.s:
                    blobs.s[:] = [new if blob == old else blob for blob in blobs.s]
        layouts = self._job.job_parallel_view_conf
        for chosen in layouts.op_name2sbp_signature_conf, layouts.op_name2nd_sbp_signature_conf:
            chosen.pop(operator.name, None)
        self._groups[operator.name].op_set.op_name.remove(operator.name)
        self._job.net.op.remove(self.operators.pop(operator.name))

    def _beside(self, neighbour: Any, name: str) -> Any:
        self._groups[neighbour.name].op_set.op_name.append(name)
        return self._job.net.op.add(
            name=name, device_tag=neighbour.device_tag, scope_symbol_id=neighbour.scope_symbol_id
        )
