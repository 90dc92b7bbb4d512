"""AdamW with 8-bit moments, against fp32 ones."""

import numpy as np
import pytest

import polymp
from polymp import AdamW, Trainer, models, nn, ops, tensor, to_numpy
from polymp.conformance.samples import arrays, assert_equal, freeze, mse, normal, own_share
from polymp.optim.quantized import Quantized


def batch(step):
    x = normal(32, 64, seed=step)
    return own_share({"x": x, "y": np.tanh(x @ normal(64, 130) / 8)})


def trainer_with(bits, **options):
    polymp.init(seed=0)
    model = nn.Sequential(nn.Linear(64, 150), nn.Tanh(), nn.Linear(150, 130))
    return Trainer(model, mse, optimizer=AdamW(3e-3, state_bits=bits), engine="eager", **options)


def train(trainer, count):
    return [trainer.step(batch(trainer.steps)).loss for _ in range(count)]


def test_trainer_8_bit_state_is_a_quarter_and_trains_as_well():
    narrow, wide = trainer_with(8), trainer_with(32)
    found, expected = (np.mean(train(each, 150)[-20:]) for each in (narrow, wide))
    assert found != expected
    assert found == pytest.approx(expected, rel=0.01)
    assert narrow.plan()["optimizer_bytes"] <= 0.27 * wide.plan()["optimizer_bytes"]


def test_trainer_8_bit_second_moment_keeps_small_values_beside_large_ones():
    values = np.float32(np.logspace(0, -8, 256))
    decoded = to_numpy(Quantized.of(tensor(values), is_signed=False).decoded())
    np.testing.assert_allclose(np.sqrt(decoded), np.sqrt(values), rtol=0.45)
    np.testing.assert_allclose(decoded[:64], values[:64], rtol=0.03)


def test_trainer_8_bit_state_moves_rare_tokens_as_fp32_does():
    """A block holds the rows of 16 tokens. Token 0 fills every batch, and the others are rare."""

    def moves(bits):
        polymp.init(seed=0)
        model, random = nn.Embedding(256, 16), np.random.default_rng(0)
        start = to_numpy(model.weight)
        optimizer = AdamW(1e-2, weight_decay=0, state_bits=bits)
        trainer = Trainer(model, lambda m, ids: ops.mean(m(ids) ** 2), optimizer=optimizer)
        for _ in range(200):
            trainer.step(np.array([0] * 63 + [random.integers(1, 200)]))
        return np.abs(to_numpy(trainer.state_dict()["weight"]) - start)

    found, expected = moves(8), moves(32)
    assert not found[200:].any()
    # Rounding is random, so a single element may stray further than a token does.
    np.testing.assert_allclose(found.mean(1), expected.mean(1), rtol=0.25)
    assert (found.max(1) <= 3 * expected.max(1)).all()


@pytest.mark.ranks(1, 2)
def test_checkpoint_of_8_bit_state_resumes_exactly_and_in_either_width(tmp_path):
    unbroken = trainer_with(8, zero=2)
    train(unbroken, 3)
    unbroken.save(tmp_path / "narrow")
    expected = train(unbroken, 3)
    (resumed := trainer_with(8, zero=2)).load(tmp_path / "narrow")
    assert resumed.plan()["optimizer_bytes"] == unbroken.plan()["optimizer_bytes"]
    assert train(resumed, 3) == expected
    assert_equal(arrays(resumed.state_dict()), arrays(unbroken.state_dict()))
    (wide := trainer_with(32)).load(tmp_path / "narrow")
    wide.save(tmp_path / "wide")
    (again := trainer_with(8, zero=3)).load(tmp_path / "wide")
    for each in wide, again:
        assert train(each, 3) == pytest.approx(expected, rel=1e-3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", ["tp", "pp"])
def test_trainer_8_bit_state_trains_a_split_model(split):
    def run(bits):
        polymp.init(seed=0, **{split: 2})
        model, optimizer = models.load_llama("tiny"), AdamW(1e-3, state_bits=bits)
        trainer = Trainer(model, models.next_token_loss, optimizer=optimizer, engine="eager")
        losses = [trainer.step(tokens).loss for _ in range(4)]
        return losses, trainer.plan()["optimizer_bytes"]

    ids = np.random.default_rng(0).integers(0, 256, (2, 9))
    tokens = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
    (found, narrow), (expected, wide) = run(8), run(32)
    assert found == pytest.approx(expected, rel=0.01)
    assert narrow < wide / 2


@pytest.mark.ranks(2)
def test_trainer_8_bit_state_follows_a_weight_that_is_unfrozen():
    def run(bits):
        polymp.init(seed=0)
        model = nn.Sequential(nn.Linear(64, 150), nn.Tanh(), nn.Linear(150, 130))
        freeze(model[0].weight)
        trainer = Trainer(model, mse, optimizer=AdamW(state_bits=bits), zero=1, engine="eager")
        train(trainer, 3)
        freeze(model[0].weight, frozen=False)
        return train(trainer, 3)

    assert run(8) == pytest.approx(run(32), rel=1e-3)
