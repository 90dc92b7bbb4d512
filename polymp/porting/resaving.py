"""Saving a loaded port again, which takes no capture: its program is known."""

from __future__ import annotations

from dataclasses import replace

from polymp.errors import SetupError
from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.native.arrays import numpy_dtype, to_numpy
from polymp.porting.building import build
from polymp.porting.checking import first_name
from polymp.porting.folder import Capture, ModelFolder
from polymp.porting.program import Alias, Layer, Program, TensorInfo, joined
from polymp.porting.sample import check_sample, resampled
from polymp.registry import backend
from polymp.support.listing import abridged


def changes_of(model: Module, program: Program) -> list[str]:
    """List the layers and tensors that are no longer the program's."""
    found = {
        joined(first_name(program, slot.name.rpartition(".")[0]), slot.key): slot.tensor
        for slot in walking.slots(model)
    }
    layers = {first_name(program, name) for name, _ in walking.walk(model)}
    changed = (found.keys() ^ program.tensors.keys()) | (layers - program.layers.keys())
    for name, listed in program.tensors.items() if not changed else ():
        if isinstance(listed, Alias):
            changed |= set() if found[name] is found[listed.of] else {name}
        elif tuple(found[name].shape) != listed.shape:
            changed.add(name)
    return sorted(changed)


def resaved(model: Module, opened: ModelFolder) -> Capture:
    """Return the folder's program, with the model's present weights, modes and frozen weights."""
    program = opened.program
    if changed := changes_of(model, program):
        raise SetupError(
            f"The port has other layers than it was loaded with: {abridged(changed, 3)}. After "
            "add_lora call merge_lora, and after a split use trainer.whole_model(). For layers of "
            "your own, polymp.save_weights keeps the weights."
        )
    slots, live = {slot.name: slot for slot in walking.slots(model)}, dict(walking.walk(model))
    tensors, arrays = dict(program.tensors), {}
    for name, info in program.tensors.items():
        if isinstance(info, TensorInfo):
            arrays[name] = to_numpy(slots[name].tensor).astype(numpy_dtype(info.dtype), copy=False)
            if slots[name].is_parameter:
                is_trained = backend().autograd.requires_grad(slots[name].tensor)
                tensors[name] = replace(info, role="parameter" if is_trained else "frozen")
    layers = {
        name: replace(layer, training=live[name].training) if isinstance(layer, Layer) else layer
        for name, layer in program.layers.items()
    }
    program = replace(program, layers=layers, tensors=tensors)
    sample = resampled(model, program.signature, opened.sample())
    # A hook, or a layer that was swapped for one like it, is in the outputs and not in the program.
    gap = check_sample(build(program, arrays.__getitem__), program.signature, sample)
    checked = f"On the sample, the saved port's outputs differ from this one's by {gap:.1e}."
    return Capture(program, arrays, sample, [checked], opened.companions())
