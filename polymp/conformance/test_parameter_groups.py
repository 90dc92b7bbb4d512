"""Parameter groups and schedule functions, against the optimizers written in NumPy."""

import json

import numpy as np
import pytest

import polymp
from polymp import ParameterGroup, Trainer, nn, ops
from polymp.conformance.samples import (
    arrays,
    assert_close,
    each_engine,
    has_graph,
    mlp,
    mlp_batch,
    module,
    mse,
    own_share,
)

GROUPS = [
    ParameterGroup("0.*", lr=0.01),
    ParameterGroup(["0.weight", "2.bias"], lr=0.2, weight_decay=0.5),
]
# Each setting comes from the first group that has it, and `no_decay` goes before them all.
EXPECTED = {
    "0.weight": (0.01, 0.5),
    "0.bias": (0.01, 0.1),
    "2.weight": (0.05, 0.1),
    "2.bias": (0.2, 0),
}


def factor(updates):
    return [0.0, 1.0, 0.3, 2.0][updates]


def gradients_of(weights, batch):
    hidden = np.tanh(batch["x"] @ weights["0.weight"].T + weights["0.bias"])
    error = 2 * (hidden @ weights["2.weight"].T + weights["2.bias"] - batch["y"]) / batch["y"].size
    inner = error @ weights["2.weight"] * (1 - hidden**2)
    parts = inner.T @ batch["x"], inner.sum(0), error.T @ hidden, error.sum(0)
    return dict(zip(EXPECTED, parts, strict=True))


def reference(kind, weights):
    """The weights after four steps, with all gradients clipped together to a norm of 0.2."""
    weights = {name: np.float64(values) for name, values in weights.items()}
    means, squares = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for done in range(4):
        gradients = gradients_of(weights, mlp_batch(done))
        norm = np.sqrt(sum((each**2).sum() for each in gradients.values()))
        assert norm > 0.2
        for name, (lr, decay) in EXPECTED.items():
            gradient, lr = gradients[name] * 0.2 / (norm + 1e-6), lr * factor(done)
            if kind == "SGD":
                means[name] = 0.9 * means[name] + gradient + decay * weights[name]
                weights[name] = weights[name] - lr * means[name]
                continue
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
            size = np.sqrt(squares[name] / (1 - 0.999 ** (done + 1))) + 1e-2
            change = means[name] / (1 - 0.9 ** (done + 1)) / size
            weights[name] = weights[name] * (1 - lr * decay) - lr * change
    return weights


def check_groups(kind, engine, zero=0, **layout):
    polymp.init(seed=0, **layout)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
    expected = reference(kind, arrays(model.state_dict()))
    if "tp" in layout:
        polymp.parallelize(model, {"0": "column", "2": "row"})
    own = {"momentum": 0.9} if kind == "SGD" else {"eps": 1e-2}
    optimizer = getattr(polymp, kind)(
        0.05, weight_decay=0.1, no_decay="2.bias", groups=GROUPS, **own
    )
    trainer = Trainer(
        model,
        mse,
        optimizer=optimizer,
        schedule=factor,
        max_grad_norm=0.2,
        zero=zero,
        engine=engine,
    )
    for done in range(4):
        assert trainer.step(own_share(mlp_batch(done))).lr == pytest.approx(0.05 * factor(done))
    assert_close(arrays(trainer.state_dict()), expected, 1e-5)
    return trainer


@each_engine
@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_trainer_gives_each_group_its_rate_and_decay(kind, engine, tmp_path):
    checkpoint = check_groups(kind, engine).save(tmp_path)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert (manifest["version"], manifest["schedule"]) == (3, {"kind": "function"})
    assert manifest["optimizer"]["groups"] == [
        {"pattern": "0.*", "lr": 0.01, "weight_decay": None},
        {"pattern": ["0.weight", "2.bias"], "lr": 0.2, "weight_decay": 0.5},
    ]


LAYOUTS = [{"zero": 0}, {"zero": 1}, {"zero": 2}, {"zero": 3}, {"tp": 2}, {"pp": 2}]
CASES = [("eager", layout) for layout in LAYOUTS]
if has_graph():
    CASES += [("graph", {"zero": 1})]
    CASES += [pytest.param("graph", each, marks=pytest.mark.slow_graph) for each in LAYOUTS[4:]]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("engine", "layout"), CASES, ids=str)
def test_trainer_follows_groups_under_every_layout(engine, layout):
    check_groups("AdamW", engine, **layout)


def test_trainer_finds_a_tied_weight_by_any_name_and_a_skip_holds_the_schedule():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    second.weight = first.weight
    model = module(lambda self, x: self.first(x) + self.second(x), first=first, second=second)
    before, asked = polymp.to_numpy(first.weight), []
    trainer = Trainer(
        model,
        lambda model, x: ops.mean(model(x)),
        optimizer=polymp.SGD(0.1, groups=[ParameterGroup("second.*", lr=1.0)]),
        schedule=lambda updates: asked.append(updates) or polymp.tensor(0.5),
        engine="eager",
    )
    for value in (np.nan, 1.0, 1.0):
        trainer.step(np.full((1, 1), value))
    assert asked == [0, 0, 1]
    assert_close(first.weight, before - 2)


def test_trainer_refuses_groups_and_schedules_that_cannot_take_effect():
    def step(*groups, **options):
        optimizer = polymp.SGD(groups=groups)
        Trainer(mlp(), mse, optimizer=optimizer, engine="eager", **options).step(mlp_batch(0))

    everything = ParameterGroup("*", lr=0.1)
    for action, message in [
        (lambda: step(ParameterGroup(["0.*", "head.*"], lr=1)), r"'head.\*' matches no.*0.weight"),
        (lambda: step(everything, ParameterGroup("bias", lr=1)), "narrower pattern first"),
        (lambda: step({"params": []}), "groups holds a dict"),
        (lambda: ParameterGroup(list(mlp().parameters())), "pattern for parameters' names"),
        (lambda: ParameterGroup("*", lr=-1), "lr is -1"),
        (lambda: step(schedule=lambda: 1), "step the scheduler after"),
        (lambda: step(schedule=0.5), "schedule is a float"),
        (lambda: step(schedule=lambda _: None), r"schedule\(0\) is None"),
        (lambda: step(schedule=lambda _: float("nan")), r"schedule\(0\) is nan"),
    ]:
        with pytest.raises(polymp.SetupError, match=message):
            action()
