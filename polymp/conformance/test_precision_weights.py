"""Weights that the model changes, computes from others, or keeps frozen in half precision."""

import numpy as np
import pytest

import polymp
from polymp import nn, ops, tensor, to_numpy
from polymp.conformance.reference import rounded
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    framework,
    grad,
    module,
    native_layer,
    normal,
)
from polymp.conformance.test_precision import DTYPES, half_precisions, modes
from polymp.native import walking


def no_grad():
    return polymp.backend().autograd.no_grad()


def filled(model):
    """Give a model the same weights each time."""
    for number, slot in enumerate(walking.parameter_slots(model)):
        values = normal(*slot.tensor.shape, seed=number) / 2
        polymp.backend().tensors.copy_(slot.tensor, tensor(values))
    return model


def freeze(model, dtype=None):
    tensors = polymp.backend().tensors
    for slot in walking.slots(model):
        if "float" in ops.dtype(slot.tensor):
            polymp.backend().autograd.set_requires_grad(slot.tensor, False)
            tensors.set_storage_(slot.tensor, tensors.cast(slot.tensor, dtype or "float32"))
    return model


@half_precisions
def test_trainer_keeps_an_embeddings_renormed_rows(precision):
    for emulate in modes():
        model = native_layer("Embedding", 2, 2, max_norm=1.0)
        polymp.backend().tensors.copy_(model.weight, tensor([[3.0, 4.0], [1.001, 5.0]]))
        options = {"precision": precision, "emulate": emulate, "loss_scale": polymp.LossScaler(8)}
        trainer = polymp.Trainer(
            model,
            lambda m, ids: ops.sum(m(ids)),
            optimizer=polymp.SGD(0.1),
            engine="eager",
            **options,
        )
        trainer.step(np.array([0]))
        assert_close(trainer.state_dict()["weight"], [[0.5, 0.7], [1.001, 5.0]])


def in_place(self):
    with no_grad():
        self.teacher.weight.add_((self.student.weight - self.teacher.weight) * 0.001)


def through_data(self):
    self.teacher.weight.data.add_((self.student.weight.data - self.teacher.weight.data) * 0.001)


def average(target, source):
    target.data.add_((source.data - target.data) * 0.001)


def through_a_helper(self):
    average(self.teacher.weight, self.student.weight)


@pytest.mark.parametrize("move", [in_place, through_data, through_a_helper])
def test_precision_lets_a_model_move_its_teacher_in_fp32(move):
    def forward(self, x):
        move(self)
        return self.student(x), self.teacher(x)

    def run(call_of):
        layers = {name: native_layer("Linear", 3, 3) for name in ("student", "teacher")}
        model = filled(module(forward, **layers))
        freeze(model.teacher)
        call = call_of(model)
        outputs = [call(tensor(normal(2, 3))) for _ in range(3)]
        return arrays(model.state_dict()), to_numpy(outputs[-1][1])

    expected, _ = run(lambda model: model)
    for emulate in modes():
        weights, y = run(lambda model, e=emulate: polymp.PrecisionWrapper(model, emulate=e))
        assert_equal(weights, expected)
        assert_equal(y, rounded(y, "bf16"))


def test_precision_lets_a_write_to_an_element_reach_the_weight():
    def forward(self):
        with no_grad():
            self.weight[0] = self.weight[0] * 0.999
        return self.weight * 1

    for emulate in modes():
        model = module(forward, weight=[1.001, 2.001])
        polymp.PrecisionWrapper(model, "bf16", emulate=emulate)()
        assert_close(model.weight, [0.999999, 2.001], 2e-7)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_precision_lets_a_model_change_a_frozen_half_weight(precision):
    def forward(self):
        self.count.data.add_(ops.astype(tensor([1.0]), ops.dtype(self.count)))
        return self.count * 1

    model = freeze(module(forward, count=[1.0]), "bfloat16")
    wrapped = polymp.PrecisionWrapper(model, precision)
    assert [to_numpy(wrapped()).item() for _ in range(3)] == [2, 3, 4]
    assert (ops.dtype(model.count), to_numpy(model.count).item()) == ("bfloat16", 4)


def reparametrizations():
    """The framework's `weight_norm` and `spectral_norm`, as hooks and as parametrizations."""
    utils = framework().nn.utils
    homes = utils, getattr(utils, "parametrizations", None)
    found = [getattr(h, name, None) for h in homes for name in ("weight_norm", "spectral_norm")]
    return list(filter(None, found))


@half_precisions
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_precision_rounds_a_weight_that_is_computed_in_fp32(precision):
    x = tensor(normal(5, 4))
    for reparametrize in reparametrizations():
        for emulate in modes():
            layer, plain = reparametrize(native_layer("Linear", 4, 4)), native_layer("Linear", 4, 4)
            y = polymp.PrecisionWrapper(filled(layer), precision, emulate=emulate)(x)
            ops.sum(y * y).backward()
            layer.eval()(x)  # the same weight again, without a further power iteration
            for name in ("weight", "bias"):
                polymp.backend().tensors.copy_(getattr(plain, name), getattr(layer, name))
            expected = polymp.PrecisionWrapper(plain, precision, emulate=emulate)(x)
            assert_equal(y, to_numpy(expected))
            ops.sum(expected * expected).backward()
            found = {name: grad(each) for name, each in layer.named_parameters() if name != "bias"}
            for each in layer.parameters():
                polymp.backend().autograd.set_grad(each, None)
            ops.sum(layer.weight * tensor(grad(plain.weight))).backward()
            assert_close(
                found, {name: grad(dict(layer.named_parameters())[name]) for name in found}
            )


def adapted(stored):
    """A frozen base in the dtype `stored`, whose values bf16 and fp16 both hold, and an adapter."""

    def forward(self, ids):
        x = self.embedding(ids)
        return self.head(self.base(x) + self.adapter(x) + self.portable(ids))

    base = nn.Sequential(
        native_layer("Linear", 16, 16), native_layer("LayerNorm", 16), nn.Linear(16, 16),
        nn.RMSNorm(16), native_layer("BatchNorm1d", 16).eval(),
    )  # fmt: skip
    frozen = {"embedding": native_layer("Embedding", 7, 16), "portable": nn.Embedding(7, 16)}
    frozen |= {"base": base, "head": native_layer("Linear", 16, 3)}
    model = filled(module(forward, adapter=native_layer("Linear", 16, 16), **frozen))
    for layer in frozen.values():
        for dtype in ("bfloat16", "float16", stored):
            freeze(layer, dtype)
    return model


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "fp8"])
@pytest.mark.parametrize("stored", DTYPES.values())
def test_precision_computes_with_frozen_half_weights_as_with_their_fp32_values(precision, stored):
    def run(dtype, emulate):
        model = adapted(dtype)
        y = polymp.PrecisionWrapper(model, precision, emulate=emulate)(tensor([1, 5, 2]))
        ops.sum(y * y).backward()
        assert {ops.dtype(each) for each in model.base.parameters()} == {dtype}
        return {"y": to_numpy(y), "gradient": grad(model.adapter.weight)}

    for emulate in modes() if precision in DTYPES else [None]:
        assert_equal(run(stored, emulate), run("float32", emulate))


@pytest.mark.ranks(2)
def test_trainer_zero_3_keeps_a_write_to_a_frozen_half_weight():
    def forward(self, x):
        self.count.data.add_(ops.ones([2]))
        return self.inner(x) * self.count

    model = freeze(module(forward, count=[1.0, 2.0]), "bfloat16")
    model.inner = nn.Linear(2, 2)
    trainer = polymp.Trainer(model, lambda m, x: ops.mean(m(x)), zero=3, engine="eager")
    for _ in range(2):
        trainer.step(np.ones((1, 2)))
    assert_equal(trainer.state_dict()["count"], [3, 4])


def test_precision_advances_half_statistics():
    model = freeze(native_layer("BatchNorm1d", 2), "bfloat16")
    polymp.PrecisionWrapper(model, "bf16")(tensor([[1.0, 3.0], [3.0, 5.0]]))
    means = next(v for name, v in model.state_dict().items() if name.endswith("_mean"))
    assert ops.dtype(means) == "bfloat16"
    assert_equal(means, rounded(np.float32([0.2, 0.4]), "bf16"))


def trained(stored, **options):
    """The state after two steps, and the dtypes that the frozen base then has."""
    model = adapted(stored)
    model.base[4] = nn.Identity()  # a graph cannot keep statistics
    trainer = polymp.Trainer(
        model, lambda m, ids: ops.mean(m(ids) ** 2), optimizer=polymp.SGD(1e-3), **options
    )
    for _ in range(2):
        assert not trainer.step(np.array([1, 5, 2])).skipped
    state = trainer.state_dict()
    assert {ops.dtype(each) for each in state.values()} == {"float32"}
    return arrays(state), {ops.dtype(each) for each in model.base.parameters()}


def assert_trains_as_in_fp32(**options):
    (state, dtypes), (expected, _) = trained("bfloat16", **options), trained("float32", **options)
    assert dtypes == {"bfloat16"}
    assert_close(state, expected)
    assert not np.array_equal(state["adapter.bias"], to_numpy(adapted("float32").adapter.bias))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "fp8"])
def test_trainer_trains_an_adapter_over_frozen_bf16_weights(precision):
    assert_trains_as_in_fp32(precision=precision, loss_scale=False, engine="eager")


@each_engine
def test_trainer_recomputes_frozen_bf16_layers(engine):
    assert_trains_as_in_fp32(precision="bf16", recompute="base", engine=engine)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
def test_trainer_shards_frozen_bf16_weights(precision):
    assert_trains_as_in_fp32(precision=precision, zero=3, engine="eager")
