"""Whatever Python a graph has fixed, a change to it takes effect, as in a plain loop."""

import ctypes
import importlib
import os
import types
import warnings

import numpy as np
import oneflow as flow
import pytest

import polymp
from polymp.conformance.samples import arrays, assert_close, module, normal

BETA = 1.0
X = normal(4, 3)


def follows_a_plain_loop(make, engine, steps=3, warning=None):
    """`make` gives a model, its loss, and a function that the loop calls after each step."""

    def run(train):
        polymp.init(seed=0)
        flow.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        model, loss_fn, change = make()
        step, losses = train(model, loss_fn), []
        for number in range(steps):
            change(number)
            losses.append(step())
        return np.array(losses), arrays(model.state_dict())

    def plain(model, loss_fn):
        optimizer = flow.optim.SGD(model.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            loss = loss_fn(model, flow.tensor(X))
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    def by_trainer(model, loss_fn):
        trainers.append(polymp.Trainer(model, loss_fn, optimizer=polymp.SGD(0.1)))
        return lambda: trainers[0].step(X).loss

    trainers, expected = [], run(plain)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = run(by_trainer)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)
    assert trainers[0].plan()["engine"] == engine
    assert not warning or any(warning in str(each.message) for each in caught)


def squares(model, x):
    return (model(x) ** 2).mean()


def with_a_global():
    def change(step):
        global BETA
        BETA = 1.0 + step // 2

    return flow.nn.Linear(3, 3), lambda model, x: squares(model, x) * BETA, change


def with_a_config():
    cfg = types.SimpleNamespace(beta=1.0, step=0)

    def change(step):
        cfg.beta, cfg.step = 1.0 + step // 2, step

    return flow.nn.Linear(3, 3), lambda model, x: squares(model, x) * cfg.beta, change


@pytest.mark.parametrize("make", [with_a_global, with_a_config])
def test_a_value_that_the_loop_changes_gets_a_new_graph(make, monkeypatch):
    monkeypatch.setattr("polymp_oneflow.graph.programs.MOST_COMPILES", 2)  # none for `cfg.step`
    follows_a_plain_loop(make, "graph")


def test_an_installed_package_is_watched_like_any_code(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    source = "BETA = 1.0\ndef loss_fn(model, x):\n    return (model(x) ** 2).mean() * BETA\n"
    (folder / "installed_losses.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    package = importlib.import_module("installed_losses")

    def change(step):
        package.BETA = 1.0 + step // 2

    follows_a_plain_loop(lambda: (flow.nn.Linear(3, 3), package.loss_fn, change), "graph")


def test_an_environment_variable_is_watched(monkeypatch):
    def loss_fn(model, x):
        return squares(model, x) * float(os.environ["BETA"])

    def change(step):
        monkeypatch.setenv("BETA", str(1 + step // 2))

    follows_a_plain_loop(lambda: (flow.nn.Linear(3, 3), loss_fn, change), "graph")


def test_a_file_is_read_in_each_step(tmp_path):
    def loss_fn(model, x):
        return squares(model, x) * float(path.read_text())

    path = tmp_path / "beta.txt"
    parts = loss_fn, lambda step: path.write_text(str(1 + step))
    follows_a_plain_loop(lambda: (flow.nn.Linear(3, 3), *parts), "eager", warning="it uses path")


def test_mixup_draws_a_factor_in_each_step():
    def loss_fn(model, x):
        return squares(model, x * np.random.beta(0.4, 0.4))  # noqa: NPY002

    follows_a_plain_loop(
        lambda: (flow.nn.Linear(3, 3), loss_fn, id), "eager", warning="random generator"
    )


def from_none(self, x):
    y = self.inner(x) if self.h is None else self.inner(x) + self.h
    self.h = y.detach()
    return y


def in_place(self, x):
    self.h.add_(1.0)
    return self.inner(x) + self.h


@pytest.mark.parametrize("forward", [from_none, in_place])
def test_a_state_in_an_attribute_is_carried_on(forward):
    def make():
        model = module(forward, inner=flow.nn.Linear(3, 3))
        model.h = None if forward is from_none else flow.zeros(3)
        return model, squares, id

    follows_a_plain_loop(make, "eager", warning="change to model.h")


def test_a_batch_norm_sees_two_views():
    def make():
        model = flow.nn.Sequential(flow.nn.Linear(3, 3), flow.nn.BatchNorm1d(3))
        return model, lambda model, x: ((model(x) - model(x * x)) ** 2).mean(), id

    follows_a_plain_loop(make, "eager", warning="statistics twice")


def test_a_hook_on_one_rank_sends_all_to_the_eager_engine(on_two_ranks):
    on_two_ranks("graph_cases", "runs_a_hook_of_one_rank")


def test_a_loss_may_follow_the_trainers_steps():
    trainer = polymp.Trainer(
        module(print, w=[1.0]),
        lambda model, x: (model.w * x).sum() * (trainer.steps + 1),
        optimizer=polymp.SGD(0.0),
    )
    assert [trainer.step(np.ones(1)).loss for _ in range(2)] == [1, 2]


def test_a_change_that_no_snapshot_sees_is_found_by_the_eager_loss():
    factor = ctypes.c_float(1)

    def loss_fn(model, x):
        return (model.w * x).sum() * factor.value

    trainer = polymp.Trainer(module(print, w=[1.0]), loss_fn, optimizer=polymp.SGD(0.0))
    for _ in range(7):
        trainer.step(np.ones(1))
    factor.value = 3
    trainer.step(np.ones(1))
    with pytest.warns(UserWarning, match="loss of 1 for the eager 3"):
        assert trainer.step(np.ones(1)).loss == 3
