"""The base class of backends."""

from __future__ import annotations

import pkgutil

from polymp.distributed.tensor_parallel import ShardedTensorParallel
from polymp.interfaces.all_reduce import FusedAllReduceBuffer
from polymp.interfaces.backend import Backend
from polymp.interfaces.fp8 import Fp8Kernels, ScalingState
from polymp.interfaces.precision import PrecisionWrapper
from polymp.numerics.fp8_emulation import EmulatedFp8
from polymp.parallel import all_reduce
from polymp.precision.fp8 import state


class BaseBackend(Backend):
    """The base class of backends, with the core's implementation of every contract.

    A subclass sets `spec`, `version`, `tensors`, `autograd`, `kernels`, `modules` and `runtime`,
    and overrides a contract only where its framework does better.
    """

    tensor_parallel = ShardedTensorParallel()

    @property
    def precision_wrapper(self) -> type[PrecisionWrapper]:
        # The wrapper derives from the framework's module class, so its file can load only after
        # the backend is bound. It is named like the classes in a `BackendSpec`.
        wrapper: type[PrecisionWrapper] = pkgutil.resolve_name(
            "polymp.precision.wrapper:PrecisionWrapper"
        )
        return wrapper

    @property
    def all_reduce_buffer(self) -> type[FusedAllReduceBuffer]:
        return all_reduce.FusedAllReduceBuffer

    @property
    def scaling_state(self) -> type[ScalingState]:
        return state.ScalingState

    def fp8_kernels(self, device: str, emulated: bool) -> Fp8Kernels:
        return EmulatedFp8()
