"""Each operator's value and gradients, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import polymp
from polymp import nn, ops, tensor
from polymp.conformance import reference as ref
from polymp.conformance.samples import assert_close, assert_equal, grad, normal

LABELS = np.array([2, -100, 0, 3])
INDEX = np.array([[3, 0], [1, 1], [2, 0]])
MASK = np.tri(3, 4, 1, dtype=bool)[::-1].copy()
QKV = (2, 4, 3, 2), (2, 2, 4, 2), (2, 2, 4, 2)
ANGLES = np.outer([0, 1, 2], [1.0, 0.3])
IMAGE = (2, 2, 5, 5)

# name: (the operator, its reference, the inputs' shapes)
CASES = {
    "abs": (ops.abs, np.abs, [(3, 4)]),
    "exp": (ops.exp, np.exp, [(3, 4)]),
    "log": (lambda x: ops.log(x * x + 1), lambda x: np.log(x * x + 1), [(3, 4)]),
    "sqrt": (lambda x: ops.sqrt(x * x + 1), lambda x: np.sqrt(x * x + 1), [(3, 4)]),
    "rsqrt": (lambda x: ops.rsqrt(x * x + 1), lambda x: (x * x + 1) ** -0.5, [(3, 4)]),
    "sin": (ops.sin, np.sin, [(3, 4)]),
    "cos": (ops.cos, np.cos, [(3, 4)]),
    "tanh": (ops.tanh, np.tanh, [(3, 4)]),
    "sigmoid": (ops.sigmoid, ref.sigmoid, [(3, 4)]),
    "relu": (ops.relu, lambda x: np.maximum(x, 0), [(3, 4)]),
    "leaky_relu": (ops.leaky_relu, lambda x: np.maximum(x, x / 100), [(3, 4)]),
    "silu": (ops.silu, ref.silu, [(3, 4)]),
    "gelu": (ops.gelu, ref.gelu, [(3, 4)]),
    "gelu_tanh": (
        lambda x: ops.gelu(x, "tanh"),
        lambda x: x * ref.sigmoid(1.5957691216 * (x + 0.044715 * x**3)),
        [(3, 4)],
    ),
    "softmax": (lambda x: ops.softmax(x, 0), lambda x: np.exp(ref.log_softmax(x, 0)), [(3, 4)]),
    "log_softmax": (ops.log_softmax, ref.log_softmax, [(3, 4)]),
    "where": (
        lambda x, y: ops.where(x > 0, x, y),
        lambda x, y: np.where(x > 0, x, y),
        [(3, 4), (4,)],
    ),
    "clamp": (lambda x: ops.clamp(x, -0.5, 0.5), lambda x: np.clip(x, -0.5, 0.5), [(3, 4)]),
    "sum": (ops.sum, np.sum, [(3, 4)]),
    "mean": (
        lambda x: ops.mean(x, (0, -1), True),
        lambda x: x.mean((0, -1), keepdims=True),
        [(2, 3, 4)],
    ),
    "amax": (lambda x: ops.amax(x, 1), lambda x: x.max(1), [(3, 4)]),
    "amin": (ops.amin, np.min, [(3, 4)]),
    "reshape": (
        lambda x: ops.reshape(ops.transpose(x, 0, 1), (2, -1)),
        lambda x: x.T.reshape(2, -1),
        [(3, 4)],
    ),
    "permute": (lambda x: ops.permute(x, (2, 0, -2)), lambda x: x.transpose(2, 0, 1), [(2, 3, 4)]),
    "squeeze": (lambda x: ops.squeeze(ops.unsqueeze(x, -1), 0), lambda x: x[0, :, None], [(1, 4)]),
    "expand": (
        lambda x: ops.expand(x, (2, -1, 4)),
        lambda x: np.broadcast_to(x, (2, 3, 4)),
        [(3, 1)],
    ),
    "split": (lambda x: ops.split(x, 2, 1)[2], lambda x: x[:, 4:], [(3, 5)]),
    "chunk": (lambda x: ops.chunk(x, 2, -1)[1], lambda x: x[:, 3:], [(3, 5)]),
    "cat": (lambda x, y: ops.cat([x, y], -1), lambda x, y: np.hstack([x, y]), [(3, 4), (3, 2)]),
    "stack": (
        lambda x, y: ops.stack([x, y], -1),
        lambda x, y: np.stack([x, y], -1),
        [(3, 4), (3, 4)],
    ),
    "gather": (
        lambda x: ops.gather(x, 1, tensor(INDEX)),
        lambda x: np.take_along_axis(x, INDEX, 1),
        [(3, 4)],
    ),
    "matmul": (ops.matmul, np.matmul, [(2, 3, 4), (4, 2)]),
    "linear": (ops.linear, lambda x, w, b: x @ w.T + b, [(2, 3, 4), (4, 4), (4,)]),
    "linear_of_a_vector": (ops.linear, lambda x, w: w @ x, [(4,), (3, 4)]),
    "embedding": (lambda w: ops.embedding(tensor(INDEX), w), lambda w: w[INDEX], [(4, 3)]),
    "conv2d": (
        lambda x, w, b: ops.conv2d(x, w, b, 2, 1),
        lambda x, w, b: ref.conv2d(x, w, 2, 1) + b[:, None, None],
        [IMAGE, (3, 2, 3, 3), (3,)],
    ),
    "conv2d_in_groups": (
        lambda x, w: ops.conv2d(x, w, groups=2),
        lambda x, w: np.concatenate([ref.conv2d(x[:, [g]], w[[g]]) for g in (0, 1)], 1),
        [IMAGE, (2, 1, 2, 2)],
    ),
    "conv1d": (
        lambda x, w: ops.conv1d(x, w, dilation=2),
        lambda x, w: w[..., 0] @ x[..., :3] + w[..., 1] @ x[..., 2:],
        [(2, 2, 5), (3, 2, 2)],
    ),
    "max_pool2d": (
        lambda x: ops.max_pool2d(x, 3, 2, 1),
        lambda x: ref.windows(x, 3, 2, 1, -np.inf).max((4, 5)),
        [IMAGE],
    ),
    "avg_pool2d": (
        lambda x: ops.avg_pool2d(x, 3, 2, 1),
        lambda x: ref.windows(x, 3, 2, 1).mean((4, 5)),
        [IMAGE],
    ),
    "adaptive_avg_pool2d": (
        lambda x: ops.adaptive_avg_pool2d(x, 2),
        lambda x: ref.windows(x, 3, 2, 0).mean((4, 5)),
        [IMAGE],
    ),
    "layer_norm": (
        lambda x, w, b: ops.layer_norm(x, (3, 4), w, b),
        lambda x, w, b: ref.normalize(x, (1, 2)) * w + b,
        [(2, 3, 4), (3, 4), (3, 4)],
    ),
    "rms_norm": (
        lambda x, w: ops.rms_norm(x, 4, w, 0.1),
        lambda x, w: ref.rms_norm(x, w, 0.1),
        [(3, 4), (4,)],
    ),
    "batch_norm": (
        lambda x, w, b: ops.batch_norm(x, ops.zeros([3]), ops.ones([3]), w, b, True),
        lambda x, w, b: ref.normalize(x, (0, 2)) * w[:, None] + b[:, None],
        [(2, 3, 4), (3,), (3,)],
    ),
    "batch_norm_in_evaluation": (
        lambda x, w, b: ops.batch_norm(x, ops.ones([3]), ops.full([3], 4.0), w, b),
        lambda x, w, b: (x - 1) / np.sqrt(4 + 1e-5) * w + b,
        [(2, 3), (3,), (3,)],
    ),
    "rotary": (
        lambda x: ops.rotary(x, tensor(np.cos(ANGLES)), tensor(np.sin(ANGLES))),
        lambda x: ref.rotate(x, ANGLES),
        [(2, 3, 4)],
    ),
    "rotary_with_learnt_angles": (
        lambda x, angles: ops.rotary(x, ops.cos(angles), ops.sin(angles)),
        ref.rotate,
        [(2, 3, 4), (3, 2)],
    ),
    "attention": (ops.attention, ref.attention, QKV),
    "attention_causal": (
        lambda *x: ops.attention(*x, causal=True),
        lambda *x: ref.attention(*x, ref.causal_bias(3, 4)),
        QKV,
    ),
    "attention_masked": (
        lambda *x: ops.attention(*x, tensor(MASK)),
        lambda *x: ref.attention(*x, np.where(MASK, 0, -np.inf)),
        QKV,
    ),
    "attention_biased": (ops.attention, ref.attention, [*QKV, (4, 3, 4)]),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, tensor(LABELS)),
        lambda x: ref.cross_entropy(x, LABELS),
        [(4, 5)],
    ),
    "cross_entropy_over_dim_1": (
        lambda x: ops.cross_entropy(x, tensor(LABELS[None])),
        lambda x: ref.cross_entropy(x[0].T, LABELS),
        [(1, 5, 4)],
    ),
    "cross_entropy_smoothed": (
        lambda x: ops.cross_entropy(x, tensor(LABELS), label_smoothing=0.2),
        lambda x: 0.8 * ref.cross_entropy(x, LABELS) - 0.2 * ref.log_softmax(x)[LABELS >= 0].mean(),
        [(4, 5)],
    ),
    "mse_loss": (ops.mse_loss, lambda x, y: ((x - y) ** 2).mean(), [(3, 4), (3, 4)]),
    "l1_loss": (
        lambda x, y: ops.l1_loss(x, y, reduction="sum"),
        lambda x, y: abs(x - y).sum(),
        [(3, 4), (3, 4)],
    ),
    "binary_cross_entropy": (
        ops.binary_cross_entropy_with_logits,
        lambda x, y: (np.logaddexp(0, x) - x * y).mean(),
        [(3, 4), (3, 4)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    operator, reference, shapes = CASES[name]
    values = [normal(*shape, seed=index).astype(np.float64) for index, shape in enumerate(shapes)]
    inputs = [nn.Parameter(each) for each in values]
    result, expected = operator(*inputs), reference(*values)
    assert_close(result, expected, 1e-5)
    direction = normal(*np.shape(expected), seed=9)
    ops.sum(result * tensor(direction)).backward()
    for index, each in enumerate(inputs):

        def projected(x, index=index):
            return (reference(*values[:index], x, *values[index + 1 :]) * direction).sum()

        assert_close(grad(each), ref.gradient(projected, values[index]), 2e-5)


def test_operator_dimensions_for_any_shape():
    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(array_shapes(max_dims=4, max_side=4), st.integers(-4, 3), st.booleans())
    def check(shape, dim, keepdim):
        x = normal(*shape)
        if not -len(shape) <= dim < len(shape):
            with pytest.raises(polymp.SetupError, match="does not have"):
                ops.sum(tensor(x), dim)
            return
        assert_close(ops.sum(tensor(x), dim, keepdim), x.sum(dim, keepdims=keepdim))
        assert_close(ops.log_softmax(tensor(x), dim), ref.log_softmax(x, dim), 1e-5)
        assert_equal(ops.argmax(tensor(x), dim), x.argmax(dim))
        assert_equal(ops.cat(ops.split(tensor(x), 2, dim), dim), x)

    check()


def test_operator_cross_entropy_leaves_ignored_labels_out_of_the_divisor():
    assert_close(ops.cross_entropy(ops.zeros([4, 4]), tensor([0, 1, -100, -100])), 1.386294, 5e-6)


def test_operator_cross_entropy_does_not_clip():
    logits = tensor([[0.0, -200.0]])
    assert_close(ops.cross_entropy(logits, tensor([1])), 200)
    assert_close(ops.log_softmax(logits), [[0, -200]], 1e-5)


def test_operator_cross_entropy_keeps_the_mass_of_a_large_vocabulary():
    """A sum in order loses all 7.6e-4 of this loss. PyTorch's, in 8 lanes, loses an eighth."""
    logits = np.append(0, np.full(50000, -18.0))[None]
    expected = ref.cross_entropy(logits, np.array([0]))
    assert_close(ops.cross_entropy(tensor(logits), tensor([0])), expected, expected / 3)


def test_operator_attention_to_nothing_is_zero():
    mask = tensor(np.array([[True] * 4, [False] * 4, [True] * 4]))
    result = polymp.to_numpy(ops.attention(*(tensor(normal(*shape)) for shape in QKV), mask))
    assert not result[:, :, 1].any()
    assert np.isfinite(result).all()


def test_operator_attention_takes_the_lowest_float16_as_a_mask():
    mask = tensor([[0.0] * 4, [-49152.0] * 4, [0.0] * 4], "fp16")
    result = polymp.to_numpy(ops.attention(*(tensor(normal(*shape)) for shape in QKV), mask))
    assert not result[:, :, 1].any()


def test_operator_embedding_gives_padding_no_gradient():
    weight = nn.Parameter(normal(3, 2))
    rows = ops.embedding(tensor([1, 2, 1]), weight, padding_idx=1)
    ops.sum(rows).backward()
    assert_equal(rows, normal(3, 2)[[1, 2, 1]])
    assert_equal(grad(weight), [[0, 0], [0, 0], [1, 1]])


def test_operator_on_a_view_that_starts_inside_its_memory():
    values = normal(4, 3)
    for view in tensor(values)[2:], nn.Parameter(values)[2:]:
        assert_equal(view, values[2:])
        assert_equal(ops.detach(view), values[2:])


def test_operator_reductions_count_booleans():
    flags = tensor([1.0, -1.0, 2.0, 3.0]) > 0
    assert_equal(ops.sum(flags), 3)
    assert_equal(ops.mean(flags), 0.75)


def test_operator_dropout_keeps_the_mean():
    kept = polymp.to_numpy(ops.dropout(ops.ones([10000]), 0.25))
    assert_close(np.unique(kept), [0, 4 / 3])
    assert abs(kept.mean() - 1) < 0.03


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int64", "uint8", "bool"])
def test_operator_tensor_round_trip(dtype):
    source = np.array([[1, 0, 1], [0, 0, 1]]).T
    made = tensor(source, dtype)
    assert ops.dtype(made) == dtype
    polymp.to_numpy(made)[...] = 0
    assert_equal(polymp.to_numpy(ops.transpose(made, 0, 1)).astype(int), source.T)


def test_operator_errors_quote_the_shapes():
    x = ops.zeros([2, 3])
    for fail in (
        lambda: ops.reshape(x, (4, -1)),
        lambda: ops.linear(x, ops.zeros([2, 2])),
        lambda: ops.mse_loss(x, ops.zeros([2])),
        lambda: ops.cross_entropy(x, ops.zeros([3], "int64")),
        lambda: ops.layer_norm(x, 2),
        lambda: ops.max_pool2d(x, 2),
    ):
        with pytest.raises(polymp.SetupError, match=r"\(2, 3\)"):
            fail()


def test_operator_clamp_keeps_a_nan():
    for values in ([np.nan], [np.nan, 2, -2]):
        assert_equal(ops.clamp(tensor(values), -1, 1), np.clip(values, -1, 1))


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_operator_large_products_of_strided_tensors(frozen, recomputed):
    """Large enough for a backend's fast path."""
    autograd = polymp.backend().autograd
    x, weight, outer = normal(2, 70, 40), normal(70, 90, seed=1), normal(2, 40, 90, seed=2)
    for product in ops.matmul, lambda a, b: ops.linear(a, ops.transpose(b, 0, 1)):
        leaves = [nn.Parameter(each, n != frozen) for n, each in enumerate((x, weight))]

        def run(product=product, leaves=leaves):
            return ops.sum(product(ops.transpose(leaves[0], 1, 2), leaves[1]) * tensor(outer))

        total = autograd.recompute(run) if recomputed else run()
        total.backward()
        assert_close(total, np.einsum("bir,io,bro", x, weight, outer, dtype=float), 5e-6)
        expected = np.einsum("bro,io->bir", outer, weight), np.einsum("bir,bro->io", x, outer)
        for number in {0, 1} - {frozen}:
            assert_close(grad(leaves[number]), expected[number], 5e-5)
