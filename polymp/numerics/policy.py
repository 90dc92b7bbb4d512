"""The precision in force, which `polymp.ops` consults."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

from polymp.errors import SetupError, check_choice
from polymp.interfaces.fp8 import Fp8Kernels
from polymp.interfaces.types import FLOAT_DTYPES, HALF_DTYPES, Tensor
from polymp.native.arrays import SHORT_NAMES
from polymp.registry import backend, require

PRECISIONS = (*SHORT_NAMES, "fp8")

_Value = TypeVar("_Value")
CastWatcher: TypeAlias = Callable[[Tensor, Tensor, Callable[[Tensor], Tensor]], None]


@dataclass(frozen=True)
class Policy:
    """The precision that products run in.

    If `emulated`, tensors stay float32, and their values and gradients are rounded to `dtype`.
    """

    dtype: str
    emulated: bool
    device: str
    fp8: Fp8Kernels | None = None
    """The kernels for the FP8 linears, if there are any. Everything else runs in `dtype`."""

    @staticmethod
    def resolve(precision: str, emulate: bool | None, device: str) -> Policy:
        check_choice("precision", precision, PRECISIONS)
        check_choice("emulate", emulate, (None, False, True))
        if precision == "fp32":
            return Policy("float32", False, device)
        if precision == "fp8":
            fp8 = backend().fp8_kernels(device, _emulates("fp8", emulate, device))
            return Policy("bfloat16", _emulates("bf16", emulate, device), device, fp8)
        return Policy(SHORT_NAMES[precision], _emulates(precision, emulate, device), device)

    @property
    def products_emulated(self) -> bool:
        """Whether the lowest precision in use is emulated."""
        return self.fp8.emulated if self.fp8 else self.emulated

    @property
    def is_half(self) -> bool:
        return self.dtype in HALF_DTYPES

    def downcast(self, value: Any) -> Any:
        """A floating tensor in this precision; anything else as it is."""
        tensors = backend().tensors
        if not (self.dtype in HALF_DTYPES and tensors.is_tensor(value)):
            return value
        dtype = tensors.dtype(value)
        if dtype not in FLOAT_DTYPES or (dtype == self.dtype and not self.emulated):
            return value
        if self.emulated and not tensors.is_dense(value):  # not every framework can round those
            return value
        if self.emulated:  # a CPU may have no cast from one half precision to the other
            wide = tensors.cast(value, "float32") if dtype in HALF_DTYPES else value
            result = backend().kernels.round_to(wide, self.dtype)
        else:
            result = tensors.cast(value, self.dtype)
        report_cast(value, result, self.downcast)
        return result


def _emulates(precision: str, emulate: bool | None, device: str) -> bool:
    capability = require(precision, device)
    has_kernels = backend().has_kernels(precision, device)
    if emulate is False and not has_kernels:
        raise SetupError(
            f"emulate is False, but {backend().name} can only emulate {precision} on "
            f"{device}: {capability.reason}"
        )
    return capability.support == "emulated" or not has_kernels if emulate is None else emulate


_active: ContextVar[Policy | None] = ContextVar("polymp_precision")
_product: ContextVar[Policy | None] = ContextVar("polymp_product", default=None)
_checks: list[Callable[[], None]] = []
_watcher: ContextVar[CastWatcher | None] = ContextVar("polymp_cast_watcher", default=None)


@contextlib.contextmanager
def watching_casts(watcher: CastWatcher) -> Iterator[None]:
    """Call `watcher(source, result, cast)` for each tensor that is cast to a lower precision."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def report_cast(source: Tensor, result: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
    if watcher := _watcher.get():
        watcher(source, result, convert)


def active_policy() -> Policy | None:
    return _active.get(None)


@contextlib.contextmanager
def checking_products_with(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` before each product that any thread computes outside a `precision_context`."""
    _checks.append(check)
    try:
        yield
    finally:
        _checks.remove(check)


@contextlib.contextmanager
def precision_context(
    policy: Policy | None, autocasts: bool = True, intercepts: bool = True
) -> Iterator[None]:
    """Put a policy in force. None suspends the one that is.

    A backward pass needs the policy for what it recomputes, but not the framework's autocast.
    Emulation need not intercept the framework's functions, which takes time, in polymp's own code.
    """
    outer, kernels = active_policy(), backend().kernels
    native = next((each for each in (policy, outer) if each and not each.emulated), None)
    autocast: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if native and autocasts:  # the framework's own functions need it to take a mix of dtypes
        dtype = native.dtype if native is policy and native.is_half else None
        autocast = kernels.autocast(native.device, dtype)
    intercepts &= bool(policy and policy.is_half and policy.emulated)
    token, product_token = _active.set(policy), _product.set(None)
    try:
        with autocast, kernels.intercepting_products(intercepts):
            yield
    finally:
        _product.reset(product_token)
        _active.reset(token)


def is_in_precision_context() -> bool:
    return _active.get(False) is not False


def running_product() -> Policy | None:
    """The policy of the product that is being computed, whose operands are rounded already."""
    return _product.get()


@contextlib.contextmanager
def multiplying(policy: Policy | None) -> Iterator[None]:
    """Mark a block as the inside of one product, in which nothing more is rounded."""
    token = _product.set(policy)
    try:
        yield
    finally:
        _product.reset(token)


def product(function: Callable[..., Tensor], *operands: Any) -> Tensor:
    """Call a function with its operands and its result rounded to the precision in force."""
    policy = active_policy()
    if _checks and not is_in_precision_context():
        for check in list(_checks):
            check()
    if not (policy and policy.is_half) or _product.get():
        return function(*operands)
    token = _product.set(policy)
    try:
        result: Tensor = policy.downcast(function(*map(policy.downcast, operands)))
    finally:
        _product.reset(token)
    return result


def downcast(value: _Value) -> _Value:
    """A floating tensor in the precision in force."""
    policy = active_policy()
    return cast(_Value, policy.downcast(value)) if policy else value


def upcast(value: _Value) -> _Value:
    """A half-precision tensor as float32; anything else as it is."""
    tensors, tensor = backend().tensors, cast(Tensor, value)
    if tensors.is_tensor(value) and tensors.dtype(tensor) in HALF_DTYPES:
        return cast(_Value, tensors.cast(tensor, "float32"))
    return value
