"""Checks of the graph engine against a plain OneFlow loop, for one rank or for two."""

import gc
import warnings

import numpy as np
import oneflow as flow
import pytest
from oneflow import nn

import polymp
from polymp.conformance.samples import arrays, assert_close, assert_equal, normal, own_share
from polymp_oneflow.graph import lifetime

TOLERANCE = 1e-5


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("factor", flow.ones(6))

    def forward(self, x):
        return x * self.factor


def network():
    flow.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), Scaled(), nn.Tanh(), nn.Linear(6, 3))


def loss_fn(model, batch):
    loss = nn.functional.mse_loss(model(batch["x"]), batch["y"])
    return loss * len(batch["x"].numpy()[0]) if batch.get("reads_values") else loss


def adam(parameters, lr=0.05, weight_decay=0.1):
    """An optimizer for each weight, since OneFlow's own counts the steps of all together."""
    return [flow.optim.AdamW([each], lr, weight_decay=weight_decay) for each in parameters]


class Twins:
    """A trainer, and a plain loop over a model of the same weights."""

    def __init__(self, build=network, plain_optimizers=None, **options):
        self.plain, self.model, self._steps = build(), build(), 0
        self.optimizers = (plain_optimizers or (lambda m: adam(m.parameters())))(self.plain)
        optimizer = options.pop("optimizer", lambda _: polymp.AdamW(0.05, weight_decay=0.1))
        self.optimizer, self._max_norm = optimizer(self.model), options.get("max_grad_norm")
        self.trainer = polymp.Trainer(self.model, loss_fn, optimizer=self.optimizer, **options)

    def change(self, action):
        with flow.no_grad():
            action(self.plain)
            action(self.model)

    def step(self, *leading, **constants):
        self._steps += 1
        batch = {
            key: normal(4, *leading, width, seed=self._steps)
            for key, width in {"x": 4, "y": 3}.items()
        }
        for parameter in self.plain.parameters():
            parameter.grad = None
        loss = loss_fn(self.plain, {key: flow.tensor(x) for key, x in batch.items()} | constants)
        loss.backward()
        if self._max_norm:
            assert (
                nn.utils.clip_grad_norm_(self.plain.parameters(), self._max_norm) > self._max_norm
            )
        for optimizer in self.optimizers:
            if any(p.grad is not None for g in optimizer.param_groups for p in g.parameters):
                optimizer.step()
        result = self.trainer.step(own_share(batch) | constants)
        assert_close(np.float32(result.loss), loss.item(), TOLERANCE)

    def check(self, engine="graph"):
        assert self.trainer.plan()["engine"] == engine
        assert_close(self.trainer.state_dict(), arrays(self.plain.state_dict()), TOLERANCE)


def compiles(trainer):
    return len(trainer._engines.current.programs.compiled)


def follows_writes(folder, zero):
    def rebind(model):
        model[0].weight.data = flow.tensor(normal(6, 4, seed=9))

    twins = Twins(zero=zero)
    twins.step()
    twins.change(lambda model: [each.mul_(0.5) for each in model.parameters()])
    twins.check()
    twins.change(lambda model: setattr(model[1], "factor", flow.arange(6.0, dtype=flow.float32)))
    twins.step()
    twins.change(rebind)
    twins.step()
    twins.check()
    path = f"{folder}/weights.safetensors"
    polymp.save_weights(network(), path)
    if zero == 3:
        with pytest.raises(polymp.SetupError, match="sharded"):
            polymp.load_weights(twins.model, path)
    else:
        twins.change(lambda model: polymp.load_weights(model, path))
    twins.step()
    twins.check()
    assert compiles(twins.trainer) == 1


def follows_groups_and_a_schedule(**layout):
    """The clipping norm is that of all groups together."""
    group = polymp.ParameterGroup("3.*", lr=0.01, weight_decay=0.5)
    twins = Twins(
        plain_optimizers=lambda m: adam(m[0].parameters()) + adam(m[3].parameters(), 0.01, 0.5),
        optimizer=lambda _: polymp.AdamW(0.05, weight_decay=0.1, groups=[group]),
        schedule=lambda updates: 2.0**updates,
        max_grad_norm=0.01,
        **layout,
    )
    for _ in range(3):
        twins.step()
        for optimizer in twins.optimizers:
            optimizer.param_groups[0]["lr"] *= 2
    twins.check()
    assert compiles(twins.trainer) == 1


def follows_oneflows_optimizer(kind, **layout):
    """The first layer's bias is in no group."""

    def optimizer(model):
        own = {"SGD": {"momentum": 0.5, "nesterov": True}, "Adam": {"betas": (0.5, 0.7)}}[kind]
        groups = [{"params": [model[0].weight]}, {"params": model[3].parameters(), "lr": 0.2} | own]
        return getattr(flow.optim, kind)(groups, lr=0.1, weight_decay=0.3)

    twins = Twins(plain_optimizers=lambda model: [optimizer(model)], optimizer=optimizer, **layout)
    both = *twins.optimizers, twins.optimizer
    schedulers = [flow.optim.lr_scheduler.LambdaLR(each, lambda n: 1 / (n + 1)) for each in both]
    for _ in range(3):
        twins.step()
        for scheduler in schedulers:
            scheduler.step()
    twins.check()
    assert compiles(twins.trainer) == 1


def follows_freezing(pp=1, **layout):
    """Adam's correction starts afresh for a weight that joins, and a frozen one keeps its state."""

    def train_first_layer(trains):
        for model in (twins.plain, twins.model):
            for parameter in model[0].parameters():
                parameter.requires_grad = trains

    polymp.init(pp=pp)
    twins = Twins(**layout)
    for trains in (False, True, False, True):
        train_first_layer(trains)
        twins.step()
    twins.step()
    twins.check()


def follows_a_new_head(**layout):
    def replace(model):
        flow.manual_seed(1)
        model[3] = nn.Linear(6, 3)

    twins = Twins(**layout)
    twins.step()
    twins.change(replace)
    twins.optimizers[2:] = adam(twins.plain[3].parameters())
    twins.step()
    twins.step()
    twins.check()


def hands_over_its_state(pp=1, **layout):
    polymp.init(pp=pp)
    twins = Twins(**layout)
    twins.step()
    twins.step()
    with pytest.warns(UserWarning, match="cannot compile.*runs eagerly"):
        twins.step(reads_values=True)
    twins.step()
    twins.check("eager")


def predicts(pp=1, **layout):
    polymp.init(pp=pp)
    twins, x = Twins(**layout), normal(3, 4, seed=polymp.current_mesh().dp_rank)
    for _ in range(2):
        twins.step()
        held = twins.trainer.plan()["weight_bytes"]
        expected = twins.plain(flow.tensor(x)).numpy()
        assert_close(twins.trainer.predict(lambda model, x: model(x), x), expected, TOLERANCE)
        assert_close(twins.trainer.whole_model()(flow.tensor(x)), expected, TOLERANCE)
        assert twins.trainer.plan()["weight_bytes"] == held
    twins.check()


def trains_beside_half_and_empty_weights(folder, **layout):
    def trainer(dtype):
        model = network()
        model.marker = nn.Parameter(flow.empty(0))
        rounded = model[0].weight.detach().to(flow.bfloat16).to(dtype)
        model[0].weight = nn.Parameter(rounded, requires_grad=False)
        return polymp.Trainer(model, loss_fn, optimizer=polymp.SGD(0.1), **layout)

    batch = own_share({"x": normal(4, 4), "y": normal(4, 3)})
    half, wide, resumed = trainer(flow.bfloat16), trainer(flow.float32), trainer(flow.bfloat16)
    assert half.step(batch) == wide.step(batch)
    assert half.model[0].weight.dtype == flow.bfloat16
    assert half.state_dict()["0.weight"].dtype == flow.float32
    assert half.plan()["engine"] == "graph"
    assert_equal(half.state_dict(), arrays(wide.state_dict()))
    for include_frozen in (True, False):
        half.save(folder, overwrite=True, include_frozen=include_frozen)
        resumed.load(folder)
        assert_equal(resumed.state_dict(), arrays(wide.state_dict()))


def skips_a_step_without_a_trace(**layout):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    trainer = polymp.Trainer(model, loss_fn, **layout)
    batch = own_share({"x": normal(8, 4), "y": normal(8, 3)})
    trainer.step(batch)
    before = arrays(trainer.state_dict())
    assert trainer.step(batch | {"x": batch["x"] * np.nan}).skipped
    assert_equal(trainer.state_dict(), before)
    assert not trainer.step(batch).skipped
    after = arrays(trainer.state_dict())
    assert np.isfinite(after["1.running_var"]).all()
    assert (after["1.running_var"] != before["1.running_var"]).all()
    assert after["1.num_batches_tracked"] == 2
    assert trainer.plan()["engine"] == "graph"


def evaluates_without_rows_on_one_rank():
    twins, batch = Twins(), {"x": normal(3, 4), "y": normal(3, 3)}
    rows = 3 * polymp.current_mesh().rank
    result = twins.trainer.evaluate({key: x[:rows] for key, x in batch.items()})
    expected = loss_fn(twins.plain, {key: flow.tensor(x) for key, x in batch.items()})
    assert_close(np.float32(result.loss), expected.item())
    twins.check()


def survives_one_rank_dropping_a_graph_early():
    first = Twins()
    first.step()
    if polymp.current_mesh().rank == 0:
        del first
        gc.collect()
    Twins().step()
    first = None
    gc.collect()
    lifetime.destroy_unused(polymp.current_mesh().world_group)
    assert not lifetime._held


def levels_off(engine):
    twins = Twins(engine=engine)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in range(1, 31):
            twins.step(length)
            assert twins.trainer.plan()["engine"] == ("graph" if length <= 8 else "eager")
    (warning,) = caught
    assert "Pad batches" in str(warning.message)
    twins.check("eager")


def runs_a_hook_of_one_rank():
    mesh, seen = polymp.init(seed=0), []
    model = polymp.nn.Linear(1, 1)
    if mesh.rank == 0:
        model.register_forward_hook(lambda *_: seen.append(1))
    trainer = polymp.Trainer(model, lambda model, x: model(x).mean())
    with pytest.warns(UserWarning, match="change to seen"):
        trainer.step(np.ones((1, 1)))
    trainer.step(np.ones((1, 1)))
    assert (trainer.plan()["engine"], len(seen)) == ("eager", 2 * (mesh.rank == 0))
