"""Using a trained model: predictions, a whole copy, and the refusal to use its shards."""

import copy
import pickle

import numpy as np
import pytest

import polymp
from polymp import SGD, Trainer, models, nn, ops, tensor
from polymp.conformance import reference as ref
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    mlp,
    mlp_batch,
    module,
    mse,
    native_layer,
    normal,
    own_share,
)

LAYOUTS = [{"zero": 0}, {"zero": 3}, {"pp": 2}, {"tp": 2}]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


def call(model, x):
    return model(x)


def mlp_output(weights, x):
    hidden = np.tanh(x @ weights["0.weight"].T + weights["0.bias"])
    return hidden @ weights["2.weight"].T + weights["2.bias"]


def trained_mlp(layout, **options):
    polymp.init(pp=layout.get("pp", 1), tp=layout.get("tp", 1))
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
    if "tp" in layout:
        polymp.parallelize(model, {"0": "column", "2": "row"})
    trainer = Trainer(model, mse, optimizer=SGD(0.1), zero=layout.get("zero", 0), **options)
    trainer.step(own_share(mlp_batch(0)))
    return trainer


@each_engine
@each_layout
@pytest.mark.ranks(2)
def test_trainer_predicts_and_gives_the_whole_model_under_any_layout(engine, layout):
    trainer = trained_mlp(layout, engine=engine, micro_batch_size=3)
    mesh, weights = polymp.current_mesh(), arrays(trainer.state_dict())
    for rows in (4, 7), (0, 4), (2, 0):
        x = normal(rows[mesh.dp_rank] if mesh.dp_size > 1 else sum(rows), 5, seed=mesh.dp_rank)
        result = trainer.predict(lambda m, b: {"y": m(b["x"]), "again": (m(b["x"]),)}, {"x": x})
        assert_close(result["y"], mlp_output(weights, x))
        assert_close(result["again"][0], mlp_output(weights, x))
        assert not polymp.backend().autograd.requires_grad(result["y"])
    whole = trainer.whole_model()
    trainer.step(own_share(mlp_batch(1)))
    assert_equal(arrays(whole.state_dict()), weights)
    if mesh.rank == 1:  # alone
        assert_close(whole(tensor(normal(2, 5))), mlp_output(weights, normal(2, 5)))


def test_trainer_predicts_in_its_precision_and_in_evaluation_mode():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Dropout(0.9))
    polymp.backend().tensors.copy_(model[0].weight, tensor([[1.001]]))
    trainer = Trainer(model, mse, precision="bf16", count_fn=lambda batch: batch["labels"])
    for function in call, lambda m, x: m[0](x):
        result = trainer.predict(function, np.full((8, 1), 3.0))
        assert ops.dtype(result) == "float32"
        assert_equal(result, np.full((8, 1), 3.0))
    assert model.training


@pytest.mark.ranks(2)
def test_trainer_refuses_predictions_that_cannot_be_joined():
    trainer = Trainer(mlp(), mse, micro_batch_size=2, engine="eager")
    x = normal(2 + 2 * polymp.current_mesh().rank, 5)
    for function in lambda m, x: ops.mean(m(x)), lambda m, x: (m(x), "a note"):
        with pytest.raises(polymp.SetupError, match="joins its results by rows"):
            trainer.predict(function, x)
    with pytest.raises(polymp.SetupError, match="function is a ndarray"):
        trainer.predict(x, x)
    assert trainer.predict(lambda m, x: ops.mean(m(x)), x[:2]).ndim == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [{"tp": 2, "sequence_parallel": True}, {"pp": 2}], ids=str)
def test_trainer_gives_a_split_llamas_whole_logits(layout):
    config = models.LlamaConfig(11, 8, 8, 2, 2, tie_word_embeddings=True)
    rows = np.random.default_rng(0).integers(0, 11, (2, 5))
    batch = {"tokens": rows[:, :-1], "targets": rows[:, 1:]}
    polymp.init(seed=0)
    expected = polymp.to_numpy(models.Llama(config)(tensor(batch["tokens"])))
    polymp.init(seed=0, **layout)
    trainer = Trainer(models.Llama(config), models.next_token_loss, engine="eager")
    assert_close(trainer.predict(call, batch["tokens"]), expected)
    assert_close(trainer.predict(models.next_token_loss, batch), trainer.evaluate(batch).loss)
    whole = trainer.whole_model()
    assert whole.lm_head.weight is whole.model.embed_tokens.weight
    if polymp.current_mesh().rank == 1:
        assert_close(whole(tensor(batch["tokens"][:, :3])), expected[:, :3])


@pytest.mark.ranks(2)
def test_trainer_whole_model_of_native_layers_in_sequence_parallel_blocks():
    polymp.init(tp=2, sequence_parallel=True)
    layers = [("LayerNorm", 4), ("Linear", 4, 8), ("Linear", 8, 4)]
    block = nn.Sequential(*(native_layer(*each) for each in layers))
    model = module(lambda self, x: self.block(x), block=block)
    polymp.parallelize(model, {"block": "sequence", "1": "column", "2": "row"})
    trainer, x = Trainer(model, mse, engine="eager"), normal(1, 2, 4)
    expected, whole = polymp.to_numpy(trainer.predict(call, x)), trainer.whole_model()
    if polymp.current_mesh().rank == 0:
        assert_close(whole(tensor(x[:, :1])), expected[:, :1])


@each_engine
@pytest.mark.ranks(2)
@pytest.mark.parametrize("zero", [0, 2, 3])
def test_trainer_takes_a_rank_without_rows(engine, zero):
    model, batch = mlp(), mlp_batch(0, 4)
    history, weights = ref.train_mlp(arrays(model.state_dict()), [batch], ref.sgd(), [0.1])
    trainer = Trainer(model, mse, optimizer=SGD(0.1), zero=zero, micro_batch_size=2, engine=engine)
    own = {key: rows[: 4 * polymp.current_mesh().rank] for key, rows in batch.items()}
    result = trainer.evaluate(own)
    assert_close([result.loss, result.count], [history[0][0], 4])
    trainer.step(own)
    assert_close(trainer.state_dict(), weights)
    with pytest.raises(polymp.SetupError, match="at least 1, on some rank"):
        trainer.evaluate({key: rows[:0] for key, rows in batch.items()})


@each_engine
@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", LAYOUTS[1:3], ids=str)
def test_trainer_refuses_direct_use_of_a_sharded_model(engine, layout):
    trainer = trained_mlp(layout, engine=engine)
    model, weights = trainer.model, trainer.state_dict()
    foreign = model[0 if polymp.current_mesh().rank else 2]
    for use, advice in (
        (lambda: model(tensor(normal(2, 5))), "trainer.predict"),
        (lambda: foreign(tensor(normal(2, 5))), "trainer.predict"),
        (model.state_dict, "trainer.state_dict"),
        (lambda: model.load_state_dict(weights), "trainer.load"),
        (lambda: copy.deepcopy(model), "whole_model"),
        (lambda: pickle.dumps(model), "whole_model"),
    ):
        with pytest.raises(polymp.SetupError, match=advice):
            use()
    assert not trainer.step(own_share(mlp_batch(1))).skipped


@pytest.mark.ranks(2)
def test_trainer_pipeline_refuses_what_cannot_cross_stages():
    rank = polymp.init(pp=2).rank
    last = module(lambda self, x: range(2), weight=[1.0])
    trainer = Trainer(nn.Sequential(nn.Linear(1, 1), last), mse, engine="eager")
    with pytest.raises(polymp.SetupError, match="returns a range"):
        trainer.predict(call, np.ones((1, 1)))
    with pytest.raises(polymp.SetupError, match="another pipeline stage"):
        trainer.predict(lambda m, x: m[1 - rank](x), np.ones((1, 1)))
