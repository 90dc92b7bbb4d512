"""Models that change between a trainer's steps."""

import numpy as np
import pytest

import polymp
from polymp import SGD, AdamW, Trainer, nn, ops, tensor
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    framework,
    freeze,
    mlp,
    mlp_batch,
    module,
    mse,
    normal,
    own_share,
)

LAYOUTS = [{"zero": 0}, {"zero": 1}, {"zero": 2}, {"zero": 3}, {"pp": 2}]
each_stage = pytest.mark.parametrize("zero", [0, 1, 2, 3])


class PlainAdamW:
    """AdamW over whatever parameters a model has in each step, with state by identity."""

    def __init__(self, model):
        self.model, self.states = model, {}

    def step(self, batch):
        autograd = polymp.backend().autograd
        for parameter in self.model.parameters():
            autograd.set_grad(parameter, None)
        mse(self.model, {key: tensor(rows) for key, rows in batch.items()}).backward()
        for parameter in filter(autograd.requires_grad, self.model.parameters()):
            weight, gradient = map(polymp.to_numpy, (parameter, autograd.grad(parameter)))
            key = id(parameter), weight.shape
            _, count, mean, square = self.states.get(key, (None, 0, 0, 0))
            count += 1
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            self.states[key] = parameter, count, mean, square
            change = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
            polymp.backend().tensors.copy_(parameter, tensor(weight * 0.999 - 0.01 * change))


def linear(inputs, outputs, seed):
    layer = nn.Linear(inputs, outputs)
    for each in layer.weight, layer.bias:
        polymp.backend().tensors.copy_(each, tensor(normal(*each.shape, seed=seed) / 2))
    return layer


def body_and_head():
    def forward(self, x):
        return self.head(ops.tanh(self.body(x))) * getattr(self, "gain", 1.0)

    return module(forward, body=linear(5, 7, 0), head=linear(7, 3, 1))


def adamw_trainer(model, **options):
    return Trainer(model, mse, optimizer=AdamW(0.01, weight_decay=0.1), **options)


def assert_follows(changes, **options):
    """Make each change, and a step after it, in a trainer and in a plain loop."""
    plain, model = PlainAdamW(body_and_head()), body_and_head()
    trainer = None
    for number, change in enumerate(changes):
        change(plain.model)
        change(model)
        trainer = trainer or adamw_trainer(model, **options)
        plain.step(mlp_batch(number))
        trainer.step(own_share(mlp_batch(number)))
        assert_close(trainer.state_dict(), arrays(plain.model.state_dict()), 1e-5)
    return trainer


@each_engine
@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_trainer_trains_a_weight_that_is_unfrozen_later(engine, layout):
    polymp.init(pp=layout.get("pp", 1))
    model = nn.Sequential(*(module(lambda self, x: x * self.w, w=[1.0]) for _ in range(2)))
    freeze(model[0].w)
    options = {"optimizer": SGD(0.1), "zero": layout.get("zero", 0), "engine": engine}
    trainer = Trainer(model, lambda m, x: ops.mean(m(x)), **options)
    trainer.step(np.ones((1, 1)))
    freeze(model[0].w, frozen=False)
    trainer.step(np.ones((1, 1)))
    assert_close(trainer.state_dict(), {"0.w": [0.91], "1.w": [0.8]})


@each_stage
@pytest.mark.ranks(2)
def test_trainer_keeps_optimizer_state_through_freezing_and_unfreezing(zero):
    changes = [
        lambda model: freeze(*model.body.parameters()),
        lambda model: None,
        lambda model: freeze(model.body.weight, frozen=False),
        lambda model: freeze(*model.head.parameters()),
        lambda model: freeze(model.body.bias, frozen=False),
        lambda model: freeze(*model.head.parameters(), frozen=False),
    ]
    assert_follows(changes, zero=zero, engine="eager")


@each_stage
@pytest.mark.ranks(2)
def test_trainer_follows_replaced_layers_parameters_and_storage(zero, tmp_path):
    tensors = polymp.backend().tensors
    changes = [
        lambda model: None,
        lambda model: setattr(model, "head", linear(7, 3, 2)),
        lambda model: setattr(model, "body", nn.Sequential(model.body, linear(7, 7, 3))),
        lambda model: setattr(model.head, "bias", nn.Parameter(normal(3))),
        lambda model: setattr(model, "gain", nn.Parameter([1.5])),
        lambda model: tensors.set_storage_(model.head.weight, tensor(normal(3, 7))),
        lambda model: tensors.scale_(model.head.weight, 0.5),
        lambda model: setattr(model, "body", model.body[0]),
    ]
    trainer = assert_follows(changes, zero=zero, recompute="body", engine="eager")
    trainer.model.head = linear(7, 3, 4)
    trainer.save(tmp_path)
    fresh = body_and_head()
    fresh.gain = nn.Parameter([0.0])
    resumed = adamw_trainer(fresh, engine="eager")
    resumed.load(tmp_path)
    assert_equal(resumed.state_dict()["head.weight"], normal(3, 7, seed=4) / 2)
    for each in trainer, resumed:
        each.step(own_share(mlp_batch(0)))
    assert_close(resumed.state_dict(), arrays(trainer.state_dict()))


@each_engine
def test_trainer_follows_a_new_head_on_one_rank(engine):
    changes = [lambda model: None, lambda model: setattr(model, "head", linear(7, 3, 2))]
    assert_follows(changes, engine=engine)


@pytest.mark.ranks(2)
def test_trainer_resumes_the_state_of_a_weight_that_is_frozen_for_now(tmp_path):
    trainer = assert_follows([lambda model: None], zero=1, engine="eager")
    freeze(*trainer.model.body.parameters())
    trainer.save(tmp_path)
    model = body_and_head()
    freeze(*model.body.parameters())
    resumed = adamw_trainer(model, zero=2, engine="eager")
    resumed.load(tmp_path)
    for each in trainer, resumed:
        freeze(*each.model.parameters(), frozen=False)
        each.step(own_share(mlp_batch(1)))
    assert_close(resumed.state_dict(), arrays(trainer.state_dict()))


@pytest.mark.ranks(2)
def test_trainer_gives_a_new_layer_the_first_ranks_weights_and_its_precision():
    model = body_and_head()
    trainer = adamw_trainer(model, precision="bf16", keep_fp32="head", zero=3, engine="eager")
    trainer.step(own_share(mlp_batch(0)))
    model.head = linear(7, 3, 2 + polymp.current_mesh().rank)
    outputs = trainer.predict(lambda m, x: m.head(x), normal(2, 7))
    assert_close(outputs, (normal(2, 7) @ normal(3, 7, seed=2).T + normal(3, seed=2)) / 2)


def test_trainer_keeps_the_fp8_scales_of_the_layers_that_remain():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    trainer = Trainer(model, lambda m, x: ops.mean(m(x)), precision="fp8", engine="eager")
    trainer.step(np.full((16, 16), 7.0))
    model.append(nn.Linear(16, 16))
    trainer.evaluate(np.ones((16, 16)))
    scales = trainer.scaling_state.state_dict()
    assert (scales["0/input/scale"], scales["1/input/scale"]) == (64, 1)
    trainer.step(np.ones((16, 16)))
    assert trainer.scaling_state.state_dict()["1/input/scale"] > 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("zero", [0, 1])
def test_trainer_refuses_a_change_on_only_some_ranks(zero):
    model, tensors, batch = body_and_head(), polymp.backend().tensors, mlp_batch(0)
    trainer, head = adamw_trainer(model, zero=zero, engine="eager"), model.head
    trainer.step(batch)
    for change, undo, message in (
        (lambda: freeze(head.bias), lambda: freeze(head.bias, frozen=False), "head.bias .* frozen"),
        (
            lambda: setattr(model, "head", linear(7, 3, 2)),
            lambda: setattr(model, "head", head),
            "new parameters is .* and .*head.weight",
        ),
        (
            lambda: tensors.scale_(head.weight, 2),
            lambda: tensors.scale_(head.weight, 0.5),
            "Rank 1 has other values for head.weight",
        ),
    ):
        for action in change, undo:
            if polymp.current_mesh().rank == 1:
                action()
            for call in (trainer.step, trainer.evaluate) if action is change else ():
                with pytest.raises(polymp.SetupError, match=message):
                    call(batch)
        assert not trainer.step(batch).skipped


@pytest.mark.ranks(2)
def test_trainer_zero_3_refuses_a_parameter_made_from_a_shard():
    model, batch = body_and_head(), mlp_batch(0)
    trainer, bias = adamw_trainer(model, zero=3, engine="eager"), model.head.bias
    model.head.bias = nn.Parameter(polymp.to_numpy(bias))
    for _ in range(2):
        with pytest.raises(polymp.SetupError, match=r"head\.bias is new in a layer"):
            trainer.step(batch)
    model.head.bias = bias
    assert not trainer.step(batch).skipped
    framework().nn.utils.weight_norm(model.head, dim=None)
    with pytest.raises(polymp.SetupError, match=r"head\.weight_. is new in a layer"):
        trainer.step(batch)


@pytest.mark.ranks(2)
def test_trainer_pipeline_refuses_a_replaced_layer():
    polymp.init(pp=2)
    model = mlp()
    trainer, head = Trainer(model, mse, engine="eager"), model[2]
    setattr(model, "2", nn.Linear(7, 3))
    with pytest.raises(polymp.SetupError, match="only be frozen or unfrozen"):
        trainer.step(mlp_batch(0))
    setattr(model, "2", head)
    assert not trainer.step(mlp_batch(0)).skipped


@pytest.mark.ranks(2)
def test_trainer_goes_on_once_a_change_that_broke_a_setting_is_undone():
    plain, model = PlainAdamW(body_and_head()), body_and_head()
    trainer, body = adamw_trainer(model, recompute=model.body, zero=1, engine="eager"), model.body
    for batch in map(mlp_batch, range(2)):
        plain.step(batch)
        trainer.step(own_share(batch))
        model.body = linear(5, 7, 2)
        with pytest.raises(polymp.SetupError, match="matches no layer"):
            trainer.step(own_share(batch))
        model.body = body
    assert_close(trainer.state_dict(), arrays(plain.model.state_dict()), 1e-5)
