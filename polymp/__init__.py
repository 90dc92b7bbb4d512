"""Mixed-precision and parallel training that works the same on PyTorch, Paddle and OneFlow."""

import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":  # before the imports below fail on a signal that Windows lacks
    raise ImportError("polymp supports Linux, and does not run on Windows. Use it under WSL 2.")

from polymp import nn, ops
from polymp._version import __version__ as __version__
from polymp.comparing.recording.loops import record
from polymp.distributed.mesh import Mesh, current_mesh, init
from polymp.engine.auto_parallel import AutoParallel
from polymp.engine.resuming import Checkpoint
from polymp.errors import CheckpointError, CollectiveError, NonFiniteError, PolympError, SetupError
from polymp.interfaces.types import Tensor
from polymp.lora.adapting import add_lora, merge_lora
from polymp.native.arrays import tensor, to_numpy
from polymp.native.deferring import deferred_weights
from polymp.numerics.fp8_recipe import FP8
from polymp.optim.groups import ParameterGroup
from polymp.optim.optimizers import SGD, AdamW
from polymp.optim.schedules import Schedule
from polymp.parallel.gradient_norm import clip_grad_norm
from polymp.parallel.parallelize import parallelize
from polymp.porting.loading import load_model
from polymp.porting.saving import PortReport, save_model
from polymp.precision.loss_scale import LossScaler
from polymp.registry import backend, set_backend
from polymp.training.results import EvalResult, StepResult
from polymp.training.trainer import Trainer
from polymp.weight_files.load import load_weights
from polymp.weight_files.report import WeightReport
from polymp.weight_files.save import save_weights
from polymp.weights.rules import register_rule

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
    "ParameterGroup",
    "PolympError",
    "PortReport",
    "PrecisionWrapper",
    "ScalingState",
    "Schedule",
    "SetupError",
    "StepResult",
    "Tensor",
    "Trainer",
    "WeightReport",
    "add_lora",
    "backend",
    "clip_grad_norm",
    "current_mesh",
    "deferred_weights",
    "init",
    "load_model",
    "load_weights",
    "merge_lora",
    "nn",
    "ops",
    "parallelize",
    "record",
    "register_rule",
    "save_model",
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
