"""Rules for operators that make a tensor."""

from __future__ import annotations

from typing import Any

from polymp.porting.capture.graph import Variable
from polymp.porting.capture.refusals import NotPortable
from polymp_torch.capture.emitter import Emitter
from polymp_torch.capture.rules.shapes import expanded
from polymp_torch.capture.rules.table import rule


@rule("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided empty_permuted")
def zeros(emit: Emitter, *_: Any) -> Variable:
    return emit.zeros(emit.result.shape, emit.result.dtype)


@rule("ones ones_like new_ones")
def ones(emit: Emitter, *_: Any) -> Variable:
    return emit.ones(emit.result.shape, emit.result.dtype)


@rule("full full_like new_full fill scalar_tensor")
def full(emit: Emitter, *_: Any) -> Variable:
    value = next(emit.arguments[k] for k in ("fill_value", "value", "s") if k in emit.arguments)
    if isinstance(value, Variable):
        return expanded(emit, emit.cast(value, emit.result.dtype), emit.result.shape)
    return emit.full(emit.result.shape, value, emit.result.dtype)


@rule("lift_fresh_copy")
def literal(emit: Emitter, x: Variable) -> Variable:
    """A `torch.tensor(...)` in the code. A single number needs no buffer."""
    if x.stored and x.stored[1].numel() == 1:
        return emit.full(x.shape, x.stored[1].item(), x.dtype)
    return x


@rule("arange iota")
def arange(emit: Emitter, *_: Any) -> Variable:
    start, step = emit.arguments.get("start", 0), emit.arguments.get("step", 1)
    x = emit.arange(emit.result.shape[0], emit.result.dtype)
    x = x if step == 1 else emit.mul(x, step)
    return x if start == 0 else emit.add(x, start)


@rule("rand rand_like uniform")
def uniform(emit: Emitter, *_: Any) -> Variable:
    low, high = emit.arguments.get("from", 0), emit.arguments.get("to", 1)
    return _scaled(emit, _drawn(emit, "rand"), high - low, low)


@rule("randn randn_like normal normal_functional")
def normal(emit: Emitter, *_: Any) -> Variable:
    mean, std = emit.arguments.get("mean", 0), emit.arguments.get("std", 1)
    return _scaled(emit, _drawn(emit, "randn"), std, mean)


@rule("bernoulli")
def bernoulli(emit: Emitter, x: Variable, *_: Any) -> Variable:
    below = emit.lt(_drawn(emit, "rand", "float32"), emit.arguments.get("p", x))
    return emit.astype(below, emit.result.dtype)


def _drawn(emit: Emitter, function: str, dtype: str | None = None) -> Variable:
    if emit.arguments.get("generator") is not None:
        raise NotPortable(
            "A draw from a generator of the model's own", "Use the default generator."
        )
    return emit.function(function, emit.result.shape, dtype or emit.result.dtype)


def _scaled(emit: Emitter, x: Variable, factor: Any, term: Any) -> Variable:
    x = x if factor == 1 else emit.mul(x, factor)
    return x if term == 0 else emit.add(x, term)
