"""The precision of code that a model's own checkpointing runs again in the backward pass.

The framework restores its autocast for that call, but knows nothing of `precision_context`.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import FrameType

from polymp.native.changes import Condition
from polymp.numerics.policy import Policy
from polymp.registry import backend
from polymp.support.frames import module_of, outwards


def is_recomputing() -> bool:
    """Whether the framework's checkpointing has called the code that is running."""
    return any(map(_is_checkpointing, outwards(inspect.currentframe())))


def policy_of_caller(
    policies: Mapping[int, Policy], default: Policy, only_if: Condition | None
) -> Policy | None:
    """Give the policy of the innermost layer that is running, of those in `policies`.

    A plain function that is being recomputed gets `default`. So does a layer of another model,
    unless `only_if` says that this model is one part of the backward pass among others.
    """
    if only_if and not only_if():
        return None
    is_foreign = False
    for frame in outwards(inspect.currentframe()):
        if _is_checkpointing(frame):
            return None if is_foreign and only_if else default
        code = frame.f_code
        if "self" in code.co_varnames or "self" in code.co_freevars:
            owner = frame.f_locals.get("self")
            if id(owner) in policies:
                return policies[id(owner)]
            is_foreign |= isinstance(owner, backend().modules.base)
    return None


def _is_checkpointing(frame: FrameType) -> bool:
    path = module_of(frame).split(".")
    return path[0] == backend().spec.framework and path[-1] in ("checkpoint", "recompute")
