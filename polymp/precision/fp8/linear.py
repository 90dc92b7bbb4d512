"""The FP8 product, and running a model's linears through it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from polymp import ops
from polymp.errors import SetupError
from polymp.interfaces.fp8 import Format, Fp8Kernels
from polymp.interfaces.types import Module, Tensor
from polymp.native.patching import Patches
from polymp.numerics.policy import Policy, report_cast, upcast
from polymp.ops.products import check_linear
from polymp.precision.fp8.choice import is_native_linear, records_of
from polymp.precision.fp8.scaling_records import Scaling
from polymp.registry import backend

Records: TypeAlias = Mapping[str, Scaling]
"""The scaling of each of a linear's tensors, by role."""

_NO_SECOND_DERIVATIVE = (
    "An FP8 linear has no second derivative, which a gradient penalty or any other backward pass "
    'with create_graph=True needs. Use precision "bf16", or leave the linears that this pass goes '
    "through out of polymp.FP8(layers=...)."
)


class Fp8Linears:
    """A model's FP8 linears by name, and the scaling of each one's tensors."""

    def __init__(self, chosen: Mapping[str, Module], policy: Policy) -> None:
        assert policy.fp8 is not None
        self.layers, self._policy, self._kernels = dict(chosen), policy, policy.fp8
        self.records = {name: records_of(layer) for name, layer in chosen.items()}
        self._substitutes: dict[int, Records] = {}

    def __contains__(self, layer: Module) -> bool:
        return any(layer is each for each in self.layers.values())

    def patch(self, layer: Module, patches: Patches) -> None:
        """Declare that one of the linears computes its product in FP8."""
        records = next(self.records[name] for name, each in self.layers.items() if each is layer)
        if is_native_linear(layer):
            patches.wrap(layer, functools.partial(self._run_native, layer, records))
        else:
            patches.wrap(layer, functools.partial(self._run, layer, records), "_linear")

    @contextlib.contextmanager
    def scaled_by(self, scalings: Mapping[str, Records]) -> Iterator[None]:
        """Give the named layers these in place of their records, which traced code cannot use."""
        self._substitutes = {id(self.layers[name]): each for name, each in scalings.items()}
        try:
            yield
        finally:
            self._substitutes = {}

    def _run_native(
        self, layer: Any, records: Records, _: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        (x,), weight = (*args, *kwargs.values()), layer.weight
        if backend().modules.linear_is_transposed:
            weight = backend().kernels.permute(weight, [1, 0])
        return self._run(layer, records, ops.linear, x, weight, layer.bias)

    def _run(
        self,
        layer: Module,
        records: Records,
        plain: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Any,
    ) -> Tensor:
        check_linear(x, weight)
        if 0 in x.shape:
            return plain(x, weight, bias)
        if x.ndim == 1:
            return ops.flatten(self._run(layer, records, plain, _rows(x), weight, bias))
        policy, trains = self._policy, layer.training and backend().autograd.is_recording()
        dtype = "float32" if policy.emulated or bias is not None else policy.dtype
        scalings = self._substitutes.get(id(layer)) or records
        y = _Product(self._kernels, scalings, trains)(x, weight, dtype)
        result: Tensor = policy.downcast(y if bias is None else y + upcast(policy.downcast(bias)))
        return result


class _Product:
    """`x @ weight.T`, in which both operands, the result's gradient and the weight's are FP8."""

    def __init__(self, kernels: Fp8Kernels, scalings: Records, trains: bool) -> None:
        self._kernels, self._scalings, self._trains = kernels, scalings, trains

    def __call__(self, x: Tensor, weight: Tensor, dtype: str) -> Tensor:
        tensors, autograd, fp8 = backend().tensors, backend().autograd, self._kernels
        transposed = functools.partial(backend().kernels.permute, dims=[1, 0])
        x_dtype, weight_dtype = tensors.dtype(x), tensors.dtype(weight)
        placed = backend().tensor_parallel.placing_like(weight)
        needs_x, needs_weight = autograd.requires_grad(x), autograd.requires_grad(weight)

        def forward(x: Tensor, weight: Tensor) -> tuple[Tensor, list[Tensor]]:
            (x8, x_factor), (w8, w_factor) = self._cast("input", x), self._cast("weight", weight)
            y = fp8.matmul(x8, transposed(w8), x_factor * w_factor, dtype)
            return y, [x8, x_factor, w8, w_factor]

        def backward(gradient: Tensor, *kept: Tensor) -> list[Tensor | None]:
            if autograd.is_recording():
                raise SetupError(_NO_SECOND_DERIVATIVE)
            x8, x_factor, w8, w_factor = kept
            g8, g_factor = self._cast("output_grad", gradient)
            x_grad = fp8.matmul(g8, w8, g_factor * w_factor, x_dtype) if needs_x else None
            if not needs_weight:
                return [x_grad, None]
            wide = placed(
                fp8.matmul(transposed(_rows(g8)), _rows(x8), g_factor * x_factor, "float32")
            )
            scale, factor, format = self._scale("weight_grad", wide)
            return [x_grad, tensors.cast(fp8.rounded(wide, scale, factor, format), weight_dtype)]

        return autograd.custom_function(forward, backward, x, weight)

    def _cast(self, role: str, x: Tensor) -> tuple[Tensor, Tensor]:
        scale, factor, format = self._scale(role, x)
        encode = functools.partial(self._kernels.encode, scale=scale, format=format)
        encoded = encode(x)
        report_cast(x, encoded, encode)
        return encoded, factor

    def _scale(self, role: str, x: Tensor) -> tuple[Tensor, Tensor, Format]:
        """The scale for `x`, the factor that undoes it, and the format.

        The factor is NaN if `x` is not finite, which the cast itself may hide.
        """
        scaling, amax = self._scalings[role], self._kernels.amax(x)
        scale, inverse = scaling.scales(amax)
        if self._trains:
            scaling.observe(amax)
        return scale, inverse + amax * 0.0, scaling.format


def _rows(x: Tensor) -> Tensor:
    return backend().kernels.reshape(x, [math.prod(x.shape[:-1]), x.shape[-1]])
