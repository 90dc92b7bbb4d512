"""Making a model and its port draw the same random numbers, so that training mode compares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from polymp_torch.capture import private
from polymp_torch.capture.decomposing import operator_name

_UNIFORM, _NORMAL = ("rand", "rand_like", "uniform"), ("randn", "randn_like", "normal")


class SameDraws(private.DispatchMode):
    """Makes each draw depend on its number of elements alone.

    A seed would not do. The port may draw with another operator or into another memory layout, and
    it leaves out the draws that nothing uses.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator_name(operator)
        if name not in (*_UNIFORM, *_NORMAL, "bernoulli", "native_dropout"):
            return result
        names = (each.name for each in private.schema_of(operator).arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        if name == "native_dropout":
            kept = _drawn(torch.rand, args[0]) < 1 - given["p"]
            return (args[0] * kept / (1 - given["p"]), kept) if given["train"] else result
        if name == "bernoulli":
            default = 0.5 if result is args[0] else args[0]
            return result.copy_(_drawn(torch.rand, result) < given.get("p", default))
        if name in _NORMAL:
            return result.copy_(
                _drawn(torch.randn, result) * given.get("std", 1) + given.get("mean", 0)
            )
        low, high = given.get("from", 0), given.get("to", 1)
        return result.copy_(_drawn(torch.rand, result) * (high - low) + low)


def _drawn(draw: Callable[..., torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator().manual_seed(like.numel())
    return (
        draw(like.numel(), generator=generator, dtype=torch.float32)
        .reshape(like.shape)
        .to(like.device)
    )
