"""The optimizers: their settings, and their update of flat shards of weights."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from polymp.errors import SetupError, check_choice, check_number
from polymp.interfaces.compiler import Compiler, DeviceSettings
from polymp.interfaces.kernels import OptimizerUpdate
from polymp.optim.groups import ParameterGroup, checked_groups
from polymp.registry import backend

_CACHED_ELEMENTS = 2**15


class Optimizer(ABC):
    """An optimizer's settings and its update rule. The engine keeps the state."""

    lr: float
    weight_decay: float
    no_decay: str | type | Sequence[str | type]
    groups: Sequence[ParameterGroup]

    @property
    @abstractmethod
    def moments(self) -> tuple[str, ...]:
        """The names of the tensors that it keeps for each weight, as PyTorch calls them."""

    @abstractmethod
    def _algorithm(self) -> Optimizer:
        """The same rule with only the settings that all weights share. It can be hashed."""

    @abstractmethod
    def _apply(self, update: OptimizerUpdate) -> None:
        """Update the weights and their moments in place."""

    def _apply_on_device(
        self, update: OptimizerUpdate, settings: DeviceSettings, compiler: Compiler
    ) -> None:
        """Like `_apply`, with the step's numbers in tensors. It updates copies, and then picks."""
        tensors, where = backend().tensors, backend().kernels.where
        numbers: Any = settings  # the rule's arithmetic takes tensors as it takes numbers
        for weight, gradient, moments in update.each():
            new_weight, *new_moments = map(tensors.clone, (weight, *moments))
            scaled = gradient * settings.gradient_factor
            copies = [new_weight], [scaled], [new_moments]
            self._apply(OptimizerUpdate(*copies, numbers.step, numbers.lr, update.weight_decay, 1))
            for old, new in zip((weight, *moments), (new_weight, *new_moments), strict=True):
                tensors.copy_(old, where(settings.skip > 0, backend().autograd.detach(old), new))


@dataclass(frozen=True)
class AdamW(Optimizer):
    """The settings of an AdamW optimizer for `Trainer`, with PyTorch's meaning and defaults.

    Args:
        lr: The learning rate, which the trainer's schedule multiplies.
        betas: The decay rates of the gradient's running mean and of its running square.
        eps: Added to the root of the running square.
        weight_decay: Decoupled decay: each update shrinks a weight by `lr * weight_decay`.
        no_decay: Parameters without weight decay, by patterns for their names or by the class of
            their layer. The trainer refuses one that matches nothing.
        groups: `ParameterGroup`s, for parameters with another rate or decay. `no_decay` goes first.
        state_bits: 8 keeps both moments in one byte an element, a quarter of the memory of 32.

    Raises:
        SetupError: A number is out of range.

    Example:
        >>> polymp.AdamW(3e-4, weight_decay=0.1, no_decay=["bias", nn.LayerNorm]).lr
        0.0003
    """

    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    no_decay: str | type | Sequence[str | type] = ()
    groups: Sequence[ParameterGroup] = ()
    state_bits: int = 32

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", checked_groups(self.groups))
        check_choice("state_bits", self.state_bits, (8, 32))
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise SetupError(f"betas is {self.betas!r}; it must be two numbers.")
        for beta in self.betas:
            check_number("betas", beta, 0, 1)
        for setting in ("lr", "eps", "weight_decay"):
            check_number(setting, getattr(self, setting))

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    def _algorithm(self) -> Optimizer:
        return AdamW(betas=(self.betas[0], self.betas[1]), eps=self.eps)

    def _apply(self, update: OptimizerUpdate) -> None:
        tensors, kernels = backend().tensors, backend().kernels
        if kernels.fused_adamw_(update, self.betas, self.eps):
            return
        for weight, gradient, moments in zip(
            update.weights, update.gradients, update.moments, strict=True
        ):
            operands = weight, gradient, *moments
            views = [view for each in operands if (view := tensors.host_view(each)) is not None]
            if not views:
                self._rule(
                    update, tensors.copy_, functools.partial(kernels.elementwise, "sqrt"), *operands
                )
                continue
            # In chunks that stay in a CPU's cache, so that the rule goes through memory only once.
            with np.errstate(all="ignore"):
                for start in range(0, len(views[0]), _CACHED_ELEMENTS):
                    chunks = (view[start : start + _CACHED_ELEMENTS] for view in views)
                    self._rule(update, np.copyto, np.sqrt, *chunks)

    def _rule(
        self,
        update: OptimizerUpdate,
        copy_: Callable[..., None],
        sqrt: Callable[..., Any],
        *operands: Any,
    ) -> None:
        """One weight's update, on tensors or on arrays."""
        (weight, gradient, mean, square), (beta1, beta2) = operands, self.betas
        gradient, root = gradient * update.gradient_factor, math.sqrt(1 - beta2**update.step)
        copy_(mean, mean * beta1 + gradient * (1 - beta1))
        copy_(square, square * beta2 + gradient * gradient * (1 - beta2))
        rate = update.lr * root / (1 - beta1**update.step)
        change = mean / (sqrt(square) + self.eps * root) * rate
        copy_(weight, weight * (1 - update.lr * update.weight_decay) - change)

    def _apply_on_device(
        self, update: OptimizerUpdate, settings: DeviceSettings, compiler: Compiler
    ) -> None:
        compiler.adamw_(update, settings, self.betas, self.eps)


@dataclass(frozen=True)
class SGD(Optimizer):
    """The settings of an SGD optimizer for `Trainer`, with PyTorch's meaning and defaults.

    Args:
        lr: The learning rate, which the trainer's schedule multiplies.
        momentum: The share of the last update that the next one keeps.
        nesterov: Use Nesterov's momentum.
        weight_decay: This times a weight is added to its gradient.
        no_decay: As for `AdamW`.
        groups: As for `AdamW`.

    Raises:
        SetupError: A number is out of range, or `nesterov` has no momentum.
    """

    lr: float = 1e-3
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    no_decay: str | type | Sequence[str | type] = ()
    groups: Sequence[ParameterGroup] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", checked_groups(self.groups))
        check_number("lr", self.lr)
        check_number("momentum", self.momentum, 0, 1)
        check_number("weight_decay", self.weight_decay)
        if self.nesterov and not self.momentum:
            raise SetupError("nesterov needs a momentum above 0.")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def _algorithm(self) -> Optimizer:
        return SGD(momentum=self.momentum, nesterov=self.nesterov)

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
