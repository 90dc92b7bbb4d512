"""A backend that takes the core's implementation of each interface."""

from __future__ import annotations

from polymp.interfaces.all_reduce import FusedAllReduceBuffer
from polymp.interfaces.backend import Backend
from polymp.interfaces.precision import PrecisionWrapper
from polymp.parallel import all_reduce
from polymp.parallel.tensor_parallel import ShardedTensorParallel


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
