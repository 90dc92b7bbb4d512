"""Models that are built under `deferred_weights`, against the same ones built whole."""

import contextlib

import numpy as np
import pytest

import polymp
from polymp import Trainer, models, nn, ops
from polymp.conformance.samples import arrays, assert_equal, each_engine, mlp, mlp_batch, mse
from polymp.conformance.test_layouts import CONFIG, batch
from polymp.native import deferring

LAYOUTS = {"zero0": ({}, 0), "zero3": ({}, 3), "tp": ({"tp": 2}, 0), "pp": ({"pp": 2}, 0)}


def llama_trainer(model, zero):
    return Trainer(model, models.next_token_loss, zero=zero, engine="eager")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("source", ["seed", "file"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_trainer_fills_deferred_weights_with_those_of_a_whole_model(layout, source, tmp_path):
    mesh, zero = LAYOUTS[layout]
    polymp.init(seed=3, **mesh)
    whole = models.Llama(CONFIG)
    polymp.save_weights(whole, tmp_path / "model.safetensors")
    polymp.init(seed=3 if source == "seed" else 4, **mesh)
    with polymp.deferred_weights():
        model = models.Llama(CONFIG)
        if source == "file":
            polymp.load_weights(model, tmp_path / "model.safetensors")
    matrices = [each for each in model.parameters() if each.ndim == 2]
    assert len(deferring.unfilled(model)) >= len(matrices) > 10
    deferred, expected = llama_trainer(model, zero), llama_trainer(whole, zero)
    assert not deferring.unfilled(model)
    assert deferred.plan()["weight_bytes"] == expected.plan()["weight_bytes"]
    assert deferred.step(batch(0, 6)).loss == expected.step(batch(0, 6)).loss
    assert_equal(deferred.state_dict(), arrays(expected.state_dict()))


@each_engine
@pytest.mark.ranks(1, 2)
def test_trainer_fills_deferred_weights_that_parallelize_has_split(engine):
    def losses(building):
        polymp.init(seed=0, tp=polymp.current_mesh().world_size)
        with building:
            model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
        polymp.parallelize(model, {"0": "column", "2": "row"})
        trainer = Trainer(model, mse, engine=engine)
        return [trainer.step(mlp_batch(step)).loss for step in range(2)]

    assert losses(polymp.deferred_weights()) == losses(contextlib.nullcontext())


USES = {
    "call": lambda model, _: model(ops.ones([1, 5])),
    "state_dict": lambda model, _: model.state_dict(),
    "to_numpy": lambda model, _: polymp.to_numpy(model[0].weight),
    "save": lambda model, folder: polymp.save_weights(model, folder / "model.safetensors"),
}


@pytest.mark.parametrize("use", USES)
def test_trainer_alone_may_use_deferred_weights(use, tmp_path):
    with polymp.deferred_weights():
        model = mlp()
    with pytest.raises(polymp.SetupError, match=r"weight.* cannot be used yet.*deferred_weights"):
        USES[use](model, tmp_path)
    Trainer(model, mse, engine="eager")
    USES[use](model, tmp_path)


@pytest.mark.parametrize("writes", [False, True])
def test_trainer_notices_a_deferred_weight_that_the_framework_has_used(writes):
    with polymp.deferred_weights():
        model = mlp()
    if writes:
        polymp.backend().tensors.zero_(model[2].weight)
    else:
        polymp.to_numpy(model[2].weight * 2)
    with pytest.raises(polymp.SetupError, match=r"2.weight .* read or written too early"):
        Trainer(model, mse)


def test_trainer_fills_deferred_weights_with_the_values_that_were_loaded(tmp_path):
    def loaded(weights):
        with polymp.deferred_weights():
            model = nn.Linear(3, 2, bias=False)
        polymp.load_weights(model, weights)
        return model

    model = loaded(state := {"weight": np.ones((2, 3), np.float32)})
    state["weight"] *= 2
    assert_equal(Trainer(model, mse).state_dict()["weight"], np.ones((2, 3)))
    polymp.save_weights(nn.Linear(3, 2, bias=False), path := tmp_path / "m.safetensors")
    model = loaded(path)
    polymp.save_weights(nn.Linear(3, 2, bias=False), path, overwrite=True)
    with pytest.raises(polymp.SetupError, match="has changed since it was opened"):
        Trainer(model, mse)


def test_trainer_names_a_deferred_weights_file_that_has_gone(tmp_path):
    polymp.save_weights(
        nn.Sequential(*(nn.Linear(1100, 1100) for _ in "ab")), tmp_path / "m.safetensors"
    )
    with polymp.deferred_weights():
        model = nn.Sequential(*(nn.Linear(1100, 1100) for _ in "ab"))
    polymp.load_weights(model, tmp_path / "m.safetensors")
    (tmp_path / "m.safetensors").unlink()
    with pytest.raises(polymp.SetupError, match=r"Cannot read .*m.safetensors any more"):
        Trainer(model, mse)
