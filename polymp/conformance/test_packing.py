"""Attention over packed sequences against NumPy, and packed chats against padded ones."""

import numpy as np
import pytest

import polymp
from polymp import models, ops, tensor
from polymp.conformance import reference as ref
from polymp.conformance.samples import (
    assert_close,
    each_engine,
    each_engine_with_a_slow_graph,
    grad,
    module,
    normal,
)
from polymp.conformance.test_layouts import Setting, config_for
from polymp.data.batches import Batching, PackedChats

# In any order, with repeats, without the 0, and with a sequence of one token.
STARTS, LENGTHS = [[0, 4, 5, 0], [7, 0, 2, 2], [9, 9, 9, 9]], [[4, 1, 4], [2, 5, 2], [9]]
SHAPES = (3, 4, 9, 8), (3, 2, 9, 8), (3, 2, 9, 8)


def by_sequence(query, key, value, window):
    """Each token's attention over a plain list of the keys that it may see."""
    key, value, result = key.repeat(2, 1), value.repeat(2, 1), np.zeros_like(query)
    for row, lengths in enumerate(LENGTHS):
        begins = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
        for at, begin in enumerate(begins):
            seen = slice(max(begin, at + 1 - (window or at + 1)), at + 1)
            scores = np.einsum("hw,hkw->hk", query[row, :, at], key[row, :, seen]) / 8**0.5
            weights = np.exp(ref.log_softmax(scores))
            result[row, :, at] = np.einsum("hk,hkw->hw", weights, value[row, :, seen])
    return result


@each_engine
@pytest.mark.parametrize("window", [None, 3])
def test_operator_packed_attention(engine, window):
    polymp.init()
    operands = {name: normal(*SHAPES[n], seed=n) for n, name in enumerate("qkv")}
    probe = normal(*SHAPES[0], seed=3)

    def attend(self, starts):
        return ops.packed_attention(self.q, self.k, self.v, starts, window=window)

    def expected(**changes):
        wide = (each.astype(float) + changes.get(name, 0) for name, each in operands.items())
        return by_sequence(*wide, window)

    model = module(attend, **operands)
    assert_close(model(tensor(STARTS)), expected(), 5e-6)
    trainer = polymp.Trainer(
        model,
        lambda model, batch: ops.sum(model(batch[0]) * batch[1]),
        optimizer=polymp.SGD(1.0),
        engine=engine,
    )
    assert_close(trainer.step((np.array(STARTS), probe)).loss, (expected() * probe).sum(), 5e-5)
    for name, after in trainer.state_dict().items():
        direction = normal(*operands[name].shape, seed=4).astype(float)
        ahead, behind = (expected(**{name: direction * step}) for step in (1e-6, -1e-6))
        slope = ((ahead - behind) * probe).sum() / 2e-6
        assert_close(((operands[name] - polymp.to_numpy(after)) * direction).sum(), slope, 5e-5)


def test_operator_packed_attention_drops_weights_within_a_sequence():
    polymp.init(seed=0)
    same, values = ops.zeros([1, 64, 8, 8]), polymp.nn.Parameter(np.tile(np.eye(8), (1, 64, 1, 1)))
    result = ops.packed_attention(same, same, values, tensor([[0, 4]]), dropout=0.5)
    ops.sum(result).backward()
    weights = polymp.to_numpy(result)[0]
    allowed = np.kron(np.eye(2), np.tri(4) / np.arange(1, 5)[:, None])
    assert_close(weights, (weights > 0) * allowed * 2)
    assert 0.4 < (weights[:, allowed > 0] > 0).mean() < 0.6
    assert_close(grad(values)[0, :, :, 0], weights.sum(1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"starts": [0, 4]}, r"starts must be integers of shape \[3, sequences\]"),
        ({"starts": [[0.0]] * 3}, "but are float32"),
        ({"window": 0}, "window is 0"),
        ({"keys": 8}, "9 queries, but 8 keys"),
    ],
)
def test_operator_packed_attention_refuses_wrong_input(changes, message):
    polymp.init()
    query, key = ops.ones(SHAPES[0]), ops.ones((3, 2, changes.get("keys", 9), 8))
    starts = tensor(changes.get("starts", STARTS))
    with pytest.raises(polymp.SetupError, match=message):
        ops.packed_attention(query, key, key, starts, window=changes.get("window"))


CONFIG = models.LlamaConfig(
    37,
    16,
    32,
    2,
    2,
    tie_word_embeddings=True,
    initializer_range=0.3,
    model_type="mistral",
    sliding_window=6,
)
CHAT_LENGTHS = [19, 3, 8, 12, 1, 5, 14, 7]


def chats_and_padded():
    """Chats whose second half counts, packed and with one in each row."""
    ids = np.random.default_rng(0).integers(0, CONFIG.vocab_size, (2, len(CHAT_LENGTHS), 20))
    lengths, places = np.array(CHAT_LENGTHS)[:, None], np.arange(20)
    targets = np.where((places >= lengths // 2) & (places < lengths), ids[1], -100)
    rows = np.stack([ids[0], targets], 2)[places < lengths]
    return PackedChats(rows, np.cumsum([0, *CHAT_LENGTHS]), 1), {
        "tokens": ids[0],
        "targets": targets,
    }


def llama_trainer(layout, config=CONFIG, **options):
    polymp.init(seed=0, **layout)
    options |= {"optimizer": polymp.SGD(0.1), "count_fn": models.count_tokens}
    return polymp.Trainer(models.Llama(config), models.next_token_loss, **options)


def check_packed_equals_padded(engine, layout, micro_batch=None, tolerance=1e-5, **options):
    chats, padded = chats_and_padded()
    options["config"] = config_for(Setting(pp=layout.get("pp", 1)), engine, CONFIG)
    trainer, mesh = llama_trainer(layout, engine=engine, **options), polymp.current_mesh()
    batching = Batching(chats.count, mesh.dp_rank, mesh.dp_size, micro_batch, engine == "graph")
    packed = chats.batch(range(chats.count), batching)
    actual = [trainer.step(packed), trainer.step(packed), trainer.evaluate(packed)]

    trainer = llama_trainer(layout, engine="eager", **options)
    own = {key: np.split(rows, mesh.dp_size)[mesh.dp_rank] for key, rows in padded.items()}
    expected = [trainer.step(own), trainer.step(own), trainer.evaluate(own)]
    for field, count in ("loss", 3), ("count", 3), ("grad_norm", 2):
        ours, theirs = (
            [getattr(each, field) for each in run[:count]] for run in (actual, expected)
        )
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


@each_engine
@pytest.mark.parametrize("micro_batch", [None, 3])
def test_trainer_packed_chats_train_like_padded_ones(engine, micro_batch):
    check_packed_equals_padded(engine, {}, micro_batch)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.1), ("fp16", 0.02)])
def test_trainer_packed_chats_in_half_precision(precision, tolerance):
    check_packed_equals_padded(
        "eager", {}, tolerance=tolerance, precision=precision, loss_scale=False
    )


@pytest.mark.ranks(2)
@each_engine_with_a_slow_graph
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {"zero": 3, "recompute": True}),
        ({"tp": 2, "sequence_parallel": True}, {}),
        ({"pp": 2}, {"micro_batch": 4}),
    ],
    ids=["zero3", "sequence", "pipeline"],
)
def test_trainer_packed_chats_in_each_layout(engine, layout, options):
    check_packed_equals_padded(engine, layout, **options)


@pytest.mark.ranks(2)
@each_engine
def test_trainer_evaluates_fewer_packed_chats_than_ranks(engine):
    chats, padded = chats_and_padded()
    trainer, rank = llama_trainer({}, engine=engine, zero=3), polymp.current_mesh().dp_rank
    packed = chats.batch([0], Batching(4, rank, 2, 1, engine == "graph"))
    expected = llama_trainer({}, engine="eager").evaluate({k: v[:1] for k, v in padded.items()})
    assert_close(trainer.evaluate(packed).loss, expected.loss)


def test_trainer_changing_one_packed_chat_leaves_the_others_losses():
    trainer, (chats, _) = llama_trainer({}, engine="eager"), chats_and_padded()
    (batch,) = chats.batch(range(chats.count), Batching(chats.count))

    def token_losses(model, batch):
        logits = model(batch["tokens"], batch["starts"], batch["keep"])
        return ops.cross_entropy(logits[0], batch["targets"][0], reduction="none")

    before = polymp.to_numpy(trainer.predict(token_losses, batch))
    start, stop = batch["starts"][0, 2:4]
    batch["tokens"][0, start:stop] = batch["tokens"][0, start:stop][::-1] // 2
    after = polymp.to_numpy(trainer.predict(token_losses, batch))
    is_changed = (start <= batch["keep"][0]) & (batch["keep"][0] < stop)
    assert is_changed.any()
    assert np.array_equal(before != after, is_changed)
