"""A model's own checkpointing, methods, threads and copies, in a wrapper's precision."""

import copy
import functools
import importlib
import pickle
import threading

import numpy as np
import pytest

import polymp
from polymp import nn, ops, tensor, to_numpy
from polymp.conformance.reference import rounded
from polymp.conformance.samples import (
    arrays,
    assert_equal,
    framework,
    grad,
    mlp_batch,
    module,
    mse,
    native_layer,
    normal,
)
from polymp.conformance.test_patching import unit_linear
from polymp.conformance.test_precision import modes
from polymp.native import walking


def checkpoints():
    """Each of the framework's own ways to recompute a function."""
    name = framework().__name__
    if hasattr(framework(), "optimizer"):
        function = importlib.import_module(f"{name}.distributed.fleet.utils").recompute
    else:
        function = importlib.import_module(f"{name}.utils.checkpoint").checkpoint
    if "use_reentrant" not in function.__doc__:
        return [function]
    return [functools.partial(function, use_reentrant=each) for each in (False, True)]


def call(function, *args):
    return function(*args)


def own_product(x):
    return ops.tanh(x @ ops.full([6, 6], 0.101)) + x


def polymps_product(x):
    return ops.tanh(ops.matmul(x, ops.full([6, 6], 0.101))) + x


class Checkpointing(nn.Module):
    """It recomputes layers, a method and a plain function, in half precision and in fp32."""

    def __init__(self, checkpoint, function=own_product):
        super().__init__()
        self.checkpoint, self.function = checkpoint, function
        self.first, self.last = nn.Linear(5, 6), nn.Linear(6, 3)
        self.block = nn.Sequential(
            native_layer("Linear", 6, 6), native_layer("LayerNorm", 6), nn.Linear(6, 6)
        )
        self.kept = module(lambda kept, x: checkpoint(kept.inner, x), inner=nn.Linear(6, 6))
        for number, parameter in enumerate(self.parameters()):
            polymp.backend().tensors.copy_(
                parameter, tensor(normal(*parameter.shape, seed=number) / 3)
            )

    def forward(self, x):
        x = self.kept(self.checkpoint(self.block, self.first(x)))
        x = self.checkpoint(self.mix, x)
        return self.last(self.checkpoint(self.function, x))

    def mix(self, x):
        return ops.tanh(ops.matmul(x, self.block[0].weight))


def attributes(model):
    layers = walking.distinct_layers(model)
    return [(list(vars(each)), type(polymp.backend().modules.parameters(each))) for each in layers]


def gradients(model):
    return {name: grad(parameter) for name, parameter in model.named_parameters()}


def precision_modes(precision):
    return [None] if precision == "fp8" else modes()


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_precision_holds_in_the_models_own_checkpointing(precision):
    def run(checkpoint, emulate):
        model = Checkpointing(checkpoint)
        wrapped = polymp.PrecisionWrapper(model, precision, keep_fp32="kept", emulate=emulate)
        before = attributes(model)
        loss = ops.sum(wrapped(tensor(normal(4, 5))) ** 2)
        assert attributes(model) == before
        loss.backward()
        assert attributes(model) == before
        return gradients(model)

    for emulate in precision_modes(precision):
        for checkpoint in checkpoints():
            assert_equal(run(checkpoint, emulate), run(call, emulate))


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_trainer_keeps_its_precision_in_the_models_own_checkpointing(precision):
    def run(checkpoint, emulate):
        options = {"precision": precision, "keep_fp32": "kept", "emulate": emulate}
        model = Checkpointing(checkpoint, polymps_product)
        trainer = polymp.Trainer(model, mse, optimizer=polymp.SGD(0.1), engine="eager", **options)
        for seed in range(2):
            trainer.step(mlp_batch(seed))
        return arrays(trainer.state_dict())

    for emulate in precision_modes(precision):
        for checkpoint in checkpoints():
            assert_equal(run(checkpoint, emulate), run(call, emulate))


@pytest.mark.parametrize("way", ["hook", "attribute"])
def test_precision_holds_for_a_loss_of_values_that_the_model_does_not_return(way):
    def run(checkpoint, emulate):
        def keep(layer, x):
            layer.kept = ops.sum(x * x)
            return x

        taken, last = [], module(keep) if way == "attribute" else nn.Identity()
        polymp.init(seed=0)
        block = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), last)
        model = module(
            lambda m, x: checkpoint(m.block, m.first(x)), first=nn.Linear(5, 5), block=block
        )
        if way == "hook":
            register = (
                getattr(last, "register_forward_post_hook", None) or last.register_forward_hook
            )
            register(lambda _, __, output: taken.append(ops.sum(output * output)))
        polymp.PrecisionWrapper(model, "bf16", emulate=emulate)(tensor(normal(4, 5)))
        (taken[0] if taken else last.kept).backward()
        return gradients(model)

    for emulate in precision_modes("bf16"):
        assert_equal(run(checkpoints()[0], emulate), run(call, emulate))


def test_precision_gives_each_model_of_one_backward_pass_its_own():
    def run(checkpoint):
        models = [Checkpointing(checkpoint) for _ in "abc"]
        wrapped = map(polymp.PrecisionWrapper, models[:2], ["bf16", "fp16"])
        x = tensor(normal(4, 5))
        outer = checkpoint(models[2].block, models[2].first(x))[:, :5]
        first, second = (ops.sum(each(outer)) for each in wrapped)
        (first + second).backward()
        return gradients(models[2].block)

    # Only the order of a sum of two gradients could differ, and that does not change it.
    assert_equal(run(checkpoints()[0]), run(call))


def test_precision_keeps_models_side_by_side_apart():
    def run(checkpoint):
        models = [Checkpointing(checkpoint) for _ in "abc"]
        wrapped = map(polymp.PrecisionWrapper, models, ["fp32", "bf16", "fp16"])
        sum(ops.sum(each(tensor(normal(4, 5)))) for each in wrapped).backward()
        return [gradients(model) for model in models]

    for checkpoint in checkpoints():
        for found, expected in zip(run(checkpoint), run(call), strict=True):
            assert_equal(found, expected)


def test_precision_refuses_a_recomputed_product_of_no_layer():
    for checkpoint in checkpoints():
        wrapped = polymp.PrecisionWrapper(Checkpointing(checkpoint, polymps_product), "bf16")
        # Paddle wraps the error, and leaves gradients off after it.
        with pytest.raises(Exception, match="its precision is unknown"), framework().enable_grad():
            ops.sum(wrapped(tensor(normal(4, 5)))).backward()


def test_precision_lets_go_of_a_model_whose_backward_pass_fails():
    def fail(gradient):
        raise ValueError("on purpose")

    def forward(self, x):
        hidden = self.inner(x)
        polymp.backend().autograd.observe(hidden, fail)
        return hidden * 1

    model, x = module(forward, inner=unit_linear()), tensor([[1.001]])
    before = attributes(model)
    with pytest.raises(Exception, match="on purpose") as traceback_holder:
        ops.sum(polymp.PrecisionWrapper(model, "bf16")(x)).backward()
    assert_equal(model.inner(x), to_numpy(x))
    assert attributes(model) == before
    del traceback_holder


def test_precision_shows_a_backward_hook_the_parameter():
    model, seen = nn.Sequential(nn.Linear(1, 1), unit_linear()), []
    polymp.backend().autograd.on_grad(model[1].bias, lambda: seen.append(model[1].bias.grad))
    ops.sum(polymp.PrecisionWrapper(model, "bf16")(tensor([[1.0]]))).backward()
    assert_equal(seen[0], [1.0])


class Generating(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.temperature = unit_linear(), 1.0

    def forward(self, x):
        return self.inner(x)

    def generate(self, x):
        """Make some text."""
        return self.inner(x) * self.temperature

    def stream(self, x):
        while x is not None:
            x = yield self.inner(x)
        return "done"

    def twin(self):
        return copy.deepcopy(self)


def test_precision_wrapper_has_the_models_methods_and_attributes():
    x = tensor([[1.06]])
    for emulate in modes():
        model = Generating()
        wrapped = polymp.PrecisionWrapper(model, "bf16", emulate=emulate)
        assert ops.dtype(wrapped.generate(x)) == "float32"
        assert_equal(wrapped.generate(x=x), [[1.0625]])
        assert (wrapped.inner, wrapped.generate.__doc__) == (model.inner, "Make some text.")
        wrapped.temperature = 2.0
        assert_equal(wrapped.generate(x), [[2.125]])
        assert_equal(model.generate(x), to_numpy(x) * 2)
        stream = wrapped.stream(x)
        assert_equal(next(stream), [[1.0625]])
        assert_equal(model(x), to_numpy(x))
        assert_equal(stream.send(x * 2), [[2.125]])
        assert list(stream) == []
        with pytest.raises(AttributeError, match="missing"):
            _ = wrapped.missing


def test_precision_is_in_a_copy_of_the_wrapper_and_in_no_copy_of_the_model():
    wrapped, x = polymp.PrecisionWrapper(Generating(), "bf16"), tensor([[1.06]])
    assert_equal(wrapped.twin()(x), to_numpy(x))
    for twin in copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)):
        polymp.backend().tensors.copy_(twin.inner.weight, tensor([[2.0]]))
        assert_equal(twin.generate(x), [[2.125]])
        assert_equal(twin.module(x), to_numpy(x) * 2)
        assert_equal(wrapped(x), [[1.0625]])


def test_precision_gives_each_thread_that_of_its_own_call():
    entered, may_leave, results = threading.Semaphore(0), {}, {}

    def forward(self, x, name):
        entered.release()
        assert may_leave[name].wait(60)
        return self.portable(self.inner(x))

    model, x = module(forward, inner=unit_linear(), portable=nn.Linear(1, 1)), [[1.0603]]
    for parameter, value in (model.portable.weight, [[1.0]]), (model.portable.bias, [0.0]):
        polymp.backend().tensors.copy_(parameter, tensor(value))
    before = attributes(model)
    calls = {name: polymp.PrecisionWrapper(model, name) for name in ("bf16", "fp16")}
    calls["fp32"], threads = model, {}

    def run(name):
        results[name] = to_numpy(calls[name](tensor(x), name))

    for name in calls:
        may_leave[name], threads[name] = threading.Event(), threading.Thread(None, run, args=[name])
        threads[name].start()
        assert entered.acquire(timeout=60)
    for name in ("fp32", "bf16", "fp16"):  # the wrapper that came first leaves first
        may_leave[name].set()
        threads[name].join()
    x = np.float32(x)
    assert_equal(results, {"fp32": x, "bf16": rounded(x, "bf16"), "fp16": rounded(x, "fp16")})
    assert attributes(model) == before


def test_scaling_refuses_a_gradient_penalty_unless_its_linears_are_left_out():
    def penalty(wrapped):
        x = nn.Parameter(normal(4, 5))
        differentiate = getattr(framework(), "grad", None) or framework().autograd.grad
        (slope,) = differentiate(ops.sum(wrapped(x)), x, create_graph=True)
        ops.sum(slope * slope).backward()

    layers = {"critic": native_layer("Linear", 5, 1), "other": native_layer("Linear", 5, 5)}
    model = module(lambda self, x: self.critic(x), **layers)
    with pytest.raises(Exception, match="no second derivative"):
        penalty(polymp.PrecisionWrapper(model, "fp8", fp8=polymp.FP8(layers="critic")))
    penalty(polymp.PrecisionWrapper(model, "fp8", fp8=polymp.FP8(layers=iter(["other"]))))
    assert_equal(grad(model.critic.weight), 8 * rounded(to_numpy(model.critic.weight), "bf16"))


def test_scaling_follows_a_new_linear_until_a_state_holds_the_records():
    model, x = module(lambda self, x: self.inner(x), inner=unit_linear()), tensor([[1.06]])
    wrapped, state = polymp.PrecisionWrapper(model, "fp8"), polymp.ScalingState()
    wrapped.inner = unit_linear()
    assert_equal(wrapped(x), [[1.0]])  # bf16 alone would give 1.0625
    state.register(wrapped)
    model.inner = unit_linear()
    with pytest.raises(polymp.SetupError, match="inner would run in FP8, but came after"):
        wrapped(x)
