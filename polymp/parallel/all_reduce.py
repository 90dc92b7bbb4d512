"""The fused all-reduce buffer, for hand-written training loops."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import check_same
from polymp.errors import PolympError, SetupError, check_integer
from polymp.interfaces.all_reduce import DEFAULT_BUCKET_BYTES
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import HALF_DTYPES, Module, Tensor
from polymp.native.arrays import form_of, numel
from polymp.native.buckets import plan_buckets
from polymp.native.fingerprint import Fingerprint
from polymp.native.replicas import check_same_parameters, copy_from_first_rank
from polymp.native.walking import distinct_parameters
from polymp.parallel.gradient_hooks import true_anywhere
from polymp.parallel.reducer import GradientReducer
from polymp.parallel.summation import summation
from polymp.registry import backend, require


class FusedAllReduceBuffer:
    """A buffer that averages gradients over ranks in flat buckets, during the backward pass.

    It takes the place of `DistributedDataParallel` in a hand-written loop. Every rank of the group
    must create it, and their parameters then take the values of the group's first rank.

    Args:
        parameters: The model, whose new layers and parameters the buffer then follows; or else a
            fixed set of parameters, in the same order on every rank. A frozen parameter gets a
            bucket once it is unfrozen.
        accumulation_steps: The number of backward passes in a step. A step may also have fewer.
        bucket_bytes: The size limit of a bucket, which is the unit of communication.
        fp32_main_grad: Accumulate the gradients of half-precision parameters in float32.
        fp8_reduce: Send gradients as FP8, one byte an element, and sum them in float32.
        group: The ranks to average over; the mesh's data-parallel group by default.

    Raises:
        SetupError: A setting is out of range, differs between the ranks or is not supported by the
            backend, or `parameters` holds something other than the backend's tensors.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> buffer = polymp.FusedAllReduceBuffer(model, accumulation_steps=2)
        >>> for micro_batch in [[1.0, 2.0]], [[3.0, 4.0]]:
        ...     ops.sum(model(polymp.tensor(micro_batch))).backward()
        >>> buffer.finish()
        >>> polymp.to_numpy(model.weight.grad).tolist()  # ready for optimizer.step()
        [[4.0, 6.0]]
        >>> buffer.zero()
    """

    def __init__(
        self,
        parameters: Module | Iterable[Tensor],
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
        self._model: Any = parameters if isinstance(parameters, backend().modules.base) else None
        self._parameters = _nonempty(parameters)
        self._fingerprint = None if self._model is None else Fingerprint(self._model)
        copy_from_first_rank(self._parameters, group)
        self._group, self._summation = group, summation(group, fp8_reduce)
        self._accumulation_steps, self._bucket_bytes = accumulation_steps, bucket_bytes
        self._fp32_main_grad = fp32_main_grad
        self._bucket_positions: dict[int, tuple[int, int]] = {}
        self._reducer_if_open: GradientReducer | None = None
        self._lay_out()

    def finish(self) -> None:
        """Wait until each `.grad` is the sum over micro-batches, averaged over ranks.

        Every rank calls it once a step, before the optimizer's step. A parameter that no rank has
        used gets the gradient None, so that the optimizer leaves it alone.

        Raises:
            PolympError: The step had more backward passes than `accumulation_steps`, or the buffer
                is closed.
            SetupError: The ranks have frozen, unfrozen or reshaped different parameters.
        """
        reducer, tensors = self._reducer, backend().tensors
        used = reducer.finish()
        gradients = {
            key: reducer.gradient(number, index) if used[number][index] else None
            for key, (number, index) in self._bucket_positions.items()
            if reducer.fits(number, index)
        }
        if self._parameters_have_changed():
            gradients = self._follow(gradients)
        for parameter in self._parameters:
            if id(parameter) in gradients:
                if (gradient := gradients[id(parameter)]) is not None:
                    own = tensors.for_users(tensors.cast(gradient, tensors.dtype(parameter)))
                    gradient = tensors.with_strides_of(own, parameter)
                backend().autograd.set_grad(parameter, gradient)
        self._reducer.begin(self._accumulation_steps)

    def zero(self) -> None:
        """Set the gradients to zero for the next step, in place of the optimizer's `zero_grad`.

        Raises:
            PolympError: The buffer is closed.
        """
        self._reducer.stop()
        self._reducer.zero()
        for parameter in self._parameters:
            if id(parameter) not in self._bucket_positions:
                backend().autograd.set_grad(parameter, None)
        self._reducer.begin(self._accumulation_steps)

    def main_grad(self, parameter: Tensor) -> Tensor:
        """Return a parameter's gradient as a view of its bucket, in the bucket's dtype.

        Args:
            parameter: One of the buffer's trainable parameters. If it is in half precision, the
                view is float32 with `fp32_main_grad`.

        Raises:
            SetupError: The parameter is frozen, or was not given to the buffer.
            PolympError: The buffer is closed.
        """
        if id(parameter) not in self._bucket_positions:
            raise SetupError("This tensor has no bucket: it is frozen, or was not in `parameters`.")
        return self._reducer.gradient(*self._bucket_positions[id(parameter)])

    def close(self) -> None:
        """Stop collecting and averaging the gradients, as dropping the buffer also does."""
        if self._reducer_if_open is not None:
            self._reducer_if_open.stop()
        self._reducer_if_open = None

    def _lay_out(self) -> None:
        """Make buckets for the parameters that train, or that once did."""
        trains, known = backend().autograd.requires_grad, self._bucket_positions
        # Reversed, because the backward pass reaches the last layers first.
        members = [each for each in reversed(self._parameters) if trains(each) or id(each) in known]
        self.buckets = plan_buckets(
            members,
            self._bucket_bytes,
            lambda dtype: "float32" if self._fp32_main_grad and dtype in HALF_DTYPES else dtype,
        )
        self._bucket_positions = {
            id(parameter): (number, index)
            for number, bucket in enumerate(self.buckets)
            for index, parameter in enumerate(bucket.members)
        }
        self._forms = list(map(form_of, self._parameters))
        self._reducer_if_open = GradientReducer(self.buckets, self._summation, self._group.size)
        self.zero()

    def _parameters_have_changed(self) -> bool:
        """Whether the buckets no longer suit the parameters. It raises if the ranks' differ."""
        before = self._parameters
        if self._fingerprint and self._fingerprint.has_other_members():
            self._parameters, self._fingerprint = _nonempty(self._model), Fingerprint(self._model)
        check_same_parameters(self._parameters, self._group)
        if self._fingerprint:
            old = set(map(id, before))
            new = [each for each in self._parameters if id(each) not in old]
            check_same(self._group, {"new parameters": len(new)})
            if new or len(before) != len(self._parameters):
                copy_from_first_rank(new, self._group)
                return True
        trains, known = backend().autograd.requires_grad, self._bucket_positions
        unfrozen = any(trains(each) and id(each) not in known for each in self._parameters)
        return unfrozen or self._forms != list(map(form_of, self._parameters))

    def _follow(self, averaged: dict[int, Tensor | None]) -> dict[int, Tensor | None]:
        """Average the gradients that had no bucket, and move all into new buckets."""
        tensors, autograd, group = backend().tensors, backend().autograd, self._group
        others = [each for each in self._parameters if id(each) not in averaged]
        own = [autograd.grad(each) if autograd.requires_grad(each) else None for each in others]
        (used,) = true_anywhere([[each is not None for each in own]], group)
        for parameter, gradient in itertools.compress(zip(others, own, strict=True), used):
            if gradient is None:
                like = tensors.dtype(parameter), tensors.device(parameter)
                gradient = tensors.full(parameter.shape, 0, *like)
            averaged[id(parameter)] = group.all_reduce(gradient, "mean")
        self._lay_out()
        moved: dict[int, Tensor | None] = dict.fromkeys(self._bucket_positions)
        for key, position in self._bucket_positions.items():
            if (gradient := averaged.get(key)) is not None:
                moved[key] = memory = self._reducer.gradient(*position)
                tensors.copy_(memory, gradient)
        return moved

    @property
    def _reducer(self) -> GradientReducer:
        if self._reducer_if_open is None:
            raise PolympError("This FusedAllReduceBuffer is closed.")
        return self._reducer_if_open


def _nonempty(parameters: Module | Iterable[Tensor]) -> list[Tensor]:
    return [each for each in distinct_parameters(parameters) if numel(each)]
