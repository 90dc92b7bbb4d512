"""Watching the tensors that pass between a model's modules, and their gradients."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from polymp.distributed.mesh import current_mesh
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.arrays import is_floating, to_numpy
from polymp.native.patching import Patches
from polymp.recording.sketch import Sketch
from polymp.registry import backend
from polymp.support.tree import tree_leaves

Key: TypeAlias = tuple[str, str, str]
ENTERED = "entered"


class Activations:
    """Sketches of the layers' outputs and their gradients, on this rank and for one step.

    The sketches of a step's micro-batches are added up, each under its own salt.
    """

    def __init__(self, model: Module) -> None:
        self._layers = walking.first_names(model)
        self._model_patch = Patches(model, functools.partial(self._patch_layers, root=True))
        self._layer_patches = Patches(model, functools.partial(self._patch_layers, root=False))
        self.timeline: dict[Key, list[str]] = {}
        """What was seen, in forward order. A gradient maps to its tensor's readers."""
        self.sketches: dict[Key, Sketch] = {}
        self.passes = 0
        self._calls: Counter[str] = Counter()
        # Holding a tensor keeps its `id` from being reused.
        self._watched: dict[int, tuple[Tensor, Key]] = {}

    @contextlib.contextmanager
    def forward(self, root: bool = True) -> Iterator[None]:
        """Watch a forward pass. Without `root`, the caller hands the model's own call to `run`."""
        self.passes += 1
        self._calls.clear()
        try:
            with self._model_patch if root else contextlib.nullcontext(), self._layer_patches:
                yield
        finally:
            self._watched.clear()

    def _patch_layers(self, patches: Patches, root: bool) -> None:
        for name, layer in self._layers.items():
            if walking.is_callable(layer) and root == (name == ""):
                patches.wrap(layer, functools.partial(self.run, name))

    def clear(self) -> None:
        self.timeline, self.sketches, self.passes = {}, {}, 0

    def run(self, module: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not backend().autograd.is_recording():
            return forward(*args, **kwargs)
        self._calls[module] += 1
        call, layer = self._calls[module], self._layers[module]
        if walking.owns_parameters(layer) or not backend().modules.children(layer):
            for name, given in _named(call, (args, kwargs)):
                consumers = self._watch(given, ("input_grad", module, name))
                if consumers is not None and module not in consumers:
                    consumers.append(module)
        self.timeline.setdefault((ENTERED, module, ""), [])
        result = forward(*args, **kwargs)
        for name, output in _named(call, result):
            self.timeline.setdefault(("output", module, name), [])
            self._add(("output", module, name), self._salt(), output)
            self._watch(output, ("output_grad", module, name))
        return result

    def _watch(self, tensor: Tensor, key: Key) -> list[str] | None:
        """A tensor's gradient is recorded once, where it first appears. Returns its consumers."""
        autograd = backend().autograd
        # A hook on a weight would outlive the step.
        if not autograd.requires_grad(tensor) or getattr(tensor, "is_leaf", False):
            return None
        if id(tensor) not in self._watched:
            self._watched[id(tensor)] = tensor, key
            autograd.observe(tensor, functools.partial(self._add, key, self._salt()))
        return self.timeline.setdefault(self._watched[id(tensor)][1], [])

    def _salt(self) -> int:
        mesh = current_mesh()
        return zlib.crc32(b"%d %d %d" % (mesh.dp_rank, mesh.tp_rank, self.passes))

    def _add(self, key: Key, salt: int, tensor: Tensor) -> None:
        sketch = Sketch.of(to_numpy(tensor), salt=salt)
        self.sketches[key] = self.sketches[key] + sketch if key in self.sketches else sketch


def _named(call: int, tree: Any) -> list[tuple[str, Tensor]]:
    found = [leaf for leaf in tree_leaves(tree) if is_floating(leaf)]
    suffix = f" of call {call}" if call > 1 else ""
    return [((f"[{n}]" if n else "") + suffix, each) for n, each in enumerate(found)]
