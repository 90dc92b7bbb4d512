"""Dropout in a recorded run: off, or with masks that are the same on every backend."""

from __future__ import annotations

import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from polymp.comparing.recording.layer_calls import Activations
from polymp.comparing.trace import HELD_OFF, UNREAD
from polymp.distributed.mesh import Mesh, current_mesh
from polymp.interfaces.types import Array, Module, Shape, Tensor
from polymp.native import roles, walking
from polymp.native.arrays import tensor, to_numpy
from polymp.native.patching import Patches
from polymp.registry import backend

_STOCK_LAYER = re.compile(r"Dropout(?P<channels>[123][dD])?")


def without_dropout(model: Module) -> Patches:
    """Zero the rates that layers keep. A constant passed to a native function is out of reach."""
    random = current_mesh().random

    def zero_rates(patches: Patches) -> None:
        patches.override(random, "drops", False)
        for layer in walking.distinct_layers(model):
            for name in roles.dropout_rates(layer):
                patches.override(layer, name, 0.0)
            if (stock := _stock_dropout(layer)) and stock["channels"]:
                patches.wrap(layer, _pass_on)  # OneFlow's raises even at a rate of 0

    return Patches(model, zero_rates)


class SharedMasks:
    """Gives stock dropout layers and `polymp.ops.dropout` masks that NumPy draws.

    A mask depends on the step, the rank, its shape and how many of that shape came before it, but
    on no name. A rate that a layer hands to a native function, as stock attention does, cannot be
    given a mask. Such dropout is held off, and its rate goes into the trace to be compared.
    """

    def __init__(self, model: Module, mesh: Mesh, activations: Activations) -> None:
        self.patches = Patches(model, self._patch)
        self._mesh, self._activations = mesh, activations
        self.begin_step(1)

    def begin_step(self, step: int) -> None:
        self._step = step
        self._drawn: Counter[tuple[int, ...]] = Counter()
        self._numbers: dict[bytes, int] = {}

    def _patch(self, patches: Patches) -> None:
        patches.override(backend().kernels, "dropout", self._drop)
        for layer in walking.distinct_layers(patches.model):
            if _stock_dropout(layer):
                patches.wrap(layer, functools.partial(self._run_dropout_layer, layer))
            elif rates := roles.dropout_rates(layer):
                patches.wrap(layer, functools.partial(self._run_held_off, layer, rates))
                for name in rates:
                    patches.override(layer, name, 0.0)

    def _run_held_off(
        self, layer: Module, rates: dict[str, float], forward: Callable[..., Any], /,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        for name, rate in rates.items():
            if rate and layer.training:
                label = f"{HELD_OFF} {name}{'' if _is_read(type(layer), name) else UNREAD}"
                self._activations.note_dropout(label, rate, rate)
        return forward(*args, **kwargs)

    def _run_dropout_layer(
        self, layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not (layer.training and layer.p):
            return forward(*args, **kwargs)
        x, *addend = *args, *kwargs.values()
        is_scaled = getattr(layer, "mode", None) != "downscale_in_infer"
        dropped = self._drop(x, float(layer.p), _mask_shape(layer, x.shape), is_scaled)
        return sum((each for each in addend if each is not None), dropped)

    def _drop(
        self, x: Tensor, p: float, shape: Shape | None = None, is_scaled: bool = True
    ) -> Tensor:
        if _are_attention_weights(x):
            # The other run may keep this dropout inside a stock layer, where it is held off.
            self._activations.note_dropout(f"{HELD_OFF} attention", p, p)
            return x
        name, uniform = self._draw(tuple(shape or x.shape))
        self._activations.note_dropout(name, p, x)
        mask = (uniform >= p) * (1 / (1 - p) if is_scaled and p < 1 else 1.0)
        tensors = backend().tensors
        return x * tensor(mask, tensors.dtype(x), tensors.device(x))

    def _draw(self, shape: tuple[int, ...]) -> tuple[str, Array]:
        """Return the next mask's name, and its uniform numbers.

        They are drawn with the axes sorted by length, so that [batch, time, features] and
        [time, batch, features] lose the same elements.
        """
        axes = np.argsort(shape, kind="stable")
        lengths = tuple(sorted(length for length in shape if length != 1))
        # Recomputation rewinds the framework's generator to get a mask again. A few of that
        # generator's bits therefore tell a repeated call from a new one.
        kernels = backend().kernels
        bits = to_numpy(type(kernels).dropout(kernels, tensor(np.ones(64)), 0.5)).tobytes()
        call = bits + repr(lengths).encode()
        if call not in self._numbers:
            self._drawn[lengths] += 1
            self._numbers[call] = self._drawn[lengths]
        mesh, number = self._mesh, self._numbers[call]
        rank = mesh.dp_rank, mesh.pp_rank, (mesh.tp_rank + 1) * mesh.random.is_split
        generator = np.random.default_rng([self._step, *rank, number, *lengths])
        uniform = generator.random(sorted(shape)).transpose(np.argsort(axes))
        return f"mask {number} of {list(lengths)} in stage {mesh.pp_rank}", uniform


def _pass_on(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return (*args, *kwargs.values())[0]


def _is_read(layer_type: type, attribute: str) -> bool:
    """Whether a method of the class, other than its constructor, mentions the attribute."""
    return any(
        attribute in method.__code__.co_names
        for ancestor in layer_type.__mro__
        for name, member in vars(ancestor).items()
        if name != "__init__" and inspect.isfunction(member)
        if inspect.isfunction(method := inspect.unwrap(member))
    )


def _stock_dropout(layer: Module) -> re.Match[str] | None:
    """Match a layer that runs a stock dropout's `forward`. A user's own must not be replaced."""
    owner = next((each for each in type(layer).__mro__ if "forward" in vars(each)), object)
    return _STOCK_LAYER.fullmatch(owner.__name__) if roles.is_stock(owner) else None


def _mask_shape(layer: Module, shape: Shape) -> Shape:
    """Return the shape of a stock layer's mask, which is 1 along the axes that it drops whole."""
    match, axes = _stock_dropout(layer), getattr(layer, "axis", None)
    if match and match["channels"]:
        axes = 0, getattr(layer, "data_format", "NC").index("C")
    if axes is None:
        return shape
    return [length if axis in np.atleast_1d(axes) else 1 for axis, length in enumerate(shape)]


def _are_attention_weights(x: Tensor) -> bool:
    """Whether `x` has at least three axes, and rows that a softmax could have made."""
    if len(x.shape) < 3:
        return False
    values = to_numpy(x).astype(np.float32)
    totals = values.sum(-1)
    is_whole, is_masked = abs(totals - 1) < 0.02, totals == 0
    return bool((values >= 0).all() and is_whole.any() and (is_whole | is_masked).all())
