"""Mixed-precision and parallel training that works the same on PyTorch, Paddle and OneFlow."""

from typing import TYPE_CHECKING, Any

from polymp import nn, ops
from polymp.arrays import tensor, to_numpy
from polymp.errors import CheckpointError, CollectiveError, NonFiniteError, PolympError, SetupError
from polymp.interfaces.types import Tensor
from polymp.parallel.gradient_norm import clip_grad_norm
from polymp.parallel.mesh import Mesh, current_mesh, init
from polymp.parallel.plan import parallelize
from polymp.porting.load import load_weights
from polymp.porting.report import WeightReport
from polymp.porting.rules import register_rule
from polymp.porting.save import save_weights
from polymp.precision.fp8.recipe import FP8
from polymp.precision.loss_scale import LossScaler
from polymp.registry import backend, set_backend
from polymp.tracing.loops import record
from polymp.training.auto_parallel import AutoParallel
from polymp.training.optimizers import SGD, AdamW
from polymp.training.resuming import Checkpoint
from polymp.training.schedules import Schedule
from polymp.training.trainer import EvalResult, StepResult, Trainer

__version__ = "0.1.0"

__all__ = [
    "FP8",
    "SGD",
    "AdamW",
    "AutoParallel",
    "Checkpoint",
    "CheckpointError",
    "CollectiveError",
    "EvalResult",
    "FusedAllReduceBuffer",
    "LossScaler",
    "Mesh",
    "NonFiniteError",
    "PolympError",
    "PrecisionWrapper",
    "ScalingState",
    "Schedule",
    "SetupError",
    "StepResult",
    "Tensor",
    "Trainer",
    "WeightReport",
    "backend",
    "clip_grad_norm",
    "current_mesh",
    "init",
    "load_weights",
    "nn",
    "ops",
    "parallelize",
    "record",
    "register_rule",
    "save_weights",
    "set_backend",
    "tensor",
    "to_numpy",
]

if TYPE_CHECKING:
    from polymp.parallel.all_reduce import FusedAllReduceBuffer
    from polymp.precision.fp8.state import ScalingState
    from polymp.precision.wrapper import PrecisionWrapper
else:

    def __getattr__(name: str) -> Any:
        """These classes are the backend's own, so naming one binds it."""
        if name == "PrecisionWrapper":
            return backend().precision_wrapper
        if name == "FusedAllReduceBuffer":
            return backend().all_reduce_buffer
        if name == "ScalingState":
            return backend().scaling_state
        raise AttributeError(f"module 'polymp' has no attribute {name!r}")
