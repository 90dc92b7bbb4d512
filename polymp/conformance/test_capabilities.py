"""The capability table against what the backend really does."""

import contextlib
import dataclasses

import numpy as np
import pytest

import polymp
from polymp import nn, ops, registry
from polymp.conformance.samples import mlp_batch, mse, own_share
from polymp.errors import UnsupportedError
from polymp.interfaces.capabilities import FEATURES, Capability

# For each feature, the arguments of `init` and of `Trainer` that need it.
USES = {
    **{precision: ({}, {"precision": precision}) for precision in ("bf16", "fp16", "fp8")},
    "all_reduce": ({}, {}),
    "fp8_reduce": ({}, {"fp8_reduce": True}),
    "compile": ({}, {"compile": True}),
    "graph": ({}, {"engine": "graph"}),
    "tensor_parallel": ({"tp": 2}, {}),
    "pipeline": ({"pp": 2}, {}),
    "zero": ({}, {"zero": 2}),
    "recompute": ({}, {"recompute": "0"}),
    "auto_parallel": ({}, {"auto_parallel": True}),
}


def declared(feature):
    return registry.capability(feature, polymp.current_mesh().device)


def learns_with(feature):
    layout, options = USES[feature]
    polymp.init(**layout)
    model = nn.Sequential(nn.ColumnParallelLinear(5, 8), nn.RowParallelLinear(8, 3))
    trainer = polymp.Trainer(model, mse, optimizer=polymp.SGD(0.1), **options)
    losses = [trainer.step(own_share(mlp_batch(0))).loss for _ in range(8)]
    return losses[-1] < 0.95 * losses[0]


def has_code_for(feature):
    """The core has every feature but these, for which a backend must bring a class."""
    spec = polymp.backend().spec
    graph = spec.graph_engine
    own = {"graph": graph, "auto_parallel": graph, "compile": graph or spec.compiler}
    return own.get(feature, True)


@contextlib.contextmanager
def claiming(feature):
    """The table without its gap, so that polymp does not refuse before the backend has tried."""
    backend, claim = polymp.backend(), {feature: Capability("native", "Assumed.")}
    spec = backend.spec
    backend.spec = dataclasses.replace(
        spec, capabilities=lambda d: {**spec.capabilities(d), **claim}
    )
    try:
        yield
    finally:
        del backend.spec


def test_capability_table_is_complete():
    assert USES.keys() == FEATURES.keys() - {"timeout", "replay"}
    for feature in FEATURES:
        assert declared(feature).support in ("native", "emulated", "limited", "unsupported")
        assert declared(feature).reason


@pytest.mark.ranks(2)
@pytest.mark.parametrize("feature", USES)
def test_capability_works_or_is_a_gap_that_is_still_open(feature):
    if declared(feature).support != "unsupported":
        assert learns_with(feature)
        return
    with pytest.raises(UnsupportedError, match=feature) as refusal:
        learns_with(feature)
    if has_code_for(feature):  # then that code must refuse too, or the table is stale
        with claiming(feature), pytest.raises(UnsupportedError):
            learns_with(feature)
    raise refusal.value


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_capability_half_kernels_are_missing_only_where_declared(precision):
    half, works = polymp.tensor(np.eye(2), precision), False
    with contextlib.suppress(Exception):
        product = polymp.backend().kernels.matmul(half, half)
        works = (
            ops.dtype(product) == ops.dtype(half) and (polymp.to_numpy(product) == np.eye(2)).all()
        )
    device = polymp.current_mesh().device
    has_kernels = polymp.backend().has_kernels(precision, device)
    # On an old card, CUDA itself emulates a bf16 product.
    assert works == has_kernels or (works and device != "cpu" and precision == "bf16")
    assert works or declared(precision).support != "native"
