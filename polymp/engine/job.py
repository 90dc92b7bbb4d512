"""What a trainer hands to its engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias

from polymp.distributed.mesh import Mesh
from polymp.engine.auto_parallel import AutoParallel
from polymp.engine.master_weights import MasterWeight
from polymp.engine.transaction import Transaction
from polymp.errors import SetupError
from polymp.interfaces.compiler import Compiler, is_replayable
from polymp.interfaces.types import Module, Tensor
from polymp.native.arrays import is_floating, numel
from polymp.native.roles import Roles
from polymp.numerics.keyed_dropout import KeyedDropout
from polymp.optim.optimization import Optimization
from polymp.parallel.stages import Stages
from polymp.precision.casting import Casting
from polymp.precision.loss_scale import LossScaler
from polymp.registry import backend

LossFunction: TypeAlias = Callable[[Any, Any], Any]


@dataclass(frozen=True, eq=False)
class CompileSettings:
    """What the eager engine compiles and replays; by default, nothing."""

    compiler: Compiler | None = None
    layers: dict[str, Module] = field(default_factory=dict)
    is_required: bool = False
    """Whether a layer that cannot be compiled is an error, rather than left to run eagerly."""
    replay: bool | None = False
    """None replays a step only if all its Python is polymp's own."""


@dataclass(frozen=True, eq=False)
class Job:
    """A model and everything about how to train it, checked and resolved."""

    model: Module
    roles: Roles
    loss_fn: LossFunction
    mesh: Mesh
    weights: list[MasterWeight]
    precision: str
    casting: Casting
    optimization: Optimization
    scaler: LossScaler | None
    max_grad_norm: float | None
    micro_batch_size: int | None
    stages: Stages
    zero: int
    fp8_reduce: bool
    recompute: dict[str, Module]
    compiling: CompileSettings
    auto_parallel: AutoParallel | None
    dropout: KeyedDropout
    transaction: Transaction = field(default_factory=Transaction)

    @property
    def loss_scale(self) -> float:
        return self.scaler.value if self.scaler else 1.0

    @property
    def runs_user_code(self) -> bool:
        """Whether the model or the loss has Python that is neither polymp's nor the framework's."""
        has_hooks = backend().modules.has_hooks
        is_users = (row.author == "user" or has_hooks(row.layer) for row in self.roles)
        return not is_replayable(self.loss_fn) or any(is_users)

    def compute(self, batch: Any) -> dict[str, Tensor]:
        """Call `loss_fn`. Returns the loss, under "loss", and the metrics as float32 scalars."""
        output = self.loss_fn(self.model, batch)
        named = output if isinstance(output, Mapping) else {"loss": output}
        if "loss" not in named:
            raise SetupError(f'loss_fn returned a dict without "loss". Its keys: {list(named)}.')
        if not is_floating(named["loss"]):
            raise SetupError(
                f"The loss is a {type(named['loss']).__name__}; loss_fn must return a floating "
                'tensor, or a dict with one under "loss".'
            )
        return {
            str(key): self._scalar(key, value) for key, value in named.items() if value is not None
        }

    def _scalar(self, key: str, value: Any) -> Tensor:
        tensors = backend().tensors
        if isinstance(value, Real):
            return tensors.full([], float(value), "float32", self.mesh.device)
        if not tensors.is_tensor(value) or numel(value) != 1:
            found = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else "is no number"
            raise SetupError(f"loss_fn must return scalars, but {key!r} {found}.")
        return backend().kernels.reshape(tensors.cast(value, "float32"), [])


def check_differentiable(loss: Tensor) -> None:
    if not backend().autograd.requires_grad(loss):
        raise SetupError("The loss does not depend on any trainable parameter.")
