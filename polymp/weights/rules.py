"""Rules that sort layers into kinds, and say how each framework stores each kind's tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import get_args

from polymp import registry
from polymp.errors import SetupError, check_choice
from polymp.interfaces.types import Module
from polymp.interfaces.weights import LayerLayout
from polymp.native import roles

NEUTRAL = "torch"
"""The backend whose names and layout are the neutral ones."""

STOCK_KINDS = {stock.kind: stock.role for stock in roles.STOCK_CLASSES.values() if stock.kind}
STOCK_KINDS |= {"linear": "linear", "plain": "other"}  # classes of several roles share these
_STOCK_TENSORS = re.compile(
    r"(weight|bias)(_(ih|hh|hr)(_l\d+(_reverse)?)?)?|running_(mean|var)|num_batches_tracked"
    r"|in_proj_(weight|bias)|[qkv]_proj_weight"
)
_SAME = LayerLayout()

_user_kinds: dict[type, str] = {}
_user_layouts: dict[tuple[str, str], LayerLayout] = {}


def register_rule(
    layer_type: type,
    *,
    like: str | None = None,
    framework: str | None = None,
    names: Mapping[str, str] | None = None,
    transposed: Collection[str] = (),
    role: roles.Role | None = None,
) -> None:
    """Say what a layer class of your own is, and how to port its tensors between frameworks.

    With the class alone, the rule says that its tensors are the same in every framework. A rule
    also covers subclasses, and lasts for the rest of the process. Give it before you make a trainer
    or a wrapper.

    Args:
        layer_type: The class of the layer.
        like: A stock kind of layer whose layout it follows in each framework, such as "linear",
            "embedding", "attention", "batch_norm" or "layer_norm". It also takes that kind's role.
        framework: A framework whose version of the layer differs from PyTorch's. Call once for
            each, with `names` or `transposed`.
        names: Maps PyTorch's name of a tensor to that framework's.
        transposed: PyTorch's names of the matrices that the framework keeps transposed.
        role: Its role in `Trainer.plan()["layers"]`. "norm", "softmax" and "loss" run in fp32.
            "linear", "head", "convolution", "attention" and "recurrent" promise that `forward` only
            multiplies by its weights, which it then gets rounded. Alone, it leaves layouts be.

    Raises:
        SetupError: `layer_type` is no class, `like`, `role` or `framework` is unknown, `like`
            and `framework` are both given, `framework` is PyTorch, or only one of `framework` and
            its differences is given.

    Example:
        >>> class Gate(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.w = nn.Parameter(ops.ones([2, 3]))
        >>> polymp.register_rule(Gate, framework="paddle", names={"w": "kernel"}, transposed=["w"])
        >>> report = polymp.save_weights(Gate(), "gate.pdparams")
        >>> report.renamed, report.transposed
        (['w -> kernel'], ['kernel'])
    """
    if not isinstance(layer_type, type):
        raise SetupError(f"layer_type is {layer_type!r}; it must be a class.")
    if like is not None:
        check_choice("like", like, STOCK_KINDS)
    if role is not None:
        check_choice("role", role, get_args(roles.Role))
    if bool(names or transposed) != (framework is not None) or (like and framework):
        raise SetupError("Give either like=, or framework= with names= or transposed=, or none.")
    kind = like or f"{layer_type.__module__}.{layer_type.__qualname__}"
    if framework is not None:
        name = registry.find(framework, "framework").name
        if name == NEUTRAL:
            raise SetupError("A rule says where another framework differs from PyTorch.")
        matrices = (transposed,) if isinstance(transposed, str) else tuple(transposed)
        _user_layouts[kind, name] = LayerLayout(dict(names or {}), matrices)
    if like or framework or not role:
        _user_kinds[layer_type] = kind
    if role or like not in (None, "plain"):
        roles.given_roles[layer_type] = role or STOCK_KINDS[kind]
    if role in roles.PRODUCTS:
        roles.given_products.add(layer_type)


def assign_kind(layer_type: type, kind: str) -> None:
    """Say by which stock kind's rule a class's tensors are converted, and nothing of its role."""
    _user_kinds[layer_type] = kind


def kind_of(layer: Module) -> str | None:
    """Return the kind of the layer's nearest class that has a rule or is stock, or else None."""
    if getattr(layer, "transposed_everywhere", False):  # a TransposedLinear after `parallelize`
        return "plain"
    for ancestor in type(layer).__mro__:
        if ancestor in _user_kinds:
            return _user_kinds[ancestor]
        if stock := roles.stock_class(ancestor):
            return stock.kind
    return None


def covers(kind: str | None, layer: Module, key: str) -> bool:
    """Whether the rule for `kind` applies to the layer's tensor `key`.

    A subclass, or weight norm, may add tensors of which a stock kind says nothing.
    """
    has_user_rule = any(ancestor in _user_kinds for ancestor in type(layer).__mro__)
    return kind is not None and (has_user_rule or bool(_STOCK_TENSORS.fullmatch(key)))


def is_known(kind: str | None) -> bool:
    return kind in STOCK_KINDS or kind in _user_kinds.values()


def layout_of(kind: str | None, framework: str) -> LayerLayout:
    """Return how the framework's version of a kind of layer differs from PyTorch's."""
    registered = _user_layouts.get((kind or "", framework))
    return registered or registry.specs()[framework].layer_layouts.get(kind or "", _SAME)


def unlike(framework: str) -> list[str]:
    """List the frameworks that lay out some stock layer in another way than this one."""
    return [other for other in registry.specs() if not agree(other, framework)]


def agree(first: str, second: str) -> bool:
    """Whether two frameworks lay out every stock layer alike."""
    return registry.specs()[first].layer_layouts == registry.specs()[second].layer_layouts
