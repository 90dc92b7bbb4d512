"""The contract of the precision wrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol, TypeAlias

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module

LayerChoice: TypeAlias = "str | type | Module"
"""A pattern for a layer's name, such as "layers.*.mlp", a layer class, or a layer."""


class Fp8Recipe(Protocol):
    """The settings of the precision "fp8", as `polymp.FP8` holds and documents them."""

    @property
    def scaling(self) -> Literal["delayed", "current"]: ...

    @property
    def window(self) -> int: ...

    @property
    def margin(self) -> int: ...

    @property
    def power_of_two(self) -> bool: ...

    @property
    def layers(
        self,
    ) -> LayerChoice | Iterable[LayerChoice] | Callable[[str, Module], bool] | None: ...


class PrecisionWrapper(Protocol):
    """A native module that runs another in half precision, and keeps its weights in fp32.

    `Backend.precision_wrapper` supplies the class, which users get as `polymp.PrecisionWrapper`.
    It must derive from `Modules.base`. Saving weights, recording and `ScalingState.register`
    recognise a wrapper by that class, and go on with its `module`.
    """

    module: Module
    """The model as it was given. Called directly, it still runs in fp32."""
    precision: str
    sync_buffers: bool
    """The constructor's argument, which may be changed between calls."""

    def __init__(
        self,
        module: Module,
        precision: str = "bf16",
        *,
        keep_fp32: LayerChoice | Iterable[LayerChoice] = (),
        fp8: Fp8Recipe | None = None,
        fp32_outputs: bool = True,
        emulate: bool | None = None,
        sync_buffers: bool = True,
        group: Collectives | None = None,
        cast_inputs: bool = True,
    ) -> None:
        """Wrap a model, and give every rank's parameters the values of the group's first rank.

        Args:
            module: A native or polymp module.
            precision: "bf16", "fp16", "fp32", or "fp8", which is bf16 with FP8 linears.
            keep_fp32: The layers that stay in fp32, as norms, softmax and losses always do.
            fp8: The recipe for "fp8"; `polymp.FP8()` by default.
            fp32_outputs: Whether floating outputs are returned as float32, or in `precision`.
            emulate: Whether to round and multiply in fp32, or to use low-precision kernels. None
                leaves it to the backend's capability table.
            sync_buffers: Average floating buffers over the group before each training forward
                pass, and before the first evaluation after one.
            group: The replicas; the mesh's data-parallel group by default.
            cast_inputs: Whether the model's floating inputs are rounded as it is called.
        """

    @property
    def emulated(self) -> bool:
        """Whether products are computed in fp32, from rounded operands."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model, rounding each product's operands, result and gradients to `precision`."""
