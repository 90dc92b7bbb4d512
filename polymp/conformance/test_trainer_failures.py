"""That a step is all or nothing, and that unusual tensors and modes do no silent harm."""

import contextlib
import dataclasses
import signal
import warnings

import numpy as np
import pytest

import polymp
from polymp import SGD, Trainer, nn, ops
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    freeze,
    mlp,
    mlp_batch,
    module,
    mse,
    native_layer,
    own_share,
)


@each_engine
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(("precision", "poison"), [("fp32", np.nan), ("fp16", 1e5)])
def test_trainer_skipped_step_leaves_the_buffers_as_they_were(engine, precision, poison):
    def run(*batches):
        polymp.init(seed=0)
        model = nn.Sequential(nn.Linear(5, 3), native_layer("BatchNorm1d", 3), nn.BatchNorm1d(3))
        scaler = polymp.LossScaler(4) if precision == "fp16" else None
        trainer = Trainer(model, mse, precision=precision, loss_scale=scaler, engine=engine)
        states = [
            (trainer.step(own_share(b)).skipped, arrays(trainer.state_dict())) for b in batches
        ]
        return zip(*states, strict=True)

    poisoned = mlp_batch(1)
    poisoned["x"][-1] = poison
    skipped, (before, after, last) = run(mlp_batch(0), poisoned, mlp_batch(2))
    assert skipped == (False, True, False)
    assert_equal(after, before)
    assert all(np.isfinite(values).all() for values in last.values())
    assert not np.array_equal(last["2.running_mean"], before["2.running_mean"])


def test_trainer_failed_step_puts_back_a_replaced_buffer_and_its_length():
    def forward(self, x):
        if x.shape[1] > self.length:
            self.length, self.cache = x.shape[1], ops.ones([x.shape[1]])
        self.seen = self.seen + 1
        return x * self.cache[: x.shape[1]] * self.weight

    model = module(forward, weight=[1.0])
    model.length = 1
    model.register_buffer("cache", ops.ones([1]), persistent=False)
    model.register_buffer("seen", ops.zeros([1]))
    trainer = Trainer(model, lambda m, batch: ops.mean(m(batch["x"])) * batch["k"], engine="eager")
    with pytest.raises(KeyError):
        trainer.step({"x": np.ones((1, 3))})
    assert (model.length, tuple(model.cache.shape)) == (1, (1,))
    assert_close(trainer.step({"x": np.ones((1, 3)), "k": 1.0}).loss, 1)
    assert_equal(model.seen, [1])


@pytest.mark.ranks(2)
def test_trainer_lets_each_rank_keep_a_cache_of_its_own_length():
    def forward(self, x):
        self.cache = ops.ones([x.shape[1]])
        return x * self.cache * self.weight

    model = module(forward, weight=[1.0])
    model.register_buffer("cache", ops.ones([1]), persistent=False)
    trainer = Trainer(model, lambda m, x: ops.mean(m(x)), optimizer=SGD(0.1), engine="eager")
    x = np.ones((1, 2 + polymp.current_mesh().rank))
    assert_close([trainer.step(x).loss for _ in range(2)], [1, 0.9])


def disturbed_sgd(disturbances):
    """An optimizer that calls the next of these functions after updating one weight."""

    class Disturbed(SGD):
        def _algorithm(self):
            return self

        def _apply(self, update):
            first = {key: getattr(update, key)[:1] for key in ("weights", "gradients", "moments")}
            rest = {key: getattr(update, key)[1:] for key in first}
            super()._apply(dataclasses.replace(update, **first))
            if disturbances:
                disturbances.pop()()
            super()._apply(dataclasses.replace(update, **rest))

    return Disturbed(0.1, momentum=0.9)


def test_trainer_finishes_an_update_before_it_heeds_ctrl_c():
    states = []
    for disturbances in [], [lambda: signal.raise_signal(signal.SIGINT)]:
        polymp.init(seed=0)
        trainer = Trainer(mlp(), mse, optimizer=disturbed_sgd(disturbances), engine="eager")
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt) if disturbances else contextlib.nullcontext():
            trainer.step(mlp_batch(0))
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
        trainer.step(mlp_batch(1))
        states.append(arrays(trainer.state_dict()) | {"steps": trainer.steps})
    assert_equal(*states)


@pytest.mark.ranks(1, 2)
def test_trainer_refuses_to_go_on_from_half_an_update_until_a_load(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    disturbances, batch = [], mlp_batch(0)
    trainer = Trainer(mlp(), mse, optimizer=disturbed_sgd(disturbances), engine="eager")
    trainer.step(batch)
    trainer.save(tmp_path)
    trainer.step(batch)
    expected = arrays(trainer.state_dict())
    disturbances += [interrupt] if polymp.current_mesh().rank == 0 else []
    with pytest.raises(KeyboardInterrupt) if disturbances else contextlib.nullcontext():
        trainer.step(batch)
    with pytest.raises(polymp.PolympError, match=r"interrupted .* trainer\.load"):
        trainer.step(batch)
    with pytest.raises(polymp.PolympError, match="interrupted"):
        trainer.save(tmp_path)
    trainer.load(tmp_path)
    trainer.step(batch)
    assert_equal(trainer.state_dict(), expected)


def test_trainer_warns_once_of_a_model_in_evaluation_mode():
    def warnings_of(model):
        trainer = Trainer(model, mse, engine="eager")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                trainer.step(mlp_batch(0))
                trainer.evaluate(mlp_batch(0))
        return [str(each.message) for each in caught if "evaluation mode" in str(each.message)]

    def model_with(layer, in_evaluation=lambda model: model):
        model = nn.Sequential(nn.Sequential(nn.Linear(5, 3), layer), nn.Linear(3, 3))
        in_evaluation(model).eval()
        return model

    for layer in native_layer("Dropout", 0.1), native_layer("BatchNorm1d", 3), nn.Dropout(0.1):
        (message,) = warnings_of(model_with(layer))
        assert message.startswith("The model is in evaluation mode")
    (message,) = warnings_of(model_with(nn.Dropout(0.1), lambda model: model[0]))
    assert message.startswith("0 is in evaluation mode")
    frozen = model_with(nn.Dropout(0.1), lambda model: model[0])
    freeze(*frozen[0].parameters())
    only_the_norm = model_with(nn.BatchNorm1d(3), lambda model: model[0][1])
    for model in frozen, only_the_norm, model_with(nn.Tanh()), model_with(nn.Dropout(0.0)):
        assert not warnings_of(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_trainer_takes_an_empty_parameter(zero, tmp_path):
    model = module(lambda self, x: x * self.weight, marker=np.zeros(0), weight=[1.0])
    options = {"optimizer": SGD(0.1), "zero": zero, "engine": "eager"}
    trainer = Trainer(model, lambda m, x: ops.mean(m(x)), **options)
    trainer.step(np.ones((1, 1)))
    trainer.save(tmp_path)
    trainer.step(np.ones((1, 1)))
    trainer.load(tmp_path)
    assert_close(arrays(trainer.whole_model().state_dict()), {"marker": [], "weight": [0.9]})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [{"zero": 3}, {"pp": 2}], ids=str)
def test_trainer_shards_frozen_half_weights_and_gives_them_as_fp32(layout):
    polymp.init(pp=layout.get("pp", 1))
    model = nn.Sequential(nn.Linear(5, 7, dtype="bf16"), nn.Linear(7, 3))
    freeze(*model[0].parameters())
    before = polymp.to_numpy(model[0].weight)
    trainer = Trainer(model, mse, precision="bf16", zero=layout.get("zero", 0), engine="eager")
    assert not trainer.step(mlp_batch(0)).skipped
    assert ops.dtype(model[0].weight) == "bfloat16"
    for weight in trainer.state_dict()["0.weight"], trainer.whole_model()[0].weight:
        assert ops.dtype(weight) == "float32"
        assert_equal(weight, before)
