"""The fused all-reduce buffer, for hand-written training loops."""

from __future__ import annotations

from collections.abc import Iterable

from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import check_same
from polymp.errors import PolympError, SetupError, check_integer
from polymp.interfaces.all_reduce import DEFAULT_BUCKET_BYTES
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import HALF_DTYPES, Tensor
from polymp.native.buckets import plan_buckets
from polymp.native.replicas import copy_from_first_rank
from polymp.native.walking import distinct_parameters
from polymp.parallel.reducer import GradientReducer
from polymp.parallel.summation import summation
from polymp.registry import backend, require


class FusedAllReduceBuffer:
    """Keeps gradients in flat buckets, and averages them over ranks during the backward pass.

        buffer = polymp.FusedAllReduceBuffer(model.parameters())
        loss.backward()
        buffer.finish()
        optimizer.step()
        buffer.zero()

    Making one is collective: every rank's parameters take the values of the group's first rank.

    Args:
        parameters: In the same order on every rank. Frozen ones get no bucket.
        accumulation_steps: The backward passes in a step; a step may also have fewer.
        bucket_bytes: The size limit of a bucket.
        fp32_main_grad: Accumulate the gradients of half-precision parameters in float32.
        fp8_reduce: Send gradients as FP8, one byte an element, and sum them in float32.
        group: The ranks to average over; the mesh's data-parallel group by default.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *,
        accumulation_steps: int = 1,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        fp32_main_grad: bool = False,
        fp8_reduce: bool = False,
        group: Collectives | None = None,
    ) -> None:
        check_integer("accumulation_steps", accumulation_steps)
        check_integer("bucket_bytes", bucket_bytes)
        group = group or current_mesh().dp_group
        for feature, is_needed in ("all_reduce", group.size > 1), ("fp8_reduce", fp8_reduce):
            if is_needed:
                require(feature, current_mesh().device)
        layout = {"bucket_bytes": bucket_bytes, "fp32_main_grad": fp32_main_grad}
        check_same(group, {**layout, "fp8_reduce": fp8_reduce})
        everything = distinct_parameters(parameters)
        copy_from_first_rank(everything, group)
        trainable = filter(backend().autograd.requires_grad, reversed(everything))
        # Reversed, because the backward pass reaches the last layers first.
        self.buckets = plan_buckets(
            trainable,
            bucket_bytes,
            lambda dtype: "float32" if fp32_main_grad and dtype in HALF_DTYPES else dtype,
        )
        self._places = {
            id(parameter): (number, index)
            for number, bucket in enumerate(self.buckets)
            for index, parameter in enumerate(bucket.members)
        }
        self._passes = accumulation_steps
        self._open: GradientReducer | None = GradientReducer(
            self.buckets, summation(group, fp8_reduce), group.size
        )
        self.zero()

    def finish(self) -> None:
        """Wait until each `.grad` is the sum over micro-batches, averaged over ranks.

        A parameter that no rank has used gets None, so that the optimizer leaves it alone.
        """
        tensors = backend().tensors
        for bucket, flags in zip(self.buckets, self._reducer.finish(), strict=True):
            for parameter, used in zip(bucket.members, flags, strict=True):
                gradient = tensors.cast(self.main_grad(parameter), tensors.dtype(parameter))
                backend().autograd.set_grad(
                    parameter, tensors.for_users(gradient) if used else None
                )
        self._reducer.begin(self._passes)

    def zero(self) -> None:
        """Clear the gradients for the next step."""
        self._reducer.stop()
        self._reducer.zero()
        self._reducer.begin(self._passes)

    def main_grad(self, parameter: Tensor) -> Tensor:
        """The parameter's part of its bucket, which is float32 with `fp32_main_grad`."""
        if id(parameter) not in self._places:
            raise SetupError("This tensor has no bucket: it is frozen, or was not in `parameters`.")
        return self._reducer.gradient(*self._places[id(parameter)])

    def close(self) -> None:
        """Stop watching the parameters. Dropping the buffer does the same."""
        if self._open is not None:
            self._open.stop()
        self._open = None

    @property
    def _reducer(self) -> GradientReducer:
        if self._open is None:
            raise PolympError("This FusedAllReduceBuffer is closed.")
        return self._open
