"""What polymp changes in a model lasts for a call, and follows the model's own changes."""

import copy
import threading

import numpy as np

import polymp
from polymp import nn, tensor
from polymp.conformance.samples import assert_equal, mlp_batch, module, mse, native_layer
from polymp.native import walking
from polymp.native.patching import Patches


def unit_linear():
    layer = native_layer("Linear", 1, 1)
    for parameter, value in (layer.weight, [[1.0]]), (layer.bias, [0.0]):
        polymp.backend().tensors.copy_(parameter, tensor(value))
    return layer


def test_precision_patches_are_declared_once_and_again_after_a_layer_changes():
    model, asked = module(lambda self, x: self.inner(x), inner=unit_linear()), []

    def doubling(patches):
        asked.append(model.inner)
        patches.wrap(model.inner, lambda forward, x: forward(x) * 2)

    patches = Patches(model, doubling)
    for replaces, times_asked in (False, 1), (False, 1), (True, 2):
        if replaces:
            model.inner = unit_linear()
        with patches, patches:
            assert_equal(model(tensor([[1.0]])), [[2.0]])
        assert_equal(model(tensor([[1.0]])), [[1.0]])
        assert len(asked) == times_asked


def test_trainer_leaves_the_model_as_it_was_between_steps():
    model = nn.Sequential(native_layer("Linear", 5, 7), nn.LayerNorm(7), nn.Linear(7, 3))

    def attributes():
        tables = map(polymp.backend().modules.parameters, walking.distinct_layers(model))
        return [list(vars(each)) for each in walking.distinct_layers(model)], [*map(type, tables)]

    before = attributes()
    trainer = polymp.Trainer(model, mse, precision="bf16", recompute="0", engine="eager")
    trainer.step(mlp_batch(0))
    assert attributes() == before


def test_precision_wrapper_serves_two_threads_and_then_lets_go():
    inside, results = threading.Barrier(2, timeout=60), []

    def compute(self, x):
        if threading.current_thread() is not threading.main_thread():
            inside.wait()
        return self.inner(x + 0.001)

    model = module(compute, inner=unit_linear())
    wrapped = polymp.PrecisionWrapper(model, "bf16", emulate=True)
    threads = [
        threading.Thread(target=lambda: results.append(polymp.to_numpy(wrapped(tensor([[1.0]])))))
        for _ in "ab"
    ]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert_equal(np.array(results), [[[1.0]]] * 2)
    assert_equal(model(tensor([[1.0]])), np.float32([[1.0]]) + np.float32(0.001))


def test_scaling_a_deep_copy_of_a_wrapper_still_runs_in_fp8():
    layer = nn.Linear(1, 1, bias=False)
    polymp.backend().tensors.copy_(layer.weight, tensor([[1.0]]))
    wrapped = polymp.PrecisionWrapper(layer, "fp8", emulate=True)
    for each in wrapped, copy.deepcopy(wrapped):
        assert_equal(each(tensor([[1.06]])), [[1.0]])  # bf16 alone would give 1.0625
