"""The operators and layers that ported models need: promotion, errors, chance and precision."""

import numpy as np
import pytest

import polymp
from polymp import nn, ops, tensor, to_numpy
from polymp.conformance import network_reference
from polymp.conformance.operator_cases import CASES, recurrent_weights
from polymp.conformance.reference import normalize, rounded
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    module,
    mse,
    normal,
)
from polymp.ops._replaceable import NAMES
from polymp.weights.entries import describe


def test_operator_replacements_are_all_in_use():
    assert set(polymp.backend().kernels.replacements) <= NAMES


def test_operator_type_promotion():
    def operand(kind):
        """A dtype's name stands for a vector, and in a list for a tensor without dimensions."""
        if isinstance(kind, list):
            return tensor(1, kind[0])
        return tensor([1, 1], kind) if isinstance(kind, str) else kind

    for first, second, expected, total in (
        ("bool", "bool", "bool", 1),
        ("bool", 1, "int64", 2),
        ("uint8", 255, "uint8", 0),
        ("int8", "int32", "int32", 2),
        ("int32", ["int64"], "int32", 2),
        ("int64", 0.5, "float32", 1.5),
        ("int64", ["float64"], "float64", 2),
        ("int64", "float16", "float16", 2),
        ("bfloat16", ["float64"], "bfloat16", 2),
        ("bfloat16", "float16", "float32", 2),
    ):
        result = ops.add(operand(first), operand(second))
        assert (ops.dtype(result), to_numpy(result).tolist()) == (expected, [total] * 2)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32"])
def test_operator_moves_narrow_integers(dtype):
    values = np.array([[1, 0, 1], [0, 0, 1]]).astype(dtype)
    x = tensor(values)
    for result, expected in (
        (ops.flip(x, 1), values[:, ::-1]),
        (ops.tril(x), np.tril(values)),
        (ops.sort(x)[0], np.sort(values)),
        (ops.amin(x, 0), values.min(0)),
        (ops.repeat(x, (2, 1)), np.tile(values, (2, 1))),
        (ops.pad(x, (1, 1)), np.pad(values, [(0, 0), (1, 1)])),
        (ops.index_put(x, [tensor([0])], 0), values * [[0], [1]]),
    ):
        assert (ops.dtype(result), to_numpy(result).tolist()) == (dtype, expected.tolist())


def test_operator_errors_name_the_cause():
    x, image = ops.zeros([2, 3]), ops.zeros([1, 2, 3, 3])
    for message, fail in {
        "An index is 3": lambda: ops.index(x, [None, tensor([0, 3])]),
        "An index is -3": lambda: ops.index(x, [tensor([-3])]),
        "An index is 5": lambda: ops.scatter(x, 1, tensor([[5]]), 1.0),
        "boolean mask": lambda: ops.index(x, [x > 0]),
        "cannot broadcast": lambda: ops.index(x, [tensor([0, 1]), tensor([0, 1, 2])]),
        "index_put cannot": lambda: ops.index_put(x, [tensor([0])], ops.ones([2, 3])),
        "Cannot scatter": lambda: ops.scatter_add(x, 0, tensor([[0] * 4]), ops.ones([1, 4])),
        "src has": lambda: ops.slice_scatter(x, x, 1, 1),
        "step is 0": lambda: ops.slice(x, 0, step=0),
        "in reflect mode": lambda: ops.pad(x, (3, 0), "reflect"),
        "integers by 0": lambda: ops.remainder(ops.arange(2), 0),
        "need integers": lambda: ops.bitwise_or(x, 1),
        "k is 4": lambda: ops.topk(x, 4),
        "twice": lambda: ops.var(x, (1, -1)),
        "at least one element": lambda: ops.amax(ops.zeros([2, 0]), 1),
        "does not fit the shapes": lambda: ops.einsum("ij,jk", x, x),
        "do not fit into": lambda: ops.conv2d(image, ops.ones([1, 2, 4, 4])),
        "stride of 1": lambda: nn.Conv2d(1, 1, 3, 2, "same"),
        "output_padding": lambda: ops.conv_transpose2d(
            image, ops.ones([2, 1, 1, 1]), None, 2, 0, 2
        ),
        "over half the kernel": lambda: ops.max_pool2d(image, 2, padding=2),
        "either size or scale_factor": lambda: ops.interpolate(image),
        "in linear mode": lambda: ops.interpolate(image, 2, mode="linear"),
        "must divide": lambda: ops.group_norm(x, 2),
        "running statistics": lambda: ops.batch_norm(x, None, None),
        "do not fit 3 features": lambda: ops.gru(ops.ones([1, 2, 3]), None, [x]),
        "needs a state": lambda: ops.gru(
            ops.ones([1, 2, 3]), ops.ones([1, 5, 2]), [*map(tensor, recurrent_weights(3))]
        ),
    }.items():
        with pytest.raises(polymp.SetupError, match=message):
            fail()


def test_operator_random_numbers_follow_the_seed():
    def draw(seed):
        polymp.init(seed=seed)
        return [to_numpy(make([100, 100])) for make in (ops.rand, ops.rand, ops.randn)]

    first, second, gaussian = draws = draw(3)
    assert np.array_equal(draw(3), draws)
    assert not np.array_equal(draw(4)[0], first)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05
    assert_close(np.quantile(first, [0, 0.25, 0.5, 1]), [0, 0.25, 0.5, 1], 0.025)
    assert_close(np.quantile(gaussian, [0.1587, 0.5, 0.8413]), [-1, 0, 1], 0.05)
    assert to_numpy(ops.rand([10000], "bf16")).max() < 1
    assert tuple(ops.rand([]).shape) == ()


@each_engine
@pytest.mark.ranks(2)
def test_operator_random_numbers_are_new_for_each_rank_and_step(engine):
    """Each data rank's rows move a row of the weight by the noise that they drew."""

    def loss(model, rows):
        shape = [rows.shape[0], 500]
        noise = ops.cat([ops.rand(shape), ops.randn(shape)], 1)
        return ops.mean(ops.sum(ops.matmul(rows, model.weight) * noise, 1)) * -2

    model = module(None, weight=np.zeros((2, 1000)))
    trainer = polymp.Trainer(model, loss, optimizer=polymp.SGD(1.0), engine=engine)
    weights = [np.zeros((2, 1000))]
    for _ in range(2):
        trainer.step(np.eye(2, dtype=np.float32)[[polymp.current_mesh().dp_rank]])
        weights.append(to_numpy(trainer.state_dict()["weight"]))
    uniform, gaussian = np.split(np.diff(weights, axis=0).reshape(4, 1000), 2, 1)
    assert_close([uniform.mean(), uniform.std()], [0.5, 12**-0.5], 0.03)
    assert_close([gaussian.mean(), gaussian.std()], [0, 1], 0.1)
    assert abs(np.corrcoef(np.vstack([uniform, gaussian])) - np.eye(8)).max() < 0.2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_operator_products_and_only_they_run_in_the_precision_in_force(precision):
    def is_rounded(name):
        case = CASES[name]
        operands = [tensor(each) for each in case.arrays()]
        model = module(lambda self: case.run(getattr(ops, case.name), operands)[0])
        result, exact = to_numpy(polymp.PrecisionWrapper(model, precision)()), to_numpy(model())
        assert_close(result, exact, 0.1)
        return np.array_equal(result, rounded(result, precision))

    for name in "conv3d-0", "conv_transpose2d-0", "einsum-0", "lstm-0", "gru-0":
        assert is_rounded(name), name
    for name in "group_norm-0", "interpolate-2", "cumsum-0", "var-0", "logsumexp-0":
        assert not is_rounded(name), name


def test_layer_convolutions_have_pytorchs_shapes_and_meaning():
    x = normal(2, 4, 5, 5)
    layer = nn.ConvTranspose2d(4, 6, (2, 3), 2, 1, 1, groups=2)
    weight, bias = arrays(layer.state_dict()).values()
    assert (weight.shape, bias.shape) == ((4, 3, 2, 3), (6,))
    assert_close(layer(tensor(x)), network_reference.conv_transpose(x, weight, bias, 2, 1, 1, 2))
    layer = nn.Conv2d(4, 2, (2, 3), padding="same", padding_mode="circular")
    wrapped = np.pad(x, [(0, 0), (0, 0), (0, 1), (1, 1)], "wrap")
    expected = network_reference.conv(wrapped, *arrays(layer.state_dict()).values())
    assert_close(layer(tensor(x)), expected, 1e-5)
    assert tuple(nn.Conv3d(1, 2, 2)(ops.ones([1, 1, 3, 4, 5])).shape) == (1, 2, 2, 3, 4)


def test_layer_norms_without_weights_or_statistics():
    x = normal(3, 4, 5)
    for layer, expected in (
        (nn.GroupNorm(4, 4, affine=False), normalize(x, 2)),
        (nn.BatchNorm1d(4, affine=False, track_running_stats=False).eval(), normalize(x, (0, 2))),
    ):
        assert not layer.state_dict()
        assert_close(layer(tensor(x)), expected, 1e-5)
    assert list(nn.GroupNorm(2, 4).state_dict()) == ["weight", "bias"]


def transposed_mlp():
    return nn.Sequential(nn.TransposedLinear(4, 6), nn.Tanh(), nn.TransposedLinear(6, 4))


def test_layer_transposed_linear_runs_in_fp8():
    layer, plain, x = nn.TransposedLinear(4, 6), nn.Linear(4, 6), tensor(normal(3, 4))
    weights = arrays(layer.state_dict())
    plain.weight, plain.bias = nn.Parameter(weights["weight"].T), nn.Parameter(weights["bias"])
    assert_close(layer(x), normal(3, 4) @ weights["weight"] + weights["bias"])
    low, expected = (to_numpy(polymp.PrecisionWrapper(each, "fp8")(x)) for each in (layer, plain))
    assert_equal(low, expected)
    assert not np.array_equal(low, to_numpy(polymp.PrecisionWrapper(layer, "bf16")(x)))


@pytest.mark.ranks(2)
def test_layer_transposed_linear_splits_and_keeps_its_layout():
    def trained(model):
        trainer = polymp.Trainer(model, mse, optimizer=polymp.SGD(0.1), engine="eager")
        trainer.step({"x": normal(3, 4), "y": normal(3, 4, seed=1)})
        return arrays(trainer.state_dict())

    expected = trained(transposed_mlp())
    polymp.init(tp=2)
    model = polymp.parallelize(transposed_mlp(), {"0": "column", "2": "row"})
    assert [tuple(model[at].weight.shape) for at in (0, 2)] == [(4, 3), (3, 4)]
    assert_close(trained(model), expected)
    shapes = {entry.name: entry.shape for entry in describe(model)}
    assert (shapes["0.weight"], shapes["2.weight"]) == ((4, 6), (6, 4))
