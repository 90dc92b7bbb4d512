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
    """Scales the loss so that small fp16 gradients survive, and finds overflows.

        scaler.scale(loss).backward()
        buffer.finish()
        if scaler.unscale(model.parameters()):
            optimizer.step()
        buffer.zero()

    The scale halves on an overflow, down to 1, and doubles after `growth_interval` good steps.

    Args:
        group: The ranks that skip a step together; all of them by default.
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
        return upcast(loss) * self.value

    def unscale(self, parameters: Iterable[Tensor]) -> bool:
        """Divide the gradients by the scale, and update the scale. Every rank calls it once a step.

        Returns whether every rank's gradients are finite. If not, skip the optimizer's step.
        """
        tensors, kernels, mesh = backend().tensors, backend().kernels, current_mesh()
        probe = tensors.full([1], 0, "float32", mesh.device)
        for parameter in distinct_parameters(parameters):
            if (gradient := backend().autograd.grad(parameter)) is not None:
                tensors.scale_(gradient, 1 / self.value)
                # Zero times a number is zero, and NaN otherwise: this sum cannot overflow.
                zeros = kernels.reshape(tensors.cast(gradient, "float32") * 0.0, [-1])
                probe = probe + kernels.reduce("sum", zeros, [0], True)
        finite = bool(to_numpy((self._group or mesh.world_group).all_reduce(probe))[0] == 0)
        self.update(finite)
        return finite

    def update(self, finite: bool) -> None:
        """Record a step's outcome. `unscale` calls this itself."""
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
        return {"scale": self.value, "good_steps": self.good_steps}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.value, self.good_steps = float(state["scale"]), int(state["good_steps"])
