"""A backend that takes the core's implementation of each interface."""

from __future__ import annotations

from polymp.distributed.tensor_parallel import ShardedTensorParallel
from polymp.interfaces.all_reduce import FusedAllReduceBuffer
from polymp.interfaces.backend import Backend
from polymp.interfaces.fp8 import Fp8Kernels, ScalingState
from polymp.interfaces.precision import PrecisionWrapper
from polymp.numerics.fp8_emulation import EmulatedFp8
from polymp.parallel import all_reduce
from polymp.precision.fp8 import state


class BaseBackend(Backend):
    """A subclass supplies the primitives, and overrides what its framework does better."""

    tensor_parallel = ShardedTensorParallel()

    @property
    def precision_wrapper(self) -> type[PrecisionWrapper]:
        # It derives from the framework's module class, so it loads only once that is known.
        from polymp.precision import wrapper

        return wrapper.PrecisionWrapper

    @property
    def all_reduce_buffer(self) -> type[FusedAllReduceBuffer]:
        return all_reduce.FusedAllReduceBuffer

    @property
    def scaling_state(self) -> type[ScalingState]:
        return state.ScalingState

    def fp8_kernels(self, device: str, emulated: bool) -> Fp8Kernels:
        return EmulatedFp8()
