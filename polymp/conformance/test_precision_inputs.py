"""What is rounded on the way in: time steps, masks, and tensors that are not ordinary."""

import numpy as np
import pytest

import polymp
from polymp import nn, ops, tensor, to_numpy
from polymp.conformance.reference import rounded
from polymp.conformance.samples import (
    assert_close,
    assert_equal,
    each_engine,
    framework,
    grad,
    module,
    native_layer,
    normal,
)
from polymp.conformance.test_precision import half_precisions, modes
from polymp.native import walking

LOWEST = np.finfo(np.float32).min
MASK = np.float32([[0, LOWEST], [LOWEST, LOWEST]])
ATTENTION = [[1, 0], [0.5, 0.5]]
STEPS = np.float32([937, 998.39])


def sine():
    return module(lambda self, t: framework().sin(t))


def native_softmax(scores):
    return framework().nn.functional.softmax(scores, -1)


@half_precisions
def test_precision_lets_inputs_reach_an_fp32_layer_unrounded(precision):
    def forward(self, t, x):
        return self.block(t * 1), self.linear(x)

    block = module(lambda self, t: self.time(t) * self.factor, time=sine(), factor=[1.0])
    model, x = module(forward, block=block, linear=native_layer("Linear", 3, 3)), normal(2, 3)
    for emulate in modes():
        wrapped = polymp.PrecisionWrapper(model, precision, keep_fp32="time", emulate=emulate)
        sines, y = wrapped(tensor(STEPS), tensor(x))
        assert_close(sines, [0.721, -0.594], 1e-3)
        assert_equal(y, to_numpy(wrapped(tensor(STEPS), tensor(rounded(x, precision)))[1]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_precision_lets_inputs_reach_a_norm_unrounded(dtype):
    model, x = nn.Sequential(native_layer("LayerNorm", 3)), np.float32([[1000, 1001, 1002]])
    for emulate in modes():
        wrapped = polymp.PrecisionWrapper(model, "bf16", emulate=emulate)
        assert_equal(wrapped(tensor(x, dtype)), to_numpy(model(tensor(x))))


def test_precision_keeps_a_norm_with_an_activation_in_fp32():
    class ActivatedNorm(type(native_layer("BatchNorm1d", 3))):
        def forward(self, x):
            return self.activation(super().forward(x))

    model, x = ActivatedNorm(3), tensor(normal(4, 3))
    model.activation = native_layer("ReLU")
    walking.move_(model, polymp.current_mesh().device)
    for emulate in modes():
        assert_equal(polymp.PrecisionWrapper(model, emulate=emulate)(x), to_numpy(model(x)))


def test_precision_keeps_the_successor_of_a_layer_in_fp32():
    model = module(lambda self, t: self.time(t), time=sine())
    wrapped = polymp.PrecisionWrapper(model, "bf16", keep_fp32="time")
    wrapped(tensor(STEPS))
    model.time = module(lambda self, t: t * self.factor, factor=[1.001])
    assert_equal(wrapped(tensor(STEPS)), STEPS * np.float32(1.001))


@each_engine
def test_trainer_leaves_inputs_as_they_are_if_asked(engine):
    def first_loss(**options):
        model = module(lambda self, t: framework().sin(t) * self.factor, factor=[1.0])
        trainer = polymp.Trainer(
            model, lambda m, t: ops.sum(m(t)), precision="bf16", engine=engine, **options
        )
        return trainer.step(STEPS[:1]).loss

    assert first_loss(cast_inputs=False) == pytest.approx(0.721, abs=5e-3)
    assert first_loss() == pytest.approx(-0.193, abs=5e-3)


def test_precision_leaves_inputs_as_they_are_if_asked():
    seen, x = [], normal(2, 3)
    inner = native_layer("Linear", 3, 3)
    model = module(lambda self, x: seen.append(x) or self.inner(x), inner=inner, unused=[1.0])
    for emulate in modes():
        given = tensor(x)
        y = polymp.PrecisionWrapper(model, emulate=emulate, cast_inputs=False)(given)
        assert seen[-1] is given
        assert_equal(y, to_numpy(polymp.PrecisionWrapper(model, emulate=emulate)(given)))
    with pytest.raises(polymp.SetupError, match="cast_inputs"):
        polymp.PrecisionWrapper(model, cast_inputs="no")


def attending():
    """A product, so that its inputs are rounded."""
    layer = module(lambda self, x, mask: native_softmax(x * self.factor + mask), factor=[1.0])
    polymp.register_rule(type(layer), role="attention")
    return layer


@half_precisions
@pytest.mark.parametrize("source", ["input", "input beside a norm", "state", "weight", "layer"])
def test_precision_keeps_a_mask_finite(precision, source):
    def build(like):
        lowest = framework().finfo(like.dtype).min
        return tensor(np.float32(MASK < 0), ops.dtype(like)) * lowest

    def forward(self, x, mask):
        if source == "state":
            mask = build(self.norm(x))
        elif source == "weight":
            mask = build(next(iter(self.parameters())))
        elif source == "layer":
            mask = self.bias(x)
        return self.attend(x, mask)

    layers = {"attend": attending()}
    layers["bias"] = module(lambda self, x: tensor(MASK) + self.shift, shift=[0.0])
    polymp.register_rule(type(layers["bias"]), role="attention")
    if source != "input":
        layers["norm"] = native_layer("LayerNorm", 2)
    for emulate in modes():
        model = module(forward, **layers)
        wrapped = polymp.PrecisionWrapper(model, precision, emulate=emulate)
        y = wrapped(tensor([[1.0, 2.0], [-20.0, -21.0]]), tensor(MASK))
        assert_close(y, ATTENTION)
        ops.sum(y * y).backward()
        assert np.isfinite(grad(model.attend.factor)).all()


@half_precisions
def test_precision_tells_a_mask_from_an_infinity(precision):
    values = [LOWEST, -np.inf, np.inf, np.nan, -1e6, -LOWEST]
    finite = [True, False, False, False, precision == "bf16", False]
    for emulate in modes():
        for fp32_outputs in (True, False):
            options = {"emulate": emulate, "fp32_outputs": fp32_outputs}
            y = polymp.PrecisionWrapper(nn.Identity(), precision, **options)(tensor(values))
            assert np.isfinite(to_numpy(y)).tolist() == finite


@each_engine
def test_trainer_takes_a_mask_and_still_skips_an_overflow(engine):
    def loss(model, batch):
        return ops.sum(model(batch["x"], batch["mask"])[:, :1])

    options = {"precision": "fp16", "engine": engine, "loss_scale": polymp.LossScaler(8)}
    trainer = polymp.Trainer(attending(), loss, **options)
    good = trainer.step({"x": np.float32([[1, 2], [3, 4]]), "mask": MASK})
    assert (good.loss, good.skipped) == (1.5, False)
    assert trainer.step({"x": np.float32([[1, 2], [-1e5, 4]]), "mask": MASK}).skipped


@half_precisions
def test_precision_takes_empty_strided_and_scalar_tensors(precision):
    def forward(self, empty, strided, scalar):
        return empty + self.marker, self.inner(strided) * scalar

    model = module(forward, marker=np.empty(0), inner=native_layer("Linear", 3, 2))
    x = normal(3, 4)
    for emulate in modes():
        wrapped = polymp.PrecisionWrapper(model, precision, emulate=emulate)
        empty, scalar = tensor(np.empty(0, np.float32)), ops.sum(tensor([2.0]))
        nothing, y = wrapped(empty, ops.transpose(tensor(x), 0, 1), scalar)
        assert tuple(nothing.shape) == (0,)
        assert_close(y, to_numpy(wrapped(empty, tensor(x.T.copy()), scalar)[1]), 1e-2)
        ops.sum(y).backward()
        assert_equal(grad(model.inner.bias), [8 * (1 + modes().index(emulate))] * 2)
