"""That ZeRO, recomputation and pipeline stages take effect, on the framework's own layers too."""

import numpy as np
import pytest

import polymp
from polymp import SGD, Trainer, models, nn, ops
from polymp.conformance import reference as ref
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    framework,
    from_every_rank,
    mlp,
    mlp_batch,
    module,
    mse,
    native_layer,
    normal,
    own_share,
)


def stock_network(dropout=0.0):
    layers = [
        ("Conv2d", 2, 5, 3),
        ("BatchNorm2d", 5),
        ("ReLU",),
        ("Flatten",),
        ("Linear", 20, 101),
        ("Dropout", dropout),
        ("Tanh",),
        ("Linear", 101, 103),
        ("LayerNorm", 103),
        ("Linear", 103, 3),
    ]
    return native_layer("Sequential", *(native_layer(*each) for each in layers))


def train_stock_network(model, rows=12, **options):
    trainer = Trainer(model, mse, optimizer=SGD(0.02, momentum=0.9), **options)
    batches = ({"x": normal(rows, 2, 4, 4, seed=n), "y": normal(rows, 3, seed=n)} for n in range(3))
    return trainer, [trainer.step(own_share(batch)).loss for batch in batches]


@each_engine
@pytest.mark.ranks(3)
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_trainer_zero_shards_what_it_should(engine, zero):
    plain, expected = train_stock_network(stock_network(), engine="eager")
    polymp.init(seed=0)
    trainer, losses = train_stock_network(stock_network(), engine=engine, zero=zero)
    assert_close(losses, expected)
    assert_close(trainer.state_dict(), arrays(plain.state_dict()))
    if zero < 3:
        assert_close(arrays(trainer.model.state_dict()), arrays(plain.state_dict()))
    for size, from_stage in ("optimizer_bytes", 1), ("gradient_bytes", 2), ("weight_bytes", 3):
        if (held := trainer.plan()[size]) is not None:
            assert (0.3 < held / plain.plan()[size] < 0.37) == (zero >= from_stage), size


@pytest.mark.ranks(3)
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_trainer_zero_with_unused_tiny_and_frozen_parameters(zero):
    def loss_fn(model, x):
        return model(x) + sum(ops.sum(each * each) for each in list(model.parameters())[:1])

    model = module(lambda self, x: ops.mean(x * self.frozen), used=[3], unused=[1], frozen=[2])
    polymp.backend().autograd.set_requires_grad(model.frozen, False)
    trainer = Trainer(model, loss_fn, optimizer=SGD(0.1, weight_decay=1.0), zero=zero)
    assert_close(trainer.evaluate(np.float32([1])).loss, 11)
    assert trainer.step(np.float32([1])).grad_norm == pytest.approx(6)
    assert_close(trainer.state_dict(), {"used": [2.1], "unused": [1], "frozen": [2]})
    assert_close(trainer.evaluate(np.float32([1])).loss, 2 + 2.1**2)


@each_engine
@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [{"zero": 1}, {"zero": 2}, {"zero": 3}, {"pp": 2}], ids=str)
def test_trainer_skips_and_uneven_batches_under_any_layout(engine, layout):
    polymp.init(pp=layout.get("pp", 1))
    model, batches = mlp(), [mlp_batch(0, 4), mlp_batch(1, 5)]
    history, weights = ref.train_mlp(arrays(model.state_dict()), batches, ref.adamw(), [1e-3] * 2)
    trainer = Trainer(model, mse, zero=layout.get("zero", 0), micro_batch_size=2, engine=engine)
    poisoned = mlp_batch(2, 4)
    poisoned["y"][-1] = np.inf
    first, skipped, last = (trainer.step(own_share(b)) for b in (batches[0], poisoned, batches[1]))
    assert skipped.skipped
    assert_close([(each.loss, each.grad_norm) for each in (first, last)], history)
    assert_close(trainer.state_dict(), weights)


@each_engine
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_trainer_recompute_with_dropout_and_batch_norm(engine, precision):
    def run(**options):
        polymp.init(seed=0)
        portable = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2))
        model = nn.Sequential(stock_network(dropout=0.5), portable)
        options |= {"engine": engine, "precision": precision, "micro_batch_size": 6}
        trainer, losses = train_stock_network(model, **options)
        return losses, arrays(trainer.state_dict()), trainer.plan()["recompute"]

    expected, actual = run(), run(recompute=["0", "1"])
    assert actual[2] == ["0", "1"]
    assert_close(actual[0], expected[0], 1e-6)
    assert_close(actual[1], expected[1], 1e-6)


def test_trainer_recompute_replays_the_frameworks_own_random_functions():
    masks = []

    def forward(self, x):
        mask = framework().nn.functional.dropout(ops.ones([64]), 0.5)
        masks.append(polymp.to_numpy(mask).tobytes())
        return ops.tanh(x * mask * self.weight)

    model = nn.Sequential(*(module(forward, weight=[1.0]) for _ in range(2)))
    trainer = Trainer(model, lambda m, x: ops.mean(m(x)), recompute="?", engine="eager")
    for _ in range(2):
        trainer.step(np.ones((1, 64)))
    assert [masks.index(each) for each in masks] == [0, 1, 1, 0, 4, 5, 5, 4]


@pytest.mark.parametrize("by", ["class", "pattern", "hook"])
def test_trainer_recompute_runs_just_the_chosen_layers_again(by):
    calls = []

    def counted(name):
        def forward(self, x):
            calls.append(name)
            return ops.tanh(self.linear(x))

        return module(forward, linear=nn.Linear(5, 5))

    model = nn.Sequential(counted("first"), counted("second"), nn.Linear(5, 3))
    model.recompute_layers = lambda: [model[1]]
    choice = {"class": type(model[1]), "pattern": "[1]", "hook": True}[by]
    trainer = Trainer(model, mse, recompute=choice, engine="eager")
    trainer.step(mlp_batch(0))
    assert calls == ["first", "second", "second"]


def test_trainer_refuses_a_recompute_or_zero_that_would_do_nothing():
    llama = models.Llama(models.LlamaConfig(5, 4, 4, 1, 2))
    for model, options, message in (
        (mlp(), {"recompute": "blocks.*"}, "matches no layer"),
        (mlp(), {"recompute": nn.RMSNorm}, "matches no layer"),
        (mlp(), {"recompute": []}, "names no layer"),
        (mlp(), {"recompute": True}, "recompute_layers"),
        (llama, {"recompute": "layers"}, "is a container"),
        (mlp(), {"zero": 4}, "0, 1, 2, 3"),
    ):
        with pytest.raises(polymp.SetupError, match=message):
            Trainer(model, mse, **options)


@each_engine
@pytest.mark.ranks(3)
def test_trainer_pipeline_cuts_a_stock_sequential(engine):
    options = {"micro_batch_size": 4, "rows": 12}
    plain, expected = train_stock_network(stock_network(), engine="eager", **options)
    mesh = polymp.init(seed=0, pp=3)
    trainer, losses = train_stock_network(stock_network(), engine=engine, **options)
    assert_close(losses, expected)
    weights = {
        name: value for name, value in arrays(plain.state_dict()).items() if "weight" in name
    }
    assert_close({name: trainer.state_dict()[name] for name in weights}, weights)
    own = [["0", "1", "2", "3", "4", "5", "6"], ["7"], ["8", "9"]][mesh.pp_rank]
    assert trainer.plan()["stage_layers"] == own
    for name, value in trainer.model.named_parameters():
        if "weight" in name:
            assert (np.prod(value.shape) > 0) == (name.partition(".")[0] in own)
    assert (
        from_every_rank(trainer.plan()["optimizer_bytes"]).sum() == plain.plan()["optimizer_bytes"]
    )


@pytest.mark.ranks(3)
def test_trainer_pipeline_alternates_forward_and_backward():
    mesh, events = polymp.init(pp=3), []

    def forward(self, x):
        events.append("F")
        note = lambda gradient: (events.append("B"), gradient)[1]  # noqa: E731
        return polymp.backend().autograd.custom_gradient(x * self.weight, lambda x: x * 1, note)

    model = nn.Sequential(*(module(forward, weight=[1.0]) for _ in range(3)))
    trainer = Trainer(model, lambda m, x: ops.mean(m(x)), micro_batch_size=1, engine="eager")
    trainer.step(np.ones(5))
    assert "".join(events) == ["FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"][mesh.pp_rank]
    assert_close(trainer.step(np.ones(1)).grad_norm, 3**0.5, 1e-2)


@each_engine
@pytest.mark.ranks(3)
def test_trainer_pipeline_passes_tuples_and_ties_distant_stages(engine):
    polymp.init(pp=3)
    first = module(lambda self, x: (x * self.weight, x > 0), weight=[2.0])
    middle = module(lambda self, pair: (pair[0] * self.weight, pair[1]), weight=[3.0])
    last = module(lambda self, pair: ops.where(pair[1], pair[0] * self.weight, 0.0), weight=[0.0])
    last.weight = first.weight
    model = module(lambda self, x: self.c(self.b(self.a(x))), a=first, b=middle, c=last)
    model.pipeline_stages = lambda count: [[first], [middle], [last]]

    def loss_fn(model, x):
        return {"loss": ops.mean(model(x)), "input": ops.mean(x)}

    trainer = Trainer(model, loss_fn, optimizer=SGD(0.1), engine=engine, micro_batch_size=1)
    result = trainer.step(np.float32([2, -1]))
    assert_close([result.loss, result.grad_norm, result.metrics["input"]], [12, 160**0.5, 0.5])
    assert_close(trainer.state_dict(), {"a.weight": [0.8], "b.weight": [2.6], "c.weight": [0.8]})
    assert_close(trainer.evaluate(np.float32([1])).loss, 0.8 * 2.6 * 0.8)


@each_engine
@pytest.mark.ranks(2)
def test_trainer_pipeline_stages_draw_different_dropout_masks(engine):
    polymp.init(pp=2)

    def stage():
        return module(lambda self, x: x + ops.dropout(self.weight), weight=np.zeros((1, 64)))

    model = nn.Sequential(stage(), stage())
    trainer = Trainer(model, lambda m, x: ops.mean(m(x)), optimizer=SGD(1.0), engine=engine)
    trainer.step(np.ones((1, 64)))
    first, second = arrays(trainer.state_dict()).values()
    assert 16 < (first != second).sum() < 48


@pytest.mark.ranks(2)
def test_trainer_pipeline_refuses_stages_that_do_not_cover_the_model():
    polymp.init(pp=2)
    model = module(lambda self, x: x, a=nn.Linear(1, 1), b=nn.Linear(1, 1), c=nn.Linear(1, 1))
    before = arrays(model.state_dict())
    with pytest.raises(polymp.SetupError, match=r"pipeline_stages\(count\)"):
        Trainer(model, mse)
    for stages, message in (
        ([[model.a], [model.b]], "c.weight, c.bias on no"),
        ([[model]], "fill 2"),
    ):
        model.pipeline_stages = lambda count, stages=stages: stages
        with pytest.raises(polymp.SetupError, match=message):
            Trainer(model, mse)
    assert_equal(arrays(model.state_dict()), before)
