"""Checkpoints of models in which not everything trains."""

import json

import numpy as np
import pytest

import polymp
from polymp import Trainer, nn
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    mlp_batch,
    module,
    mse,
    native_layer,
    normal,
    own_share,
)

BASE = {
    "0.weight": normal(6, 5),
    "0.bias": normal(6),
    "2.weight": normal(5, 6),
    "2.bias": normal(5),
}


def adapted(base=BASE, seed=0, dtype="float32", tp=1, pp=1, engine="eager", **options):
    """Two frozen native layers, and a head that trains."""
    polymp.init(seed=seed, tp=tp, pp=pp)
    body = nn.Sequential(native_layer("Linear", 5, 6), nn.Tanh(), native_layer("Linear", 6, 5))
    polymp.load_weights(body, base, source="torch")
    polymp.parallelize(body, {"0": "column", "2": "row"})
    tensors = polymp.backend().tensors
    for parameter in body.parameters():
        polymp.backend().autograd.set_requires_grad(parameter, False)
        tensors.set_storage_(parameter, tensors.cast(tensors.clone(parameter), dtype))
    model = nn.Sequential(body, nn.Linear(5, 3))
    return Trainer(model, mse, optimizer=polymp.AdamW(0.05), engine=engine, **options)


def step(trainer):
    return trainer.step(own_share(mlp_batch(trainer.steps))).loss


@each_engine
def test_checkpoint_leaves_out_frozen_weights_and_checks_them(engine, tmp_path):
    step(trainer := adapted(engine=engine))
    manifest = json.loads(
        (trainer.save(tmp_path, include_frozen=False) / "manifest.json").read_text()
    )
    assert manifest["version"] == 3
    assert set(manifest["frozen"]) == {f"0.{name}" for name in BASE}
    assert not [name for name in manifest["tensors"] if "/0." in name]
    resumed = adapted(seed=1)
    resumed.load(tmp_path)
    assert [step(resumed), step(resumed)] == pytest.approx([step(trainer), step(trainer)], rel=1e-5)

    last_bit, swapped = BASE["2.weight"].copy(), BASE["0.bias"][[1, 0, 2, 3, 4, 5]]
    last_bit[4, 5] = np.nextafter(last_bit[4, 5], np.float32(9))
    other = adapted(BASE | {"2.weight": last_bit, "0.bias": swapped}, seed=1, engine=engine)
    before = arrays(other.state_dict())
    with pytest.raises(polymp.SetupError, match=r"other values for 0.0.bias, 0.2.weight\. "):
        other.load(tmp_path)
    assert_equal(arrays(other.state_dict()), before)
    assert other.steps == 0


def test_checkpoint_keeps_a_frozen_weight_that_has_changed(tmp_path):
    trainer = adapted()
    polymp.backend().tensors.copy_(trainer.model[0][2].bias, polymp.tensor(normal(5, seed=1)))
    for _ in range(2):  # also after it has come from a checkpoint
        step(trainer)
        expected, saved = arrays(trainer.state_dict()), trainer.save(tmp_path, include_frozen=False)
        assert len(json.loads((saved / "manifest.json").read_text())["frozen"]) == len(BASE) - 1
        (trainer := adapted(seed=1)).load(tmp_path)
        assert_equal(arrays(trainer.state_dict()), expected)


@pytest.mark.ranks(2)
def test_checkpoint_checks_frozen_weights_under_any_layout(tmp_path):
    unbroken = adapted()
    for _ in range(5):
        step(unbroken)
    expected = arrays(unbroken.state_dict())
    for number, layout in enumerate([{"zero": 3}, {"tp": 2}, {"pp": 2}, {"zero": 1}, {"zero": 3}]):
        if number:
            with pytest.raises(polymp.SetupError, match=r"other values for 0.2.weight\. "):
                adapted(BASE | {"2.weight": -BASE["2.weight"]}, **layout).load(tmp_path)
        trainer = adapted(seed=number, **layout)
        if number:
            trainer.load(tmp_path)
        step(trainer)
        trainer.save(tmp_path, include_frozen=False)
    assert_close(arrays(trainer.state_dict()), expected, 1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 3)])
def test_checkpoint_has_the_same_frozen_weights_in_half_and_in_full(dtype, zero, tmp_path):
    step(half := adapted(dtype=dtype, zero=zero))
    expected = arrays(half.state_dict())
    rounded = {name: polymp.to_numpy(polymp.tensor(values, dtype)) for name, values in BASE.items()}
    zeros = {name: 0 * values for name, values in BASE.items()}
    half.save(tmp_path / "without", include_frozen=False)
    half.save(tmp_path / "half")
    (full := adapted(rounded, seed=1)).load(tmp_path / "without")
    full.save(tmp_path / "full")
    for name, kept_as in (("half", dtype), ("half", "float32"), ("full", dtype)):
        (trainer := adapted(zeros, seed=2, dtype=kept_as, zero=zero)).load(tmp_path / name)
        assert_equal(arrays(trainer.state_dict()), expected)


@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 1), (2, 3)])
def test_checkpoint_holds_a_parameter_without_elements(zero, tmp_path):
    def make(seed):
        polymp.init(seed=seed)
        model = module(lambda self, x: self.inner(x), inner=nn.Linear(5, 3), marker=np.empty(0))
        return Trainer(model, mse, zero=zero, engine="eager")

    step(trainer := make(0))
    for include_frozen in (True, False):
        trainer.save(tmp_path, overwrite=True, include_frozen=include_frozen)
        (resumed := make(1)).load(tmp_path)
        assert_equal(arrays(resumed.state_dict()), arrays(trainer.state_dict()))
