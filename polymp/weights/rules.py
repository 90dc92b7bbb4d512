"""The kinds of layer, and how each framework lays each kind out."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from polymp import registry
from polymp.errors import SetupError, check_choice
from polymp.interfaces.types import Module
from polymp.interfaces.weights import LayerLayout

NEUTRAL = "torch"
"""The backend whose names and layout are the neutral ones."""

# By the name of a stock class. The frameworks agree on these but for the letter case.
_KINDS = {
    "batch_norm": r"(sync|fused)?batchnorm(\dd)?",
    "instance_norm": r"instancenorm\dd",
    "layer_norm": r"layernorm",
    "prelu": r"prelu",
    "embedding": r"(vocabparallel)?embedding",
    "recurrent": r"(simple)?(rnn|lstm|gru)(cell)?",
    "plain": r"conv(transpose)?\dd(transpose)?|groupnorm|rmsnorm",
    "linear": r"(\w+parallel|rewardmodel)?linear|vocabparallelhead",
}
_STOCK_TENSORS = re.compile(
    r"(weight|bias)(_[ih]h(_l\d+(_reverse)?)?)?|running_(mean|var)|num_batches_tracked"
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
) -> None:
    """Say how to port the tensors of a layer class of your own.

        polymp.register_rule(Positions)                 # the same in every framework
        polymp.register_rule(MyDense, like="linear")    # as each framework's own Linear
        polymp.register_rule(Gate, framework="paddle", names={"w": "kernel"}, transposed=["w"])

    Args:
        like: A stock kind, such as "linear", "embedding", "batch_norm" or "layer_norm".
        framework: One whose version of the layer differs from PyTorch's. Call once for each.
        names: From PyTorch's name of a tensor to that framework's.
        transposed: PyTorch's names of the matrices that it keeps transposed.
    """
    if not isinstance(layer_type, type):
        raise SetupError(f"layer_type is {layer_type!r}; it must be a class.")
    if like is not None:
        check_choice("like", like, _KINDS)
    if bool(names or transposed) != (framework is not None) or (like and framework):
        raise SetupError("Give either like=, or framework= with names= or transposed=, or none.")
    kind = like or f"{layer_type.__module__}.{layer_type.__qualname__}"
    if framework is not None:
        name = registry.find(framework, "framework").name
        if name == NEUTRAL:
            raise SetupError("A rule says where another framework differs from PyTorch.")
        matrices = (transposed,) if isinstance(transposed, str) else tuple(transposed)
        _user_layouts[kind, name] = LayerLayout(dict(names or {}), matrices)
    _user_kinds[layer_type] = kind


def kind_of(layer: Module) -> str | None:
    for ancestor in type(layer).__mro__:
        if ancestor in _user_kinds:
            return _user_kinds[ancestor]
        for kind, pattern in _KINDS.items() if is_stock(ancestor) else ():
            if re.fullmatch(pattern, ancestor.__name__.lower()):
                return kind
    return None


def covers(kind: str | None, layer: Module, key: str) -> bool:
    """A subclass, or weight norm, may add tensors of which a stock kind says nothing."""
    is_users = any(ancestor in _user_kinds for ancestor in type(layer).__mro__)
    return kind is not None and (is_users or bool(_STOCK_TENSORS.fullmatch(key)))


def is_known(kind: str | None) -> bool:
    return kind in _KINDS or kind in _user_kinds.values()


def is_stock(layer_type: type) -> bool:
    packages = "polymp.nn.", f"{registry.backend().spec.framework}.nn."
    return layer_type.__module__.startswith(packages)


def layout_of(kind: str | None, framework: str) -> LayerLayout:
    own = _user_layouts.get((kind or "", framework))
    return own or registry.specs()[framework].layer_layouts.get(kind or "", _SAME)


def agree(first: str, second: str) -> bool:
    """Whether two frameworks lay out every stock layer alike."""
    return registry.specs()[first].layer_layouts == registry.specs()[second].layer_layouts
