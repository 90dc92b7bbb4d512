"""The values and gradients of `operator_cases` against NumPy: eagerly, and in one graph."""

import functools

import numpy as np
import pytest

import polymp
from polymp import nn, ops, registry, tensor
from polymp.conformance.operator_cases import CASES, real
from polymp.conformance.operator_reference import REFERENCES
from polymp.conformance.reference import gradient
from polymp.conformance.samples import assert_close, grad, module

# One of each kind that rests on a kernel of its own, since a graph is slow to compile.
IN_A_QUICK_GRAPH = """div-3 cumsum-0 topk-0 max-2 index-1 slice-0 scatter-0 scatter_add-0 pad-0
repeat_interleave-0 conv_transpose2d-0 max_pool2d-0 interpolate-2 group_norm-0 gru-0"""


def is_real(array):
    return array.dtype.kind == "f"


def expected_results(case, arrays=None):
    wide = [x.astype(np.float64) if is_real(x) else x for x in arrays or case.arrays()]
    with np.errstate(all="ignore"):
        return [np.asarray(each) for each in case.run(REFERENCES[case.name], wide)]


def direction(result):
    return real(*result.shape, seed=9)


def expected_gradients(case):
    """Those of the floating results' sum along `direction`, by the position of each real array."""
    arrays = case.arrays()

    def projected(at, x):
        results = expected_results(case, [*arrays[:at], x, *arrays[at + 1 :]])
        return sum((y * direction(y)).sum() for y in results if is_real(y))

    return {
        at: gradient(functools.partial(projected, at), x.astype(np.float64))
        for at, x in enumerate(arrays)
        if case.is_smooth and is_real(x) and x.size
    }


def projection(results):
    floating = (y for y in results if "float" in ops.dtype(y))
    return sum(ops.sum(y * tensor(direction(y))) for y in floating)


@pytest.mark.parametrize("name", CASES)
def test_operator_case(name):
    case = CASES[name]
    operands = [nn.Parameter(x) if is_real(x) else tensor(x) for x in case.arrays()]
    results = case.run(getattr(ops, case.name), operands)
    for result, expected in zip(results, expected_results(case), strict=True):
        assert ops.dtype(result) == ("float32" if is_real(expected) else expected.dtype.name)
        if is_real(expected):
            assert_close(result, expected, 1e-5)
        else:
            assert polymp.to_numpy(result).tolist() == expected.tolist()
    if gradients := expected_gradients(case):
        projection(results).backward()
    for at, expected in gradients.items():
        assert_close(grad(operands[at]), expected, 5e-5)


def mismatch(result, expected):
    """The largest relative gap, which a graph can return as a metric; 1 for a misplaced NaN."""
    assert tuple(result.shape) == expected.shape
    if not expected.size:
        return ops.zeros([])
    if not is_real(expected):
        return ops.astype(ops.any(ops.ne(result, tensor(expected))), "float32")
    result, wanted = ops.detach(result), tensor(expected)
    is_same = (result == wanted) | (ops.isnan(result) & ops.isnan(wanted))
    gap = ops.where(is_same, 0.0, ops.abs(result - wanted) / (1 + ops.abs(wanted)))
    return ops.sum(ops.where(ops.isfinite(gap), gap, 1.0)) / expected.size


def check_in_one_graph(names):
    """With SGD at the rate 1, a step takes each operand's gradient off it."""
    registry.require("graph", "cpu")
    gradients = {name: expected_gradients(CASES[name]) for name in names}
    weights = {f"{name}_{at}": CASES[name].arrays()[at] for name in names for at in gradients[name]}
    model = module(None, **{key.replace("-", "_"): np.atleast_1d(x) for key, x in weights.items()})

    def operand(name, at, zeros):
        x = CASES[name].arrays()[at]
        if not x.size:  # OneFlow crashes on an empty array in a graph of several ranks
            return ops.zeros(x.shape)
        is_weight = at in gradients[name]
        value = getattr(model, f"{name}_{at}".replace("-", "_")) if is_weight else tensor(x)
        value = ops.reshape(value, x.shape)
        if x.shape[:1] != (2,):
            return value
        # This has the rows split over the data ranks, as those of an activation are.
        return ops.where(
            ops.reshape(zeros, [2, *[1] * (x.ndim - 1)]) == 0, value, ops.detach(value)
        )

    def loss(model, zeros):
        values = {"loss": 0.0}
        for name in names:
            case = CASES[name]
            operands = [operand(name, at, zeros) for at in range(len(case.arrays()))]
            results = case.run(getattr(ops, case.name), operands)
            values[name] = sum(map(mismatch, results, expected_results(case)))
            if gradients[name]:
                values["loss"] = values["loss"] + projection(results)
        return values

    trainer = polymp.Trainer(model, loss, optimizer=polymp.SGD(1.0), engine="graph")
    metrics = trainer.step(np.zeros(2 // polymp.current_mesh().dp_size, np.float32)).metrics
    wrong = [(name, metrics[name]) for name in names if not metrics[name] < 1e-5]
    after = trainer.state_dict()
    for name in names:
        for at, expected in gradients[name].items():
            moved = weights[f"{name}_{at}"] - polymp.to_numpy(
                after[f"{name}_{at}".replace("-", "_")]
            )
            if not np.allclose(moved, expected, 1e-4, 1e-4):
                wrong.append((name, at))
    assert not wrong, wrong


@pytest.mark.ranks(2)
def test_operator_kinds_in_a_graph():
    check_in_one_graph(IN_A_QUICK_GRAPH.split())


@pytest.mark.slow_graph
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("part", range(4))
def test_operator_cases_in_a_graph(part):
    check_in_one_graph(list(CASES)[part::4])
