"""`polymp.ops` against PyTorch's own operators: dtypes, values and gradients, at the edges too.

Each test runs twice: as on PyTorch, and as the core composes the operators for other backends.
"""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import polymp
from polymp import ops
from polymp.conformance import test_operators
from polymp.conformance.operator_cases import (
    CASES,
    EMPTY,
    HUGE,
    IMAGE,
    LINE,
    ODD,
    SCALAR,
    TIED,
    VOLUME,
    WHOLE,
    ZEROS,
    X,
    call,
    edge,
    real,
)

aten = torch.ops.aten


def recurrent(kind):
    def run(x, state, weights, num_layers=1, bidirectional=False, batch_first=False):
        if state is None:
            state = torch.zeros(num_layers, x.shape[not batch_first], weights[1].shape[1])
            state = (state, state) if kind == "lstm" else state
        layers = len(state[0] if kind == "lstm" else state) // (1 + bidirectional)
        settings = weights[2].ndim == 1, layers, 0.0, True, bidirectional, batch_first
        return getattr(torch, kind)(x, state, weights, *settings)

    return run


THEIRS = {
    "index": aten.index,
    "index_put": aten.index_put,
    "slice": aten.slice,
    "repeat": torch.Tensor.repeat,
    "unfold": torch.Tensor.unfold,
    "vector_norm": torch.linalg.vector_norm,
    "sort": lambda x, dim, down=False: tuple(torch.sort(x, dim=dim, descending=down, stable=True)),
    "argsort": lambda x, dim, down: torch.argsort(x, dim=dim, descending=down, stable=True),
    "lstm": recurrent("lstm"),
    "gru": recurrent("gru"),
    "rnn": recurrent("rnn_tanh"),
}


def outcome(case, function):
    """The results, and the gradients of their sum with fixed random weights."""
    operands = [
        torch.tensor(each.copy(), requires_grad=each.dtype.kind == "f") for each in case.arrays()
    ]
    results = case.run(lambda *args, **kwargs: plain(function(*args, **kwargs)), operands)
    weighted = [
        (y * torch.tensor(real(*y.shape, seed=9))).sum() for y in results if y.requires_grad
    ]
    leaves = [each for each in operands if each.requires_grad]
    if not weighted:
        return results, [torch.zeros_like(each) for each in leaves]
    return results, torch.autograd.grad(sum(weighted), leaves, materialize_grads=True)


def plain(result):
    return tuple(result) if isinstance(result, tuple) else result


def pytorchs(name):
    return THEIRS.get(name) or getattr(functional, name, None) or getattr(torch, name)


def compare(case):
    (results, gradients), (expected, theirs) = (
        outcome(case, function) for function in (getattr(ops, case.name), pytorchs(case.name))
    )
    options = {"equal_nan": True, "msg": lambda text: f"{case}\n{text}"}
    for result, wanted in zip(results, expected, strict=True):
        tolerance = 2e-5 if wanted.is_floating_point() else 0
        torch.testing.assert_close(result, wanted, rtol=tolerance, atol=tolerance, **options)
    if all(np.isfinite(each).all() for each in case.arrays()):
        torch.testing.assert_close(gradients, theirs, rtol=1e-4, atol=1e-4, **options)


@pytest.fixture(autouse=True, params=["native", "composed"])
def kernels(request, monkeypatch):
    polymp.init()
    if request.param == "composed":
        monkeypatch.setattr(polymp.backend().kernels, "replacements", {})


def edges():
    """Ties, kinks, tensors without elements or dimensions, and extreme integers."""
    kinks, ties = np.float32([-3, -1, 0, 1, 3, 6]), np.round(real(2, 2, 5, 6))
    for name in "abs", "relu", "leaky_relu", "elu", "hardtanh", "hardsigmoid", "hardswish":
        yield call(name, kinks)
    yield from (call(name, kinks * 40) for name in ("softplus", "logsigmoid", "mish"))
    yield from (call("clamp", kinks, *bounds) for bounds in ((-1, 1), (3, 1), (None, 0.5)))
    yield from (call("pow", abs(kinks), power) for power in (0, 1, 2, abs(kinks), 0 * kinks))
    yield call("pow", np.array([[-2], [-1], [0], [1], [3]]), np.array([-3, -2, 0, 39]))
    yield call("pow", np.array([[-1], [0], [1]]), np.array([64, 65, 2**40]))
    for name in "remainder", "fmod":
        yield from (call(name, kinks * 1e3, y) for y in (0.7, -3.0))
        yield from (edge(name, ODD, y) for y in (2.0, -math.inf))
        yield call(name, HUGE, HUGE[0, ::-1] // 3)
    yield from (call("div", kinks, 0.1, rounding_mode=mode) for mode in ("floor", "trunc"))
    for name in "amax", "amin", "max", "min", "prod", "cumsum", "cumprod", "logsumexp", "sort":
        yield from (call(name, x, dim) for x, dim in ((ZEROS, 1), (TIED[:1], 1), (SCALAR, 0)))
    for name in "sum", "prod", "any", "all", "cumsum", "sort", "flip", "logsumexp":
        yield call(name, EMPTY, [1] if name == "flip" else 1)
    yield from (call(name, SCALAR) for name in ("neg", "floor", "any", "prod", "argmax"))
    yield from (
        call(name, SCALAR, np.array(np.float32(2))) for name in ("add", "maximum", "pow", "lt")
    )
    yield from (call("vector_norm", ZEROS * zero, order) for zero in (0, 1) for order in (0, 1, 2))
    yield call("std", ZEROS * 0, 1)
    yield from (call("topk", X, k) for k in (0, 5))
    yield from (call("repeat", x, (0, 2)) for x in (X, SCALAR))
    yield call("index", X, [None, np.zeros(0, np.int64)])
    yield call("index", X, [np.array(-1)])
    yield call("index", VOLUME, [None, np.array([[1], [0]]), None, np.array([2, 0, 1])])
    yield call("index_put", WHOLE, [np.array([1, 1])], np.array(2), True)
    yield from (call("diagonal", IMAGE, offset, 3, 2) for offset in (-7, -2, 0, 4))
    yield call("cat", [real(0), IMAGE], 2)
    yield call("einsum", "ij,kj", WHOLE, WHOLE)
    yield call("einsum", "b...j,...j->b...", real(2, 3, 1, 5), real(4, 1))
    yield call("einsum", "ij,ij->", X, X)
    yield from (call(name, ties, 2) for name in ("max_pool2d", "max_pool3d", "adaptive_max_pool2d"))
    yield call("max_pool2d", ties, 2, 1, 1, 2)
    for reduce, own, x in itertools.product(("sum", "mean", "amin"), (False, True), (X, WHOLE)):
        yield call("scatter_reduce", x, 1, abs(WHOLE) % 3, x * 2, reduce, include_self=own)


def geometries():
    """Combinations of the settings of padding, pooling, convolution and resizing."""
    product, flags = itertools.product, (False, True)
    for mode, sides in product(("constant", "reflect", "replicate"), product((-2, 0, 3), repeat=2)):
        yield call("pad", LINE, sides, mode)
    for kernel, stride, pad, ceil, flag in product((2, 3), (1, 2, 4), (0, 1), flags, flags):
        yield call("max_pool2d", IMAGE, kernel, stride, pad, 1 + flag, ceil)
        yield call("avg_pool2d", IMAGE, kernel, stride, pad, ceil, flag)
        yield call("avg_pool3d", VOLUME, kernel, stride, pad, ceil, flag)
    for stride, pad, extra, gap in product((1, 3), (0, 3), (0, 1), (1, 2)):
        if extra < max(stride, gap):
            yield call("conv_transpose1d", LINE, real(2, 2, 2), real(4), stride, pad, extra, 2, gap)
    yield from (call("adaptive_max_pool1d", LINE, size) for size in (1, 4, 5, 7, 9))
    targets = [{"size": n} for n in (1, 5, 13)] + [{"scale_factor": n} for n in (0.5, 1.3, 3)]
    for target in targets:
        for mode in "nearest", "nearest-exact", "area":
            yield call("interpolate", IMAGE, mode=mode, **target)
        for mode, corners, blur in product(("bilinear", "bicubic"), flags, flags):
            if not (corners and blur):
                yield call(
                    "interpolate", IMAGE, mode=mode, align_corners=corners, antialias=blur, **target
                )
    for modes in product(
        ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), flags
    ):
        yield call("grid_sample", IMAGE, real(2, 3, 4, 2) * 2, *modes)


@pytest.mark.parametrize("cases", [CASES.values, edges, geometries], ids=lambda each: each.__name__)
def test_values_and_gradients(cases):
    for case in cases():
        compare(case)


def test_type_promotion():
    dtypes = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64"
    vectors = [torch.tensor([3, 1]).to(getattr(torch, name)) for name in dtypes.split()]
    operands = [*vectors, *(each[0] for each in vectors), True, 2, 0.5]
    condition = torch.tensor([True, False])
    for x, y in itertools.product(operands[:-3], operands):
        for name in "add", "mul", "div", "lt":
            torch.testing.assert_close(getattr(ops, name)(x, y), getattr(torch, name)(x, y))
        torch.testing.assert_close(ops.where(condition, x, y), torch.where(condition, x, y))


def test_every_elementwise_operator_and_reduction_of_core_aten_is_there_and_tested():
    wanted = set()
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        if qualified.startswith("aten::"):
            tags = getattr(getattr(aten, name), overload or "default").tags
            if torch.Tag.core in tags and {torch.Tag.pointwise, torch.Tag.reduction} & set(tags):
                wanted.add(name)
    wanted.remove("clone")  # no operator here changes a tensor, so a copy is the tensor itself
    assert len(wanted) > 70
    assert wanted <= set(ops.__all__)
    assert wanted <= {case.name for case in CASES.values()} | set(test_operators.CASES)
