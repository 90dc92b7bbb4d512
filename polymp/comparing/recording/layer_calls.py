"""Watching the tensors that pass between a model's modules, and their gradients."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from polymp.comparing import views
from polymp.comparing.sketch import Sketch
from polymp.comparing.trace import Item, Key
from polymp.distributed.mesh import current_mesh
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.arrays import is_floating, to_numpy
from polymp.native.patching import Patches
from polymp.registry import backend
from polymp.support.tree import tree_leaves

Event: TypeAlias = tuple[str, str, str]
"""An item's key, or the entry into a module."""
ENTERED = "entered"
_HALF = {"bfloat16": "bf16", "float16": "fp16"}


class Activations:
    """Sketches of the layers' outputs and their gradients, on this rank and for one step.

    The sketches of a step's micro-batches are added up, each under its own salt.
    """

    def __init__(self, model: Module, evaluates: bool = False) -> None:
        self._evaluates = evaluates
        self._layers: dict[str, Module] = {"": model}
        self._model_patch = Patches(model, functools.partial(self._patch_layers, root=True))
        self._layer_patches = Patches(model, functools.partial(self._patch_layers, root=False))
        self.timeline: dict[Event, list[str]] = {}
        """What was seen, in forward order. A gradient maps to its tensor's readers."""
        self.items: dict[Key, Item] = {}
        self.passes = 0
        self.watches_inputs = False
        """Whether to sketch every layer's input too. One step of that suffices to place a fault."""
        self.autocast: str | None = None
        """The precision of the framework's own autocast, once a layer has run under that."""
        self._running: list[str] = []
        self._calls: Counter[str] = Counter()
        # Holding a tensor keeps its `id` from being reused.
        self._watched: dict[int, tuple[Tensor, Key]] = {}

    @contextlib.contextmanager
    def forward(self, root: bool = True, layers: bool = True) -> Iterator[None]:
        """Watch a forward pass. Without `root`, the caller hands the model's own call to `run`."""
        self.passes += 1
        self._calls.clear()
        try:
            nothing = contextlib.nullcontext()
            with self._model_patch if root else nothing, self._layer_patches if layers else nothing:
                yield
        finally:
            self._watched.clear()

    def _patch_layers(self, patches: Patches, root: bool) -> None:
        self._layers = walking.first_names(patches.model)
        for name, layer in self._layers.items():
            if walking.is_callable(layer) and root == (name == ""):
                patches.wrap(layer, functools.partial(self.run, name))

    def clear(self) -> None:
        self.timeline, self.items, self.passes = {}, {}, 0

    def run(self, module: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (self._evaluates or backend().autograd.is_recording()):
            return forward(*args, **kwargs)
        self._calls[module] += 1
        call, layer = self._calls[module], self._layers[module]
        if walking.owns_parameters(layer) or not backend().modules.children(layer):
            for name, given in _named(call, (args, kwargs)):
                consumers = self._watch(given, ("input_grad", module, name))
                if consumers is not None and module not in consumers:
                    consumers.append(module)
        self.timeline.setdefault((ENTERED, module, ""), [])
        if self.watches_inputs or not module:
            tensors = filter(backend().tensors.is_tensor, tree_leaves((args, kwargs)))
            for first in itertools.islice(tensors, 1):
                self._note(("input", module, _call_suffix(call)), first)
        self._running.append(module)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._running.pop()
        self.note_result(module, result, call)
        return result

    def note_result(self, module: str, result: Any, call: int = 1) -> None:
        tensors = backend().tensors
        for name, output in _named(call, result):
            self._note(("output", module, name), output)
            self._watch(output, ("output_grad", module, name))
            precision = _HALF.get(tensors.dtype(output))
            if precision and backend().kernels.is_autocasting(tensors.device(output)):
                self.autocast = precision

    def note_dropout(self, name: str, rate: float, given: Tensor | float) -> None:
        """Note a dropout, with its input, in the layer that is running in a watched pass."""
        if self._running:
            self._note(("dropout", self._running[-1], name), given, rate)

    def _note(self, key: Key, tensor: Tensor | float, rate: float = 0.0) -> None:
        self.timeline.setdefault(key, [])
        self._add(key, self._salt(), tensor, rate)

    def _watch(self, tensor: Tensor, key: Key) -> list[str] | None:
        """A tensor's gradient is recorded once, where it first appears. Returns its consumers."""
        autograd = backend().autograd
        # A hook on a weight would outlive the step.
        if (
            self._evaluates
            or not autograd.requires_grad(tensor)
            or getattr(tensor, "is_leaf", False)
        ):
            return None
        if id(tensor) not in self._watched:
            self._watched[id(tensor)] = tensor, key
            autograd.observe(tensor, functools.partial(self._add, key, self._salt()))
        return self.timeline.setdefault(self._watched[id(tensor)][1], [])

    def _salt(self) -> int:
        mesh = current_mesh()
        return zlib.crc32(b"%d %d %d" % (mesh.dp_rank, mesh.tp_rank, self.passes))

    def _add(self, key: Key, salt: int, tensor: Tensor | float, rate: float = 0.0) -> None:
        values = to_numpy(tensor)
        shape, start = values.shape, [0] * values.ndim
        others = {
            view: views.sketch_in(view, shape, start, values, salt)
            for view in views.of_activation(shape)
        }
        positives = int((values > 0).sum()) if key[0] == "output" else 0
        sketch = Sketch.of(values, salt=salt)
        accumulate(self.items, Item(*key, sketch, (), shape, others, rate, positives))


def accumulate(items: dict[Key, Item], part: Item) -> None:
    items[part.key] = items[part.key] + part if part.key in items else part


def _call_suffix(call: int) -> str:
    return f" of call {call}" if call > 1 else ""


def _named(call: int, tree: Any) -> list[tuple[str, Tensor]]:
    found = [leaf for leaf in tree_leaves(tree) if is_floating(leaf)]
    return [((f"[{n}]" if n else "") + _call_suffix(call), each) for n, each in enumerate(found)]
