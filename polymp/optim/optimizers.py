"""The optimizers: their settings, and their update of a flat piece of a weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from polymp.errors import SetupError, check_number
from polymp.interfaces.kernels import OptimizerUpdate
from polymp.registry import backend


@dataclass(frozen=True)
class AdamW:
    """PyTorch's AdamW.

    `no_decay` exempts parameters from weight decay, by patterns for their names ("bias",
    "*norm.weight") or by the class of their layer.
    """

    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    no_decay: str | type | Sequence[str | type] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise SetupError(f"betas is {self.betas!r}; it must be two numbers.")
        for beta in self.betas:
            check_number("betas", beta, 0, 1)
        for setting in ("lr", "eps", "weight_decay"):
            check_number(setting, getattr(self, setting))

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    def _apply(self, update: OptimizerUpdate) -> None:
        tensors, kernels = backend().tensors, backend().kernels
        if kernels.fused_adamw_(update, self.betas, self.eps):
            return
        (beta1, beta2), step, lr = self.betas, update.step, update.lr
        for weight, gradient, (mean, square) in update.each():
            tensors.copy_(mean, mean * beta1 + gradient * (1 - beta1))
            tensors.copy_(square, square * beta2 + gradient * gradient * (1 - beta2))
            size = kernels.elementwise("sqrt", square) / math.sqrt(1 - beta2**step) + self.eps
            change = mean / size * (lr / (1 - beta1**step))
            tensors.copy_(weight, weight * (1 - lr * update.weight_decay) - change)


@dataclass(frozen=True)
class SGD:
    """PyTorch's SGD, whose weight decay is added to the gradient. `no_decay` is as in `AdamW`."""

    lr: float = 1e-3
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    no_decay: str | type | Sequence[str | type] = ()

    def __post_init__(self) -> None:
        check_number("lr", self.lr)
        check_number("momentum", self.momentum, 0, 1)
        check_number("weight_decay", self.weight_decay)
        if self.nesterov and not self.momentum:
            raise SetupError("nesterov needs a momentum above 0.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def _apply(self, update: OptimizerUpdate) -> None:
        tensors = backend().tensors
        for weight, gradient, moments in update.each():
            if update.weight_decay:
                gradient = gradient + weight * update.weight_decay
            if self.momentum:
                (velocity,) = moments
                tensors.scale_(velocity, self.momentum)
                tensors.add_(velocity, gradient)
                gradient = gradient + velocity * self.momentum if self.nesterov else velocity
            tensors.add_(weight, gradient * -update.lr)


Optimizer: TypeAlias = AdamW | SGD
