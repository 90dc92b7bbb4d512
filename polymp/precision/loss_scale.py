"""Dynamic loss scaling."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from polymp.distributed.mesh import current_mesh
from polymp.errors import NonFiniteError, check_integer, check_number
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.native.arrays import to_numpy
from polymp.native.walking import distinct_parameters
from polymp.numerics.policy import upcast
from polymp.registry import backend


class LossScaler:
    """A dynamic loss scale, which keeps small fp16 gradients from underflowing and finds overflows.

    It takes the place of PyTorch's `GradScaler`, in `Trainer` or in a hand-written loop. The scale
    halves on an overflow, down to 1, and doubles after `growth_interval` finite steps in a row. The
    attribute `value` is the current scale.

    Args:
        initial_scale: The first scale, from 1 to `2**127`.
        growth_interval: How many steps without an overflow double the scale.
        group: The ranks that skip a step together; all of them by default.

    Raises:
        SetupError: A setting is out of range.

    Example:
        >>> model = polymp.PrecisionWrapper(nn.Linear(2, 1), "fp16")
        >>> buffer = polymp.FusedAllReduceBuffer(model.parameters())
        >>> scaler = polymp.LossScaler(65536)  # above fp16's largest value, so step 0 overflows
        >>> for step in range(2):
        ...     scaler.scale(ops.sum(model(ops.ones([1, 2])))).backward()
        ...     buffer.finish()
        ...     finite = scaler.unscale(model.parameters())  # if True, call optimizer.step()
        ...     buffer.zero()
        ...     print(step, finite, scaler.value)
        0 False 32768.0
        1 True 32768.0
    """

    def __init__(
        self,
        initial_scale: float = 65536.0,
        *,
        growth_interval: int = 2000,
        group: Collectives | None = None,
    ) -> None:
        check_number("initial_scale", initial_scale, 1, 2.0**127, bounds="[]")
        check_integer("growth_interval", growth_interval)
        self.value = float(initial_scale)
        self.growth_interval = growth_interval
        self.good_steps = 0
        self._group = group

    def scale(self, loss: Tensor) -> Tensor:
        """Return the loss times the current scale, in at least float32, for the backward pass."""
        return upcast(loss) * self.value

    def unscale(self, parameters: Iterable[Tensor]) -> bool:
        """Divide the gradients by the scale in place, check them for overflow and update the scale.

        Every rank of the group calls it once a step, after the gradients have been averaged.

        Args:
            parameters: The parameters whose gradients to unscale, such as `model.parameters()`.

        Returns:
            Whether every rank's gradients are finite. If not, skip the optimizer's step.

        Raises:
            NonFiniteError: The gradients overflow although the scale is already 1.
            SetupError: `parameters` holds something other than the backend's tensors.
        """
        tensors, kernels, mesh = backend().tensors, backend().kernels, current_mesh()
        probe = tensors.full([1], 0, "float32", mesh.device)
        for parameter in distinct_parameters(parameters):
            if (gradient := backend().autograd.grad(parameter)) is not None:
                tensors.scale_(gradient, 1 / self.value)
                # x * 0 is NaN exactly if x is not finite, and a sum of zeros cannot overflow.
                zeros = kernels.reshape(tensors.cast(gradient, "float32") * 0.0, [-1])
                probe = probe + kernels.reduce("sum", zeros, [0], True)
        finite = bool(to_numpy((self._group or mesh.world_group).all_reduce(probe))[0] == 0)
        self.update(finite)
        return finite

    def update(self, finite: bool) -> None:
        """Grow or shrink the scale after a step; `unscale` calls this itself.

        Args:
            finite: Whether the step's gradients were finite on every rank.

        Raises:
            NonFiniteError: They were not, although the scale is already 1.
        """
        if finite:
            self.good_steps += 1
            if self.good_steps >= self.growth_interval:
                self.value, self.good_steps = min(self.value * 2, 2.0**127), 0
            return
        self.good_steps = 0
        if self.value <= 1:
            raise NonFiniteError(
                "The gradients overflow even at a loss scale of 1, so the loss itself is not "
                "finite, or its gradient is not. Check the data and the learning rate."
            )
        self.value = max(self.value / 2, 1.0)

    def state_dict(self) -> dict[str, float]:
        """Return the scale and the count of finite steps towards its next growth, for saving."""
        return {"scale": self.value, "good_steps": self.good_steps}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Restore the scale and the count of finite steps from what `state_dict` returned."""
        self.value, self.good_steps = float(state["scale"]), int(state["good_steps"])
