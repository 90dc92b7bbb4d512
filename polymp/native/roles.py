"""What each layer of a model is. Every feature that treats some layers specially asks here."""

from __future__ import annotations

import functools
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Literal, NamedTuple, TypeAlias

from polymp.interfaces.modules import ModelMethods, PortableLayer
from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.native.patching import unwrapped
from polymp.registry import backend

Role: TypeAlias = Literal[
    "linear", "head", "convolution", "embedding", "attention", "recurrent",
    "norm", "softmax", "loss", "dropout", "block", "other",
]  # fmt: skip
Author: TypeAlias = Literal["polymp", "framework", "user"]

PRODUCTS = ("linear", "head", "convolution", "embedding", "attention", "recurrent")
IN_FP32 = ("norm", "softmax", "loss")


class StockClass(NamedTuple):
    role: Role
    kind: str | None = None
    """The name of its weights' layout, under which a backend says how that differs."""


# By the lowercase names of the classes in `polymp.nn` and in the frameworks' `nn` packages.
STOCK_CLASSES = {
    r"(\w+parallel)?linear": StockClass("linear", "linear"),
    r"transposedlinear": StockClass("linear", "plain"),
    r"bilinear": StockClass("linear"),
    r"rewardmodellinear|vocabparallelhead": StockClass("head", "linear"),
    r"conv(transpose)?\dd(transpose)?": StockClass("convolution", "plain"),
    r"(vocabparallel)?embedding": StockClass("embedding", "embedding"),
    r"embeddingbag": StockClass("embedding"),
    r"multiheadattention": StockClass("attention", "attention"),
    r"(simple)?(rnn|lstm|gru)(cell)?": StockClass("recurrent", "recurrent"),
    r"(sync|fused)?batchnorm(\dd)?": StockClass("norm", "batch_norm"),
    r"instancenorm\dd": StockClass("norm", "instance_norm"),
    r"layernorm": StockClass("norm", "layer_norm"),
    r"groupnorm|rmsnorm": StockClass("norm", "plain"),
    r"prelu": StockClass("other", "prelu"),
}
# The last default, for the layers that model libraries define for themselves.
_BY_NAME: dict[Role, str] = {
    "norm": r"Norm(\d[dD])?$|(RMS|Layer|Group|Batch|Instance)Norm",
    "softmax": r"Softmax$",
    "loss": r"Loss$",
    "dropout": r"Dropout|DropPath|StochasticDepth",
}
_HEAD_NAMES = ("lm_head", "head")
_RATE = re.compile(r"p|.*drop.*")

given_roles: dict[type, Role] = {}
"""What `register_rule` has said."""
given_products: set[type] = set()
"""The user's classes whose `forward` does nothing with its weights but multiply by them."""


@dataclass(frozen=True, eq=False)
class LayerRole:
    """One row of the table."""

    name: str
    layer: Module
    role: Role
    author: Author
    """Whose code its `forward` is. Only the user's may write to a weight, or have side effects."""
    block: str | None
    """The name of the block that it is or lies in."""

    @property
    def is_product(self) -> bool:
        """Whether all that it does with its weights is known to be a product."""
        kind = type(self.layer)
        is_vouched = is_conv1d(self.layer) or not given_products.isdisjoint(kind.__mro__)
        is_known = self.author != "user" or (is_vouched and not _has_own_forward(self.layer))
        return self.role in PRODUCTS and is_known

    @property
    def only_multiplies(self) -> bool:
        """Whether it is a product that neither changes its weights nor keeps hold of them."""
        is_bag = hasattr(self.layer, "include_last_offset")  # it sums rows that are not rounded
        is_simple = not (
            backend().modules.children(self.layer) or is_bag or self.role == "recurrent"
        )
        return self.is_product and is_simple and walking.limited_table(self.layer) is None

    @property
    def methods(self) -> list[str]:
        """`forward`, and the other methods of the user's class, which it may checkpoint."""
        own = vars(type(self.layer)).items() if self.author == "user" else ()
        names = [name for name, each in own if inspect.isfunction(each) and name[:2] != "__"]
        return sorted({*names, "forward"} if walking.is_callable(self.layer) else names)


class Roles:
    """A model's layers, each once and parents first. It holds until the model's layers change."""

    def __init__(self, model: Module) -> None:
        self.model, layers = model, walking.first_names(model)
        roles = {id(layer): role_of(layer) for layer in layers.values()}
        roles |= {id(layer): "head" for layer in _heads(layers, roles)}
        blocks = {id(each) for each in _blocks(model, list(layers.values()), roles)}
        self._rows: dict[int, LayerRole] = {}
        self.blocks: list[Module] = []
        """The units of compiling and recomputing, whose weights ZeRO 3 gathers together."""
        block_names: dict[str, str | None] = {}
        for name, layer in layers.items():
            role, block = roles[id(layer)], block_names.get(name.rpartition(".")[0])
            if id(layer) in blocks and block is None:
                role, block = "block" if role == "other" else role, name
                self.blocks.append(layer)
            block_names[name] = block
            self._rows[id(layer)] = LayerRole(name, layer, role, author_of(layer), block)

    def __iter__(self) -> Iterator[LayerRole]:
        return iter(self._rows.values())

    def __getitem__(self, layer: Module) -> LayerRole:
        return self._rows[id(layer)]


def role_of(layer: Module) -> Role:
    """The role by the layer's nearest class that has a rule or is stock, or else by their names."""
    ancestors = type(layer).__mro__
    for ancestor in ancestors:
        if ancestor in given_roles:
            return given_roles[ancestor]
        if stock := stock_class(ancestor):
            return stock.role
    if is_conv1d(layer):
        return "linear"
    for role, pattern in _BY_NAME.items():
        if any(re.search(pattern, ancestor.__name__) for ancestor in ancestors):
            # A "ConvNorm" or a "PerceptualLoss" is made of other layers, which have their roles.
            inner = (each for child in sublayers(layer) for each in walking.distinct_layers(child))
            return "other" if any(map(walking.owns_parameters, inner)) else role
    return "other"


@functools.lru_cache(maxsize=1024)
def stock_class(layer_type: type) -> StockClass | None:
    name = layer_type.__name__.lower()
    patterns = STOCK_CLASSES.items() if is_stock(layer_type) else ()
    return next((stock for pattern, stock in patterns if re.fullmatch(pattern, name)), None)


def is_stock(layer_type: type) -> bool:
    """Whether the class comes with `polymp.nn` or with the framework's `nn` package."""
    return layer_type.__module__.startswith(("polymp.nn.", f"{backend().spec.framework}.nn."))


def is_conv1d(layer: Module) -> bool:
    """Whether it is the linear layer of transformers' GPT-2, whose weight is `[in, out]`."""
    kind = type(layer)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def author_of(layer: Module) -> Author:
    if _has_own_forward(layer):
        return "user"
    if type(layer).__module__.startswith(("polymp.nn.", "polymp.models.")):
        return "polymp"
    module = str(getattr(getattr(type(layer), "forward", None), "__module__", ""))
    return "framework" if module.partition(".")[0] == backend().spec.framework else "user"


def dropout_rates(layer: Module) -> dict[str, float]:
    """The dropout rates that a layer keeps, by attribute. Attention often keeps its own."""
    return {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, float) and _RATE.fullmatch(name)
        if name != "p" or role_of(layer) == "dropout"
    }


def sublayers(layer: Module) -> list[Module]:
    """The layers directly inside this one, apart from those that compute its weights."""
    found = backend().modules.children(layer).items()
    return [child for name, child in found if child is not None and name != "parametrizations"]


def _has_own_forward(layer: Module) -> bool:
    own = unwrapped(vars(layer).get("forward"))
    return own is not None and own != MethodType(getattr(type(layer), "forward"), layer)  # noqa: B009


def _heads(layers: dict[str, Module], roles: dict[int, Role]) -> list[Module]:
    """The linears that are named like an output head; if there is no head, the last of several."""
    linears = {name: layer for name, layer in layers.items() if roles[id(layer)] == "linear"}
    named = [layer for name, layer in linears.items() if name.rpartition(".")[2] in _HEAD_NAMES]
    if named or "head" in roles.values():
        return named
    plain = [
        layer
        for layer in linears.values()
        if isinstance(layer, PortableLayer) or type(layer) is backend().modules.linear
        if given_roles.keys().isdisjoint(type(layer).__mro__)
    ]
    return plain[1:][-1:]


def _blocks(model: Module, layers: list[Module], roles: dict[int, Role]) -> list[Module]:
    if given := [layer for layer in layers if roles[id(layer)] == "block"]:
        return given
    declared = ModelMethods.of(model).recompute_layers
    return list(declared() if declared else _repeated_children(model))


def _repeated_children(layer: Module) -> Iterator[Module]:
    """The outermost composite layers with weights, of which a list holds several of one class."""
    children = sublayers(layer)
    siblings = Counter(map(type, children))
    is_list = all(key.isdecimal() for key in backend().modules.children(layer))
    for child in children:
        inner = list(_repeated_children(child))
        is_repeated = is_list and siblings[type(child)] > 1 and walking.is_callable(child)
        # A stage of a network repeats too, but it is its blocks that are alike.
        if is_repeated and inner != sublayers(child) and walking.parameter_slots(child):
            yield child
        else:
            yield from inner
