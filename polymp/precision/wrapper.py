"""The precision wrapper. Importing this binds the backend."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Iterable
from typing import Any

from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import check_same
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.precision import LayerChoice
from polymp.native import walking
from polymp.native.replicas import average_buffers, copy_from_first_rank, floating_buffers
from polymp.native.roles import Roles
from polymp.nn.module import Module
from polymp.numerics.fp8_recipe import FP8
from polymp.numerics.policy import Policy
from polymp.precision.casting import Casting
from polymp.precision.scope import CastingScope


class PrecisionWrapper(Module):
    """Runs a native or polymp module in half precision. Its parameters stay the fp32 masters.

    Making one is collective: every rank's parameters take the values of the group's first rank.

    It also has the model's other attributes. A method, such as `wrapped.generate`, runs in the
    wrapper's precision. A layer, such as `wrapped.encoder`, is the model's own, and runs in fp32.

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
        cast_inputs: False leaves the model's inputs as they are. By default the floating ones are
            rounded, unless the model has layers in fp32, which they must reach unrounded. Either
            way, each layer in half precision rounds its own.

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
        self.precision, self.sync_buffers = precision, sync_buffers
        self.training = module.training
        roles = Roles(module)
        casting = Casting(roles, policy, keep_fp32, fp32_outputs, fp8, cast_inputs=cast_inputs)
        self.module, self._group = module, group or mesh.dp_group
        self._buffers_may_differ = True
        self._scope = CastingScope(casting)  # from here on, the model's attributes show through
        check_same(self._group, {"precision": precision, "sync_buffers": sync_buffers})
        copy_from_first_rank([slot.tensor for slot in walking.parameter_slots(module)], self._group)

    @property
    def emulated(self) -> bool:
        """Whether products are computed in fp32, from rounded operands."""
        return self._scope.casting.policy.products_emulated

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        training = self.module.training
        if self.sync_buffers and self._group.size > 1 and (training or self._buffers_may_differ):
            average_buffers(floating_buffers(self.module), self._group)
            self._buffers_may_differ = False
        self._buffers_may_differ |= training
        return self._scope.call(self.module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if not self._is_models(name):
                raise
        value = getattr(self.module, name)
        if inspect.ismethod(value) or isinstance(value, functools.partial):
            return functools.wraps(value)(functools.partial(self._call_method, value))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute of the model on the model, where it has its effect."""
        is_own = name == "module" or name in vars(self) or hasattr(type(self), name)
        if not is_own and self._is_models(name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def _is_models(self, name: str) -> bool:
        is_ready = "_scope" in vars(self)  # not while it is being built or unpickled
        return is_ready and not name.startswith("__") and hasattr(self._scope.casting.model, name)

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return self._scope.casting.convert_outputs(method(*args, **kwargs))

        result = self._scope.call(run)
        return self._stream(result) if inspect.isgenerator(result) else result

    def _stream(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """A generator's code runs only when it is asked for its next value."""
        sent = None
        while True:
            try:
                value = self._call_method(generator.send, sent)
            except StopIteration as end:
                return end.value
            sent = yield value
