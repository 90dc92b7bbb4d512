"""Tensor-parallel layers, against the unsplit computation in NumPy."""

import numpy as np
import pytest

import polymp
from polymp import models, nn, ops, tensor, to_numpy
from polymp.conformance import reference as ref
from polymp.conformance.samples import (
    Spy,
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    engines,
    from_every_rank,
    grad,
    module,
    mse,
    native_layer,
    normal,
    own_share,
)
from polymp.native import walking
from polymp.native.splits import gathered

with_and_without_sp = pytest.mark.parametrize("sp", [False, True], ids=["tp", "sp"])
SEQUENCE, FEATURES = 1, 2


def affine(w, x, prefix=""):
    return x @ w[f"{prefix}weight"].T + w.get(f"{prefix}bias", 0)


def feed_forward(w, x):
    return affine(w, ref.silu(affine(w, x, "w1.")) * affine(w, x, "w2."), "w3.")


# name: (the layer, its reference, and which dimension of its input and output ranks may split)
LAYERS = {
    "column": (lambda: nn.ColumnParallelLinear(12, 24), affine, SEQUENCE, FEATURES),
    "column_gathered": (
        lambda: nn.ColumnParallelLinear(12, 12, False, gather_output=True),
        affine,
        SEQUENCE,
        None,
    ),
    "column_scaled": (
        lambda: nn.ScaleColumnParallelLinear(12, 12, weight_scale=0.25),
        affine,
        SEQUENCE,
        FEATURES,
    ),
    "row": (lambda: nn.RowParallelLinear(12, 5), affine, FEATURES, SEQUENCE),
    "row_splitting": (
        lambda: nn.RowParallelLinear(12, 5, False, split_input=True),
        affine,
        None,
        SEQUENCE,
    ),
    "reward": (lambda: nn.RewardModelLinear(12, 1, weight_scale=0.25), affine, SEQUENCE, None),
    "feed_forward": (
        lambda: nn.FeedForward(12, 7, 2, multiple_of=12),
        feed_forward,
        SEQUENCE,
        SEQUENCE,
    ),
    "rms_norm": (
        lambda: nn.RMSNorm(12, 0.1),
        lambda w, x: ref.rms_norm(x, w["weight"], 0.1),
        SEQUENCE,
        SEQUENCE,
    ),
    "layer_norm": (
        lambda: nn.LayerNorm(12),
        lambda w, x: ref.normalize(x, 2) * w["weight"] + w["bias"],
        SEQUENCE,
        SEQUENCE,
    ),
    "head": (lambda: nn.VocabParallelHead(12, 5, gather_output=True), affine, SEQUENCE, None),
}


def split_everywhere(sp):
    size = polymp.current_mesh().world_size
    return polymp.init(tp=size, sequence_parallel=sp and size > 1)


def own_part(whole, dim):
    mesh = polymp.current_mesh()
    if dim is None or (dim == SEQUENCE and not mesh.sequence_parallel):
        return whole
    return np.split(whole, mesh.tp_size, dim)[mesh.tp_rank]


def whole_gradients(model):
    gradient = polymp.backend().autograd.grad
    return {s.name: gathered(gradient(s.tensor), s.split) for s in walking.parameter_slots(model)}


def whole_weights(model):
    return arrays({s.name: gathered(s.tensor, s.split) for s in walking.parameter_slots(model)})


@with_and_without_sp
@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("name", LAYERS)
def test_parallel_linear_matches_the_unsplit_layer(name, sp):
    build, reference, input_dim, output_dim = LAYERS[name]
    weights = arrays(build().state_dict())
    split_everywhere(sp)
    layer, whole_x = build(), normal(2, 12, 12)
    assert_equal(whole_weights(layer), weights)
    x = nn.Parameter(own_part(whole_x, input_dim))
    y, expected = layer(x), reference(weights, whole_x.astype(np.float64))
    assert_close(y, own_part(expected, output_dim))

    direction = normal(*expected.shape, seed=1)
    ops.sum(y * tensor(own_part(direction, output_dim))).backward()
    by_input = ref.gradient(lambda x: (reference(weights, x) * direction).sum(), whole_x)
    assert_close(grad(x), own_part(by_input, input_dim))
    for key, actual in whole_gradients(layer).items():

        def projected(w, key=key):
            return (reference({**weights, key: w}, whole_x.astype(np.float64)) * direction).sum()

        scale = getattr(layer, "weight_scale", 1) if key == "weight" else 1
        assert_close(actual, ref.gradient(projected, weights[key]) * scale, 7e-6)


@pytest.mark.ranks(2, 3, 4)
def test_parallel_linear_holds_only_its_shard():
    whole = [arrays(nn.Linear(12, 24).state_dict()) for _ in range(2)]
    mesh = split_everywhere(sp=False)
    column, row = nn.ColumnParallelLinear(12, 24), nn.RowParallelLinear(12, 24)
    assert_equal(column.weight, own_part(whole[0]["weight"], 0))
    assert_equal(column.bias, own_part(whole[0]["bias"], 0))
    assert_equal(row.weight, np.split(whole[1]["weight"], mesh.tp_size, 1)[mesh.tp_rank])
    assert tuple(nn.VocabParallelEmbedding(23, 2).weight.shape) == (24 // mesh.tp_size, 2)


@with_and_without_sp
@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("vocabulary", [2, 13, 50257])
def test_parallel_linear_vocabulary_of_any_size_with_a_tied_head(vocabulary, sp):
    table = to_numpy(nn.Embedding(vocabulary, 3).weight).astype(np.float64)
    group = Spy(split_everywhere(sp).tp_group)
    embedding = nn.VocabParallelEmbedding(vocabulary, 3, group=group)
    head = nn.VocabParallelHead(3, vocabulary, tied_to=embedding)
    ids, labels = np.random.default_rng(0).integers(0, vocabulary, (2, 12))
    ids[0], labels[:2] = vocabulary - 1, (vocabulary - 1, -100)
    logits = ops.flatten(head(embedding(tensor(ids[None]))), 0, 1)
    loss = ops.vocab_parallel_cross_entropy(logits, tensor(labels), group=group)
    loss.backward()
    assert all(np.prod(shape) <= 12 * 3 for _, shape in group.calls)  # so, never the logits

    assert_close(loss, ref.cross_entropy(table[ids] @ table.T, labels), 8e-6)
    by_logit = np.exp(ref.log_softmax(table[ids] @ table.T))
    by_logit[np.arange(12), np.maximum(labels, 0)] -= 1
    by_logit *= (labels >= 0)[:, None] / 11
    expected = by_logit.T @ table[ids]
    np.add.at(expected, ids, by_logit @ table)
    assert_close(whole_gradients(embedding)["weight"], expected, 1e-5)


@with_and_without_sp
@pytest.mark.ranks(2)
def test_parallel_linear_columns_share_one_collective(sp):
    group = Spy(split_everywhere(sp).tp_group)
    layer = nn.FeedForward(4, 100, bias=False, group=group)
    assert tuple(layer.w1.weight.shape) == (128, 4)
    ops.sum(layer(nn.Parameter(normal(1, 2, 4)))).backward()
    expected = ["all_gather", "reduce_scatter"] * 2 if sp else ["all_reduce"] * 2
    assert [name for name, _ in group.calls] == expected


@pytest.mark.ranks(2)
def test_parallel_linear_refuses_sizes_and_indices_that_do_not_fit():
    split_everywhere(sp=True)
    config = models.LlamaConfig(11, 18, 24, 1, 9, 3)
    for build, message in (
        (lambda: nn.ColumnParallelLinear(4, 9), "ColumnParallelLinear has 9 output.*: 1, 3, 9"),
        (lambda: nn.RowParallelLinear(5, 4), "RowParallelLinear has 5 input.*: 1, 5"),
        (lambda: models.Llama(config), r"9 heads and 3 key-value heads.*: 1, 3\."),
        (lambda: ops.split_sequence(ops.ones([1, 3, 2])), "multiple of 2"),
        (lambda: nn.VocabParallelEmbedding(3, 2)(tensor([[0, 3]])), "id is 3.*0 to 2"),
        (lambda: nn.Embedding(3, 2)(tensor([-1])), "id is -1"),
        (lambda: ops.cross_entropy(ops.ones([1, 2]), tensor([2])), "label is 2"),
        (lambda: ops.vocab_parallel_cross_entropy(ops.ones([1, 2]), tensor([4])), "label is 4"),
        (lambda: polymp.init(tp=3), "multiple of 3 ranks"),
        (lambda: polymp.Trainer(nn.Linear(2, 2), mse), "no parallel layer"),
    ):
        with pytest.raises(polymp.SetupError, match=message):
            build()


@pytest.mark.ranks(2)
def test_parallel_linear_global_norm_counts_each_element_once():
    mesh = split_everywhere(sp=False)

    def forward(self, x):
        return ops.sum(self.column(x) * tensor([3.0, 4.0])) + ops.sum(self.whole) * 12

    def build():
        column = nn.ColumnParallelLinear(1, 2, False, gather_output=True)
        return module(forward, column=column, whole=[1.0])

    model = build()
    model(tensor([[1.0]])).backward()
    assert_close(polymp.clip_grad_norm(model, 6.5), 13)
    assert_close(grad(model.column.weight), [[(1.5, 2)[mesh.tp_rank]]])
    assert_close(grad(model.whole), [6])
    for engine in engines():
        trainer = polymp.Trainer(build(), lambda model, x: model(x), engine=engine)
        assert_close(trainer.step(np.ones((1, 1))).grad_norm, 13)


@each_engine
@with_and_without_sp
@pytest.mark.ranks(2, 4)
def test_parallel_linear_parallelize_trains_a_native_model_alike(engine, sp):
    def build():
        def linear(*sizes):
            return native_layer("Linear", *sizes)

        parts = native_layer("LayerNorm", 4), linear(4, 8), native_layer("Tanh"), linear(8, 4)
        block = native_layer("Sequential", *parts)
        return module(lambda self, x: self.head(x + self.block(x)), block=block, head=linear(4, 2))

    def train(model, engine):
        trainer = polymp.Trainer(model, mse, optimizer=polymp.AdamW(0.01), engine=engine)
        batches = ({"x": normal(4, 6, 4, seed=n), "y": normal(4, 6, 2, seed=n)} for n in range(3))
        return [trainer.step(own_share(batch)).loss for batch in batches], arrays(
            trainer.state_dict()
        )

    expected_losses, expected_weights = train(build(), "eager")
    polymp.init(tp=2, sequence_parallel=sp)
    plan = {"block.1": "column", "3": "row", "head": "column_gather", "block": "sequence"}
    model = polymp.parallelize(build(), plan)
    assert np.prod(model.head.weight.shape) == 4
    losses, weights = train(model, engine)
    assert_close(losses, expected_losses)
    assert_close(weights, expected_weights)


@pytest.mark.ranks(2)
def test_parallel_linear_parallelize_refuses_a_bad_plan_and_changes_nothing():
    split_everywhere(sp=False)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3), nn.Linear(4, 3))
    model[3].weight = model[2].weight
    model.append(nn.Linear(3, 3))
    before = arrays(model.state_dict())
    for extra, message in (
        ({"9": "row"}, "matches no layer"),
        ({"1": "row"}, "a Tanh"),
        ({"2": "row"}, "tied"),
        ({"4": "column"}, "4 has 3 output features"),
        ({"4": "colum"}, "Did you mean 'column'"),
    ):
        with pytest.raises(polymp.SetupError, match=message):
            polymp.parallelize(model, {"0": "column", **extra})
    assert_equal(arrays(model.state_dict()), before)


@pytest.mark.ranks(2)
def test_parallel_linear_trainer_notices_peers_that_part():
    mesh = split_everywhere(sp=True)

    def forward(self, x):
        return ops.mean(self.head(self.plain(ops.split_sequence(x))))

    model = module(
        forward, plain=nn.Linear(2, 2), head=nn.VocabParallelHead(2, 2, gather_output=True)
    )
    trainer = polymp.Trainer(model, lambda model, x: model(x), engine="eager")
    with pytest.raises(polymp.SetupError, match="same batch"):
        trainer.step(normal(1, 2, 2, seed=mesh.rank))
    with pytest.raises(polymp.SetupError, match=r"different gradients for plain\.weight"):
        trainer.step(normal(1, 2, 2))


@with_and_without_sp
@pytest.mark.ranks(4)
def test_parallel_linear_dropout_in_a_hand_written_loop(sp):
    mesh = polymp.init(tp=2, sequence_parallel=sp)
    column, row = nn.ColumnParallelLinear(64, 128), nn.RowParallelLinear(128, 64)
    dropout, masks = native_layer("Dropout", 0.5), []

    def drop(x):
        masks.append(from_every_rank(ops.flatten(dropout(x) == 0)[:64]))
        return x

    model = module(
        lambda self, x: drop(row(drop(column(ops.split_sequence(drop(x)))))), inner=dropout
    )
    polymp.PrecisionWrapper(model, "fp32")(ops.ones([1, 2, 64]))
    distinct = [len({each.tobytes() for each in by_rank}) for by_rank in masks]
    assert distinct == [mesh.dp_size, 4, 4 if sp else mesh.dp_size]
    assert_equal(masks[0][0], masks[0][1])


@each_engine
@pytest.mark.ranks(4)
def test_parallel_linear_dropout_under_the_trainer(engine):
    """Data rank `r` reads input feature `r`, so each weight's change shows one rank's mask."""
    mesh = polymp.init(tp=2)

    def forward(self, x):
        split = self.row(self.first(self.column(x)))
        return ops.mean(split) + ops.mean(self.second(ops.matmul(x, self.whole)))

    model = module(
        forward,
        column=nn.ColumnParallelLinear(2, 128, False),
        row=nn.RowParallelLinear(128, 1),
        whole=np.zeros((2, 64)),
        first=native_layer("Dropout", 0.5),
        second=native_layer("Dropout", 0.5),
    )
    before = to_numpy(model.column.weight)
    trainer = polymp.Trainer(model, lambda m, x: m(x), optimizer=polymp.SGD(1.0), engine=engine)
    trainer.step(np.eye(2)[[mesh.dp_rank]])
    shards = from_every_rank((to_numpy(model.column.weight) != before).T)[:2].reshape(4, 64)
    whole = from_every_rank(to_numpy(model.whole) != 0)
    assert len({mask.tobytes() for mask in (*shards, *whole[0])}) == 6
    assert_equal(whole[0], whole[1])
