"""What the trainer takes, and what it refuses."""

import collections

import numpy as np
import pytest

import polymp
from polymp import SGD, AdamW, Trainer, nn, ops, tensor
from polymp.conformance import reference as ref
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    mlp,
    mlp_batch,
    mse,
    native_layer,
)


def test_trainer_takes_batches_in_any_container():
    pair, batch = collections.namedtuple("Pair", "x y"), mlp_batch(0)
    trainer = Trainer(
        mlp(), lambda model, b: mse(model, {"x": b[0], "y": b[1]}), micro_batch_size=6
    )
    expected = ref.mlp_loss(arrays(trainer.state_dict()), batch)[0]
    strided = ops.transpose(tensor(batch["x"].T), 0, 1)
    for given in (
        (batch["x"].astype(np.float64), np.asfortranarray(batch["y"])),
        [strided, tensor(batch["y"], "float64"), "a note"],
        pair(batch["x"][::-1], batch["y"][::-1]),
    ):
        assert_close(trainer.evaluate(given).loss, expected)
    assert_equal(strided, batch["x"])


@pytest.mark.ranks(2)
def test_trainer_ranks_fail_together_and_recover():
    rank, trainer = polymp.current_mesh().rank, Trainer(mlp(), mse)
    batch = mlp_batch(0)
    with pytest.raises(polymp.CollectiveError, match="same number of batches"):
        (trainer.evaluate if rank else trainer.step)(batch)
    with pytest.raises(polymp.SetupError, match=r"\(12, 5\), \(3, 3\)"):
        trainer.step({**batch, "y": batch["y"][: 3 if rank else None]})
    with pytest.raises(polymp.SetupError, match="features"):
        trainer.step({**batch, "x": batch["x"][:, :2]})
    expected = ref.mlp_loss(arrays(trainer.state_dict()), batch)[0]
    assert_close(trainer.step(batch).loss, expected)
    assert trainer.steps == 1


def test_trainer_refuses_wrong_settings():
    for options, message in (
        ({"precision": "half"}, "precision"),
        ({"optimizer": "adam"}, "polymp.AdamW"),
        ({"optimizer": AdamW(no_decay="norm")}, "matches no parameter"),
        ({"micro_batch_size": 0}, "micro_batch_size"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
    ):
        with pytest.raises(polymp.SetupError, match=message):
            Trainer(mlp(), mse, **options)


def test_trainer_makes_half_weights_fp32_masters():
    model = nn.Linear(5, 3, dtype="bf16")
    start = arrays(model.state_dict())
    trainer = Trainer(model, mse, precision="bf16")
    assert_equal(trainer.state_dict(), start)
    assert not trainer.step(mlp_batch(0)).skipped
    assert ops.dtype(model.weight) == "float32"


@each_engine
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_trainer_names_an_id_out_of_range_and_changes_nothing(engine, precision):
    def loss_fn(model, batch):
        return ops.cross_entropy(model(batch[0]), batch[1])

    def run(*wrong_batches):
        polymp.init(seed=0)
        options = {"precision": precision, "micro_batch_size": 1, "engine": engine}
        trainer = Trainer(nn.Embedding(7, 2), loss_fn, **options)
        for ids, labels, message in wrong_batches:
            for call in trainer.step, trainer.evaluate:
                with pytest.raises(polymp.SetupError, match=message):
                    call((np.array(ids), np.array(labels)))
        result = trainer.step((np.array([0, 6]), np.array([1, 0])))
        assert not result.skipped
        return arrays(trainer.state_dict()) | {"norm": result.grad_norm}

    after_errors = run(
        ([1, -3], [0, 0], "id is -3; it must be from 0 to 6"),
        ([7, 1], [0, 0], "id is 7; it must be from 0 to 6"),
        ([1, 1], [0, 2], "label is 2; it must be from 0 to 1"),
    )
    assert_equal(after_errors, run())


def test_trainer_refuses_an_id_outside_a_native_embedding():
    trainer = Trainer(native_layer("Embedding", 7, 2), lambda model, ids: ops.mean(model(ids)))
    if polymp.current_mesh().device == "cpu":  # a card's own kernel asserts
        with pytest.raises((IndexError, ValueError)):
            trainer.step(np.array([1, 7]))
    assert not trainer.step(np.array([1, 6])).skipped


@pytest.mark.ranks(2)
def test_trainer_ranks_that_disagree_are_told_at_the_start():
    rank = polymp.current_mesh().rank
    for make, message in (
        (lambda: Trainer(mlp(), mse, optimizer=SGD(0.1 + rank)), r"optimizer is SGD\(lr=0.1.*1.1"),
        (lambda: Trainer(mlp(), mse, zero=rank), "zero is 0 and 1"),
        (lambda: Trainer(nn.Linear(2, 3 + rank), mse), r"weight of shape \(3, 2\).*\(4, 2\)"),
        (lambda: Trainer(nn.Sequential(mlp(), [nn.ReLU, nn.GELU][rank]()), mse), "ReLU.*GELU"),
        (lambda: polymp.PrecisionWrapper(mlp(), ["bf16", "fp16"][rank]), "precision is"),
        (lambda: polymp.FusedAllReduceBuffer([], bucket_bytes=1 + rank), "bucket_bytes is 1 and 2"),
        (lambda: polymp.init(tp=1 + rank), "tp is 1 and 2"),
    ):
        with pytest.raises(polymp.SetupError, match=message):
            make()


@pytest.mark.ranks(1, 2)
def test_trainer_takes_a_sparse_embedding():
    try:
        model = native_layer("Embedding", 4, 1, sparse=True)
    except AssertionError:  # OneFlow has only dense ones
        model = native_layer("Embedding", 4, 1)
    trainer = Trainer(model, lambda m, ids: ops.mean(m(ids)), optimizer=SGD(1.0))
    before = arrays(trainer.state_dict())["weight"]
    trainer.step(np.array([3, 1, 3, 3]))
    assert_close(before - arrays(trainer.state_dict())["weight"], [[0], [0.25], [0], [0.75]])
