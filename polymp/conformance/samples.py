"""Small models, batches and helpers that the tests share."""

import importlib

import numpy as np
import pytest

import polymp
from polymp import nn, ops, registry
from polymp.native import walking


def framework():
    return importlib.import_module(polymp.backend().spec.framework)


def native_layer(name, *arguments, **options):
    known = framework().nn
    layer = (getattr(known, name, None) or getattr(known, name[:-1] + "D"))(*arguments, **options)
    walking.move_(layer, polymp.current_mesh().device)
    return layer


def native_optimizer(name, parameters, lr=0.05, **options):
    """An optimizer by PyTorch's name and arguments, under either of the frameworks' APIs."""
    if hasattr(framework(), "optimizer"):
        name = "Momentum" if "momentum" in options else name.replace("prop", "Prop")
        if "nesterov" in options:
            options["use_nesterov"] = options.pop("nesterov")
        return getattr(framework().optimizer, name)(lr, parameters=list(parameters), **options)
    return getattr(framework().optim, name)(list(parameters), lr, **options)


def native_sgd(parameters, lr, weight_decay=0.0):
    if hasattr(framework(), "optimizer"):
        return framework().optimizer.SGD(lr, list(parameters), weight_decay)
    return framework().optim.SGD(list(parameters), lr, weight_decay=weight_decay)


def has_graph():
    return registry.capability("graph", "cpu").support != "unsupported"


def engines():
    return ["eager", "graph"] if has_graph() else ["eager"]


each_engine = pytest.mark.parametrize("engine", engines())


def each_engine_with_a_slow_graph(test):
    cases = [pytest.param(x, marks=[pytest.mark.slow_graph] * (x == "graph")) for x in engines()]
    return pytest.mark.parametrize("engine", cases)(test)


def module(compute, **members):
    """A module whose forward is `compute(self, ...)`. Arrays become its parameters."""

    class Sample(nn.Module):
        forward = compute

    sample = Sample()
    for name, member in members.items():
        is_layer = isinstance(member, polymp.backend().modules.base)
        setattr(sample, name, member if is_layer else nn.Parameter(np.float32(member)))
    return sample


def freeze(*parameters, frozen=True):
    for each in parameters:
        polymp.backend().autograd.set_requires_grad(each, not frozen)


def checkpointed(function, x, reentrant=True):
    """The framework's own activation checkpointing. OneFlow's is never reentrant."""
    name = polymp.backend().spec.framework
    if name == "paddle":
        fleet = importlib.import_module("paddle.distributed.fleet.utils")
        return fleet.recompute(function, x, use_reentrant=reentrant, preserve_rng_state=False)
    options = {} if name == "oneflow" else {"use_reentrant": reentrant}
    return importlib.import_module(f"{name}.utils.checkpoint").checkpoint(function, x, **options)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def mlp_batch(seed, rows=12):
    return {"x": normal(rows, 5, seed=seed), "y": normal(rows, 3, seed=seed)}


def mse(model, batch):
    return ops.mse_loss(model(batch["x"]), batch["y"])


def own_share(batch):
    mesh = polymp.current_mesh()
    return {key: np.array_split(rows, mesh.dp_size)[mesh.dp_rank] for key, rows in batch.items()}


def arrays(named):
    return {name: polymp.to_numpy(value) for name, value in dict(named).items()}


def grad(parameter):
    gradient = polymp.backend().autograd.grad(parameter)
    return None if gradient is None else polymp.to_numpy(gradient)


def from_every_rank(value):
    """`[world_size, ...]`."""
    own = polymp.tensor(polymp.to_numpy(value)[None])
    return polymp.to_numpy(polymp.current_mesh().world_group.all_gather(own))


def assert_close(actual, expected, tolerance=2e-6):
    """Each element must be within `tolerance * (1 + abs(expected))`.

    The default suits a result that is off by one or two float32 roundings. Any other tolerance is
    about ten times the largest gap on the three backends, or less.
    """
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_close(actual[name], expected[name], tolerance)
        return
    actual = polymp.to_numpy(actual)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_equal(actual, expected):
    assert_close(actual, expected, tolerance=0)


class Spy:
    """A real group that also lists the operations it is asked for."""

    def __init__(self, group):
        self._group, self.calls = group, []
        self.rank, self.size, self.device = group.rank, group.size, group.device
        self.allocate, self.on_host = group.allocate, group.on_host

    def __getattr__(self, name):
        def call(tensor, *arguments):
            self.calls.append((name, tuple(tensor.shape)))
            return getattr(self._group, name)(tensor, *arguments)

        return call
