"""The precision wrapper. Importing this binds the backend."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import check_same
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.precision import LayerChoice
from polymp.native import walking
from polymp.native.patching import Patches
from polymp.native.replicas import average_buffers, copy_from_first_rank, floating_buffers
from polymp.nn.module import Module
from polymp.numerics.fp8_recipe import FP8
from polymp.numerics.policy import Policy, precision_context
from polymp.precision.casting import Casting


class PrecisionWrapper(Module):
    """Runs a native or polymp module in half precision. Its parameters stay the fp32 masters.

    Making one is collective: every rank's parameters take the values of the group's first rank.

    Args:
        module: The model. It is not changed, and still runs in fp32 when called directly.
        precision: "bf16", "fp16", "fp32", or "fp8", which is bf16 with FP8 linears.
        keep_fp32: Layers to run in fp32, by name pattern, class or identity. Norms, softmax and
            losses always do.
        fp8: The recipe. Delayed scaling also needs a `ScalingState`, to fill the histories.
        fp32_outputs: Whether floating outputs come back as float32, or in `precision`.
        emulate: Whether to round and multiply in fp32, or to use low-precision kernels. By
            default, whichever is faster here.
        sync_buffers: Average floating buffers over the group before each training forward and
            the first evaluation forward after one. Also a property.
        group: The replicas; the mesh's data-parallel group by default.
        cast_inputs: Whether the model's floating inputs are rounded as it is called. If not, they
            are first rounded by the layers that compute in half precision.

    Raises:
        SetupError: The backend cannot compute in `precision`, a chosen layer does not exist, or
            the ranks differ in their settings or their models.

    Example:
        >>> wrapped = polymp.PrecisionWrapper(nn.Identity(), "bf16")
        >>> polymp.to_numpy(wrapped(polymp.tensor([1.001]))).tolist()  # bf16 keeps 8 bits
        [1.0]
    """

    def __init__(
        self,
        module: Module,
        precision: str = "bf16",
        *,
        keep_fp32: LayerChoice | Iterable[LayerChoice] = (),
        fp8: FP8 | None = None,
        fp32_outputs: bool = True,
        emulate: bool | None = None,
        sync_buffers: bool = True,
        group: Collectives | None = None,
        cast_inputs: bool = True,
    ) -> None:
        super().__init__()
        walking.check_module(module)
        mesh = current_mesh()
        policy = Policy.resolve(precision, emulate, walking.device_of(module) or mesh.device)
        self.module, self.precision = module, precision
        self.training = module.training
        self.sync_buffers = sync_buffers
        self._casting = Casting(module, policy, keep_fp32, fp32_outputs, fp8, cast_inputs=cast_inputs)
        self._patches = Patches(module, self._casting.patch)
        self._group = group or mesh.dp_group
        self._buffers_may_differ = True
        check_same(self._group, {"precision": precision, "sync_buffers": sync_buffers})
        copy_from_first_rank([slot.tensor for slot in walking.parameter_slots(module)], self._group)

    @property
    def emulated(self) -> bool:
        """Whether products are computed in fp32, from rounded operands."""
        return self._casting.policy.products_emulated

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        training = self.module.training
        if self.sync_buffers and self._group.size > 1 and (training or self._buffers_may_differ):
            average_buffers(floating_buffers(self.module), self._group)
            self._buffers_may_differ = False
        self._buffers_may_differ |= training
        with self._patches, precision_context(self._casting.policy):
            return self.module(*args, **kwargs)
