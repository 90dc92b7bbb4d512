"""The precision wrapper and the loss scaler."""

import collections
import dataclasses

import numpy as np
import pytest

import polymp
from polymp import models, nn, ops, tensor, to_numpy
from polymp.conformance.reference import rounded
from polymp.conformance.samples import (
    Spy,
    arrays,
    assert_close,
    assert_equal,
    framework,
    from_every_rank,
    grad,
    mlp,
    module,
    native_layer,
    normal,
)
from polymp.interfaces.kernels import Kernels

DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
half_precisions = pytest.mark.parametrize("precision", DTYPES)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: object
    nothing: None = None


def modes():
    """The values of `emulate` that the backend can run."""
    return (
        [True, False]
        if polymp.backend().has_kernels("bf16", polymp.current_mesh().device)
        else [True]
    )


def assert_rounded(value, precision, expected=True):
    value = to_numpy(value)
    assert np.array_equal(value, rounded(value, precision)) == expected


@half_precisions
def test_precision_rounds_values_and_gradients_to_nearest_even(precision):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    bf16_ties = (np.arange(0x0080, 0x7F80, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
    edges = np.float32([65519, 65520, 1e-25, 3e38, np.inf, np.nan, 0])
    values = np.concatenate([(halves[1:] + halves[:-1]) / 2, bf16_ties, edges])
    values = np.concatenate([values, -values])
    for emulate in modes():
        x = nn.Parameter(values)
        y = polymp.PrecisionWrapper(nn.Identity(), precision, emulate=emulate)(x)
        ops.sum(y * tensor(values)).backward()
        assert_equal(y, rounded(values, precision))
        assert_equal(grad(x), rounded(values, precision))
    assert_equal(tensor(values, precision), rounded(values, precision))


@half_precisions
@pytest.mark.parametrize("native", [False, True])
def test_precision_rounds_operands_result_and_gradients(precision, native):
    x, direction = normal(6, 8), normal(6, 8, seed=1)
    for emulate in modes():
        layer = native_layer("Linear", 8, 8) if native else nn.Linear(8, 8)
        before = arrays(layer.state_dict())
        wrapped = polymp.PrecisionWrapper(layer, precision, emulate=emulate)
        y = wrapped(tensor(x))
        ops.sum(y * tensor(direction)).backward()
        transposed = native and polymp.backend().modules.linear_is_transposed
        layout = np.transpose if transposed else np.asarray
        low = {name: rounded(value, precision) for name, value in before.items()}
        product = rounded(x, precision).astype(float) @ layout(low["weight"]).T + low["bias"]
        outer = rounded(direction, precision).T.astype(float) @ rounded(x, precision)
        for actual, expected in (y, product), (layout(grad(layer.weight)), outer):
            assert_rounded(actual, precision)
            # The order of an fp32 sum can tip a rare tie. Unrounded operands would change half.
            assert (to_numpy(actual) == rounded(expected, precision)).mean() > 0.95
        assert wrapped.emulated == emulate
        assert {ops.dtype(each) for each in wrapped.parameters()} == {"float32"}
        assert_equal(arrays(layer.state_dict()), before)
        assert_rounded(layer(tensor(x)), precision, expected=False)


def test_precision_runs_native_kernels_or_refuses():
    seen = []
    model = module(lambda self, x: seen.append(ops.dtype(self.inner(x))), inner=nn.Linear(2, 2))
    if False in modes():
        polymp.PrecisionWrapper(model, "bf16", emulate=False)(ops.ones([1, 2]))
        assert seen == ["bfloat16"]
    else:
        with pytest.raises(polymp.SetupError, match="can only emulate"):
            polymp.PrecisionWrapper(model, "bf16", emulate=False)


@half_precisions
def test_precision_casts_at_any_nesting(precision):
    def forward(self, inputs, *, keyword):
        x = inputs["pair"].first[0]
        assert_rounded(x, precision)
        assert_rounded(keyword.value, precision)
        half = ops.astype(x, precision)
        return collections.OrderedDict(a=(half, None), b=[Pair(Record(half), inputs["ids"])])

    x, ids = tensor(normal(3)), tensor([16777217])
    inputs = {"pair": Pair([x], "text"), "ids": ids}
    result = polymp.PrecisionWrapper(module(forward), precision)(inputs, keyword=Record(x))
    kinds = [type(each) for each in (result, result["a"], result["b"], result["b"][0])]
    assert kinds == [collections.OrderedDict, tuple, list, Pair]
    assert result["a"][1] is None
    assert ops.dtype(result["a"][0]) == ops.dtype(result["b"][0].first.value) == "float32"
    assert result["b"][0].second is ids
    assert inputs["pair"].first[0] is x
    assert_equal(x, normal(3))


@half_precisions
def test_precision_outputs_may_stay_half(precision):
    wrapped = polymp.PrecisionWrapper(mlp(), precision, fp32_outputs=False)
    assert ops.dtype(wrapped(tensor(normal(2, 5)))) == DTYPES[precision]


def test_precision_to_numpy_gives_the_value_of_a_bf16():
    assert_equal(tensor([8.34], "bfloat16"), [8.3125])


@pytest.mark.parametrize("by", ["name", "class", "identity"])
def test_precision_keeps_chosen_layers_in_fp32(by):
    for emulate in modes():
        model = nn.Sequential(nn.Linear(5, 7), native_layer("Linear", 7, 3))
        choice = {"name": "1", "class": type(model[1]), "identity": [model[1]]}[by]
        x = tensor(normal(4, 5))
        y = polymp.PrecisionWrapper(model, "bf16", keep_fp32=choice, emulate=emulate)(x)
        hidden = polymp.PrecisionWrapper(model[0], "bf16", emulate=emulate)(x)
        assert_equal(y, to_numpy(model[1](hidden)))
        assert_rounded(y, "bf16", expected=False)


def test_precision_gives_any_other_code_the_parameter_itself():
    seen = []
    model = module(
        lambda self: seen.extend([self.inner.weight, self.own]),
        inner=native_layer("Linear", 4, 4),
        own=[1.001],
    )
    for emulate in modes():
        polymp.PrecisionWrapper(model, "bf16", emulate=emulate)()
        assert seen[-2] is model.inner.weight
        assert seen[-1] is model.own


@pytest.mark.parametrize("name", ["scale", "lambda_", "data"])
def test_precision_does_not_depend_on_what_an_attribute_is_called(name):
    x, w, scope = rounded(normal(2, 8), "bf16"), normal(8, 8), {"matmul": framework().matmul}
    exec(f"def forward(self, x): return matmul(x, self.w) * self.{name}", scope)
    model = module(scope["forward"], w=w, **{name: [1.001]})
    for emulate in modes():
        y = polymp.PrecisionWrapper(model, "bf16", emulate=emulate)(tensor(x))
        intercepts = type(polymp.backend().kernels).intercepting_products
        is_seen = not emulate or intercepts is not Kernels.intercepting_products
        product = rounded(x @ rounded(w, "bf16"), "bf16") if is_seen else x @ w
        assert_close(y, product * np.float32(1.001))


def test_precision_rounds_the_weights_of_a_layer_that_a_rule_calls_a_product():
    model, x = module(lambda self, x: x * self.w, w=[1.001]), tensor([1.0])
    assert_equal(polymp.PrecisionWrapper(model, "bf16")(x), np.float32([1.001]))
    polymp.register_rule(type(model), role="linear")
    assert_equal(polymp.PrecisionWrapper(model, "bf16")(x), [1.0])


@pytest.mark.parametrize("rule", [{"role": "norm"}, {"like": "layer_norm"}])
def test_precision_keeps_a_layer_in_fp32_that_a_rule_calls_a_norm(rule):
    model, x = module(lambda self, x: ops.matmul(x, self.w), w=[[1.001]]), tensor([[1.0]])
    assert_equal(polymp.PrecisionWrapper(model, "bf16")(x), [[1.0]])
    polymp.register_rule(type(model), **rule)
    assert_equal(polymp.PrecisionWrapper(model, "bf16")(x), np.float32([[1.001]]))


@half_precisions
def test_precision_runs_a_stock_transformer_layer(precision):
    if hasattr(framework().nn, "TransformerEncoderLayer"):
        model = native_layer("TransformerEncoderLayer", 8, 2, 16, 0.0)
    else:
        model = native_layer(
            "Sequential", native_layer("Linear", 8, 8), native_layer("LayerNorm", 8)
        )
    x = tensor(normal(2, 3, 8))
    for emulate in modes():
        wrapped = polymp.PrecisionWrapper(model, precision, emulate=emulate)
        for training in (True, False):
            error = abs(to_numpy(wrapped.train(training)(x)) - to_numpy(model(x))).max()
            assert 0 < error < {"bf16": 5e-2, "fp16": 1e-2}[precision]


def test_precision_refuses_wrong_settings():
    with pytest.raises(polymp.SetupError, match="Did you mean 'bf16'"):
        polymp.PrecisionWrapper(mlp(), "bfl16")
    with pytest.raises(polymp.SetupError, match="'head' matches no layer"):
        polymp.PrecisionWrapper(mlp(), "bf16", keep_fp32="head")
    with pytest.raises(polymp.SetupError, match="not a module"):
        polymp.PrecisionWrapper(print, "bf16")


def test_precision_leaves_the_model_alone_after_an_error():
    model = nn.Sequential(native_layer("Linear", 5, 2), nn.Linear(3, 3))
    with pytest.raises(polymp.SetupError, match="features"):
        polymp.PrecisionWrapper(model, "bf16")(tensor(normal(2, 5)))
    assert_rounded(model[0](tensor(normal(2, 5))), "bf16", expected=False)
    assert_rounded(model[1](tensor(normal(2, 3))), "bf16", expected=False)


@pytest.mark.ranks(1, 3)
def test_precision_leaves_equal_buffers_bit_for_bit():
    model = models.Llama(models.LlamaConfig(11, 32, 8, 1, 2))
    wide = np.append(np.random.default_rng(0).standard_normal(50), [np.inf, 1e-300])
    model.register_buffer("count", tensor([16777217]))
    model.register_buffer("table", tensor(normal(1000)))
    for extra in ({}, {"wide": wide}):
        for name, value in extra.items():
            model.register_buffer(name, tensor(value, "float64"))
        before = arrays(model.named_buffers())
        polymp.PrecisionWrapper(model, "bf16")(tensor([[1, 2, 3]]))
        assert_equal(arrays(model.named_buffers()), before)
    assert ops.dtype(model.model.layers[0].self_attn.rotary_emb.inv_freq) == "float32"
    assert to_numpy(model.state_dict()["count"]).tolist() == [16777217]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("native", [False, True])
def test_precision_averages_norm_statistics_in_one_call(native):
    mesh = polymp.current_mesh()
    model = nn.Sequential(
        *(native_layer("BatchNorm1d", 2) if native else nn.BatchNorm1d(2) for _ in "ab")
    )
    group = Spy(mesh.dp_group)
    wrapped = polymp.PrecisionWrapper(model, "bf16", group=group)

    def means():
        return next(v for name, v in model.state_dict().items() if name.endswith("_mean"))

    x = tensor([[1.0, 3.0], [3.0, 5.0]]) + mesh.rank * 2
    wrapped(x)
    assert_close(from_every_rank(means()), [[0.2, 0.4], [0.4, 0.6]])
    assert wrapped.eval() is wrapped
    assert not wrapped.training
    group.calls.clear()
    wrapped(x)
    wrapped(x)
    assert group.calls == [("all_reduce", (8,))]
    assert_close(from_every_rank(means()), [[0.3, 0.5]] * 2)
    assert ops.dtype(means()) == "float32"
    wrapped.train()(x)
    wrapped(x)
    assert len(group.calls) == 3
    wrapped.sync_buffers = False
    wrapped(x)
    assert len(group.calls) == 3


@pytest.mark.ranks(2)
def test_precision_buffer_sync_spares_a_pending_backward():
    model = module(lambda self, x: self.norm(x) * self.factor, norm=native_layer("BatchNorm1d", 2))
    model.register_buffer("factor", tensor([2.0, 3.0]))
    wrapped = polymp.PrecisionWrapper(model, "bf16")
    ops.sum(wrapped(tensor(normal(4, 2))) + wrapped(tensor(normal(4, 2, seed=1)))).backward()
    assert_close(grad(model.norm.bias), [16, 24])


@pytest.mark.ranks(2)
def test_precision_replicas_take_the_first_ranks_weights():
    layer = native_layer("Linear", 3, 3)
    first = from_every_rank(layer.weight)[0]
    polymp.PrecisionWrapper(layer, "bf16")
    assert_equal(layer.weight, first)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("poison", [np.inf, np.nan])
def test_precision_scaler_skips_on_every_rank(poison):
    mesh, weight = polymp.current_mesh(), nn.Parameter([1.0, 2.0])
    scaler = polymp.LossScaler()
    factor = poison if mesh.rank == mesh.world_size - 1 else 1.0
    scaler.scale(ops.sum(weight * tensor([1.0, factor]))).backward()
    assert not scaler.unscale([weight])
    assert scaler.value == 32768


def test_precision_scaler_saves_small_fp16_gradients():
    def gradient(scaler):
        model = module(lambda self, x: ops.linear(x, self.weight), weight=[[1.0]])
        y = polymp.PrecisionWrapper(model, "fp16")(tensor([[1.0]]))
        scaler.scale(ops.sum(y) * 2.0**-30).backward()
        assert scaler.unscale(model.parameters())
        return grad(model.weight)

    assert_equal(gradient(polymp.LossScaler(1)), [[0]])
    assert_equal(gradient(polymp.LossScaler()), [[2.0**-30]])


def test_precision_scaler_grows_and_gives_up():
    scaler, values = polymp.LossScaler(2, growth_interval=2), []
    for finite in (True, True, True, False, True, False):
        scaler.update(finite)
        values.append(scaler.value)
    assert values == [2, 4, 4, 2, 2, 1]
    with pytest.raises(polymp.NonFiniteError, match="loss itself"):
        scaler.update(False)
    resumed = polymp.LossScaler()
    resumed.load_state_dict(scaler.state_dict())
    assert resumed.value == 1
