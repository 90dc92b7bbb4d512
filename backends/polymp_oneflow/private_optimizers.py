"""OneFlow's own optimizers. Only `state_dict` shows their state, and it cannot change a part."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from oneflow import optim
from oneflow.nn.utils import clip_grad_norm_

from polymp.base.optimizers import TorchLikeOptimizer
from polymp.interfaces.types import Tensor
from polymp.optim.native import OtherAlgorithmError
from polymp.optim.weight_groups import Clipping, WeightGroup
from polymp.parallel.gradient_norm import NORM_EPSILON


class OneFlowOptimizer(TorchLikeOptimizer):
    base = optim.Optimizer
    adam, adamw, sgd = optim.Adam, optim.AdamW, optim.SGD
    elementwise = optim.Adadelta, optim.Adagrad, optim.RMSprop
    by_parameter = (optim.LAMB,)
    state_keys: ClassVar[Mapping[str, str]] = {"momentum_buffer": "momentum_buf"}

    def param_groups(self) -> list[tuple[Sequence[Tensor], MutableMapping[str, Any]]]:
        return [(group.parameters, group.options) for group in self.optimizer.param_groups]

    def state_table(self) -> MutableMapping[Any, Any]:
        table: MutableMapping[Any, Any] = self.optimizer._state
        return table

    def has_hooks(self) -> bool:
        # There are no hooks, and OneFlow itself wraps each optimizer's step in a function.
        return getattr(self.optimizer.step, "__name__", None) != "decorated_step"

    def group(self, parameters: tuple[Tensor, ...], options: Mapping[str, Any]) -> WeightGroup:
        if not options.get("do_bias_correction", True):
            raise OtherAlgorithmError("it has do_bias_correction=False")
        group = super().group(parameters, options)
        if not _clips(options):
            return group
        if float(options["clip_grad_norm_type"]) != 2:
            raise OtherAlgorithmError("it clips by another norm than L2")
        limit = float(options["clip_grad_max_norm"])
        clipping = Clipping("joint norm", limit, scope=id(options), epsilon=NORM_EPSILON)
        return replace(group, clipping=clipping)

    def is_elementwise(self) -> bool:
        return super().is_elementwise() and not self._clipping_groups()

    def is_by_parameter(self) -> bool:
        return super().is_by_parameter() and not self._clipping_groups()

    def step(self, factor: float) -> None:
        # A graph clips by these options unasked, and a plain loop calls `clip_grad()` for it.
        for parameters, options in self._clipping_groups():
            limit, norm_type = options["clip_grad_max_norm"], options["clip_grad_norm_type"]
            clip_grad_norm_(parameters, limit, norm_type)
        super().step(factor)

    @property
    def shared_count(self) -> int | None:
        return int(self.state_table()["step"])

    def set_shared_count(self, count: int) -> None:
        self.state_table()["step"] = count

    def _clipping_groups(self) -> list[tuple[Sequence[Tensor], MutableMapping[str, Any]]]:
        return [(members, options) for members, options in self.param_groups() if _clips(options)]


def _clips(options: Mapping[str, Any]) -> bool:
    return "clip_grad_max_norm" in options and "clip_grad_norm_type" in options
