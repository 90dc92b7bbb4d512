"""PyTorch's own optimizers. Their hooks, and what they tell a scheduler, have no public API."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import optim

from polymp.base.optimizers import TorchLikeOptimizer
from polymp.interfaces.types import Tensor
from polymp.optim.weight_groups import OptimizerState

# `torch.optim` deletes the name of this submodule, which has the hooks for all optimizers.
_MODULE = importlib.import_module("torch.optim.optimizer")


class TorchOptimizer(TorchLikeOptimizer):
    base = optim.Optimizer
    adam, adamw, sgd = optim.Adam, optim.AdamW, optim.SGD
    elementwise = (
        optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam,
        optim.RMSprop, optim.Rprop,
    )  # fmt: skip
    by_parameter = optim.Adafactor, optim.Muon

    def needs_sparse_gradients(self) -> bool:
        return isinstance(self.optimizer, optim.SparseAdam)

    def param_groups(self) -> list[tuple[Sequence[Tensor], MutableMapping[str, Any]]]:
        return [(group["params"], group) for group in self.optimizer.param_groups]

    def state_table(self) -> MutableMapping[Any, Any]:
        return getattr(self.optimizer, "state", {})  # a wrapper of another may have none

    def has_hooks(self) -> bool:
        optimizer = self.optimizer
        # A scheduler wraps the step, but only to see that it was called.
        step = vars(optimizer).get("step")
        is_replaced = step and getattr(step, "__wrapped__", None) is not type(optimizer).step
        own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
        shared = _MODULE._global_optimizer_pre_hooks, _MODULE._global_optimizer_post_hooks
        return any((is_replaced, *own, *shared))

    def note_step(self) -> None:
        """Without this mark, a scheduler warns that it was stepped before the optimizer."""
        self.optimizer._opt_called = True

    def set_states(self, moments: Sequence[str], states: Mapping[int, OptimizerState]) -> None:
        super().set_states(moments, states)
        for group in self.optimizer.param_groups if "exp_avg" in moments else ():
            counts_on_device = group["fused"] or group["capturable"]
            for parameter in group["params"]:
                if state := states.get(id(parameter)):
                    device = parameter.device if counts_on_device else "cpu"
                    count = torch.tensor(state.updates, dtype=torch.float32, device=device)
                    self.optimizer.state[parameter]["step"] = count
