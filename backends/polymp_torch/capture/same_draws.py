"""Making a model and its port draw the same random numbers, so that training mode compares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from polymp.porting.capture import draws
from polymp_torch.capture import private
from polymp_torch.capture.decomposing import operator_name

_UNIFORM, _NORMAL = ("rand", "rand_like", "uniform"), ("randn", "randn_like", "normal")


class SameDraws(private.DispatchMode):
    """Puts the numbers of `draws` in the place of each random operator's."""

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
            kept = _drawn(draws.uniform, args[0]) < 1 - given["p"]
            return (args[0] * kept / (1 - given["p"]), kept) if given["train"] else result
        if name == "bernoulli":
            default = 0.5 if result is args[0] else args[0]
            return result.copy_(_drawn(draws.uniform, result) < given.get("p", default))
        if name in _NORMAL:
            return result.copy_(
                _drawn(draws.normal, result) * given.get("std", 1) + given.get("mean", 0)
            )
        low, high = given.get("from", 0), given.get("to", 1)
        return result.copy_(_drawn(draws.uniform, result) * (high - low) + low)


def _drawn(draw: Callable[[int], Any], like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(draw(like.numel())).reshape(like.shape).to(like.device)
