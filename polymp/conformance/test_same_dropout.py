"""`Trainer(same_dropout=True)`, against masks that NumPy draws for the whole batch."""

import numpy as np
import pytest

import polymp
from polymp import models, nn, ops
from polymp.conformance.samples import (
    assert_close,
    checkpointed,
    each_engine,
    framework,
    module,
    native_layer,
    normal,
    own_share,
)
from polymp.engine.batches import MicroBatches
from polymp.numerics import keyed

ROWS = 8


def noise(shape, number=1, step=1, seed=0):
    """The numbers of a whole batch, for the `number`-th call with rows of this size."""
    size = int(np.prod(shape[1:]))
    keys = np.array([[keyed.key(seed, step, 1, row)] for row in range(shape[0])])
    return keyed.noise(keys + keyed.key(size, number), np.arange(size), np.floor).reshape(shape)


def mask(p, *arguments, **options):
    return (noise(*arguments, **options) >= p) / (1 - p)


def weighted_sum(model, batch):
    return ops.sum(model(batch["x"]) * batch["y"]) / batch["y"].shape[0]


def trainer_of(model, **options):
    options = {"engine": "eager", "optimizer": polymp.SGD(1.0), **options}
    return polymp.Trainer(model, weighted_sum, same_dropout=True, **options)


def batch_of(*shape):
    return {"x": normal(ROWS, *shape), "y": normal(ROWS, *shape, seed=1)}


def scaled(function, **members):
    return module(lambda self, x: function(x * self.gain), gain=[1.0], **members)


def check_step(trainer, batch, factors):
    """The model is `x * gain * factors`, so the loss is the gain's gradient too."""
    result = trainer.step(own_share(batch))
    expected = (batch["x"] * factors * batch["y"]).sum() / len(factors)
    assert_close([result.loss, result.grad_norm], [expected, abs(expected)], 1e-5)


def time_first(x):
    return ops.transpose(ops.dropout(ops.transpose(x, 0, 1), 0.25), 0, 1)


def test_trainer_same_dropout_covers_layers_functions_and_any_arrangement():
    batch, shape = batch_of(6, 2, 5), (ROWS, 6, 2, 5)
    whole, channels = mask(0.25, shape), mask(0.25, (ROWS, 6, 1, 1))
    functional = framework().nn.functional
    own_function = functional.dropout
    cases = [
        (nn.Dropout(0.25), whole),
        (native_layer("Dropout", 0.25), whole),
        (native_layer("Dropout2d", 0.25), channels),
        (lambda x: functional.dropout(x, 0.25), whole),
        (lambda x: ops.reshape(ops.dropout(ops.flatten(x, 0, 1), 0.25), x.shape), whole),
        (lambda x: ops.reshape(time_first(ops.flatten(x, 2)), x.shape), whole),
        (lambda x: ops.dropout(ops.dropout(x, 0.25), 0.5), whole * mask(0.5, shape, 2)),
        (lambda x: x * ops.rand([x.shape[0], 1, 1, 1]), noise((ROWS, 1, 1, 1))),
    ]
    for drop, factors in cases:
        layers = {"drop": drop} if isinstance(drop, polymp.backend().modules.base) else {}
        check_step(trainer_of(scaled(drop, **layers), micro_batch_size=4), batch, factors)
    trainer = trainer_of(scaled(ops.dropout), precision="bf16", emulate=True)
    ones = {"x": np.ones((ROWS, 6)), "y": np.ones((ROWS, 6))}
    check_step(trainer, ones, mask(0.5, (ROWS, 6)))
    assert functional.dropout is own_function
    assert polymp.current_mesh().random.keyed is None


@each_engine
@pytest.mark.ranks(2)
def test_trainer_same_dropout_under_each_layout(engine):
    batch, shape = batch_of(4, 6), (ROWS, 4, 6)
    factors = mask(0.25, shape) * mask(0.5, shape, 2)
    for layout, options in [
        ({}, {"micro_batch_size": 2}),
        ({"pp": 2}, {"micro_batch_size": 2, "recompute": ["0", "1"]}),
    ]:
        polymp.init(seed=0, **layout)
        first, second = native_layer("Dropout", 0.25), nn.Dropout(0.5)
        model = nn.Sequential(scaled(first, drop=first), scaled(second, drop=second))
        result = trainer_of(model, engine=engine, **options).step(own_share(batch))
        expected = (batch["x"] * factors * batch["y"]).sum() / ROWS
        assert_close([result.loss, result.grad_norm], [expected, abs(expected) * 2**0.5], 1e-5)
    polymp.init(seed=0)
    uneven = {key: rows[:7] for key, rows in batch.items()}
    trainer = trainer_of(scaled(lambda x: ops.dropout(x, 0.25)), engine=engine)
    check_step(trainer, uneven, mask(0.25, (7, 4, 6)))


@each_engine
@pytest.mark.ranks(2)
def test_trainer_same_dropout_numbers_the_rows_of_a_batch_that_is_cut_already(engine):
    batch = batch_of(6)
    own = own_share(batch)
    cut = MicroBatches({key: rows[at : at + 2] for key, rows in own.items()} for at in (0, 2))
    loss = trainer_of(scaled(ops.dropout), engine=engine).step(cut).loss
    assert_close(loss, (batch["x"] * mask(0.5, (ROWS, 6)) * batch["y"]).sum() / ROWS, 1e-5)


@each_engine
@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_trainer_same_dropout_of_split_activations(engine, sequence_parallel):
    def run(self, x):
        x = ops.dropout(ops.split_sequence(x), 0.25)
        return ops.gather_sequence(ops.dropout(self.row(ops.dropout(self.column(x))), 0.25))

    polymp.init(seed=0, tp=2, sequence_parallel=sequence_parallel)
    column, row = nn.ColumnParallelLinear(6, 10, False), nn.RowParallelLinear(10, 6, False)
    trainer, batch = trainer_of(module(run, column=column, row=row), engine=engine), batch_of(4, 6)
    weights = {name: polymp.to_numpy(x) for name, x in trainer.state_dict().items()}
    hidden = batch["x"] * mask(0.25, (ROWS, 4, 6)) @ weights["column.weight"].T
    y = hidden * mask(0.5, (ROWS, 4, 10)) @ weights["row.weight"].T * mask(0.25, (ROWS, 4, 6), 2)
    assert_close(trainer.step(batch).loss, (y * batch["y"]).sum() / ROWS, 1e-5)


@pytest.mark.ranks(2)
def test_trainer_same_dropout_of_attention_split_by_heads():
    def losses(**layout):
        polymp.init(seed=0, **layout)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4}
        config = models.LlamaConfig(32, num_hidden_layers=2, attention_dropout=0.5, **sizes)
        model, loss_fn = models.Llama(config), models.next_token_loss
        options = {"engine": "eager", "optimizer": polymp.SGD(1.0), "same_dropout": True}
        trainer = polymp.Trainer(model, loss_fn, **options)
        return [trainer.step(own_share(batch)).grad_norm for batch in (plain, packed)]

    ids = np.random.default_rng(0).integers(0, 32, (4, 7))
    plain = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
    packed = {**plain, "starts": np.array([[0, 2], [0, 3], [0, 0], [0, 5]])}
    assert_close(losses(tp=2), losses(), 1e-5)


@pytest.mark.ranks(2)
def test_trainer_same_dropout_refuses_an_unknown_split():
    def run(self, x):
        return self.row(ops.flatten(ops.dropout(ops.reshape(self.column(x), [ROWS, 2, 2])), 1))

    polymp.init(seed=0, tp=2)
    model = module(run, column=nn.ColumnParallelLinear(6, 8), row=nn.RowParallelLinear(8, 6))
    with pytest.raises(polymp.SetupError, match=r"split a mask of shape \[8, 2, 2\]"):
        trainer_of(model).step(batch_of(6))


def test_trainer_same_dropout_follows_the_seed_and_the_step_of_a_checkpoint(tmp_path):
    def start(seed, **options):
        polymp.init(seed=seed)
        return trainer_of(scaled(ops.dropout), optimizer=polymp.SGD(0.0), **options)

    trainer, batch = start(5), batch_of(6)
    check_step(trainer, batch, mask(0.5, (ROWS, 6), seed=5))
    trainer.save(tmp_path)
    trainer = start(0, engine=None)  # a graph counts as another layout
    trainer.load(tmp_path)
    check_step(trainer, batch, mask(0.5, (ROWS, 6), step=2, seed=5))


def test_trainer_same_dropout_under_the_models_own_checkpointing():
    def run(x):
        if framework().__name__ == "torch":
            return checkpointed(ops.dropout, checkpointed(ops.dropout, x, reentrant=False))
        return checkpointed(ops.dropout, x)

    trainer, batch = trainer_of(scaled(run), micro_batch_size=4), batch_of(6)
    if framework().__name__ == "torch":  # the others are not told to restore the random state
        check_step(trainer, batch, mask(0.5, (ROWS, 6)) * mask(0.5, (ROWS, 6), 2))
    else:
        with pytest.raises((polymp.SetupError, OSError), match="does not restore the random"):
            trainer.step(batch)


@each_engine
def test_trainer_same_dropout_refuses_what_it_cannot_share(engine):
    def refusal(function, **members):
        model = scaled(function, **members)
        with pytest.raises(polymp.SetupError) as caught:
            trainer_of(model, micro_batch_size=4, engine=engine).step(batch_of(3, 6))
        return str(caught.value)

    assert "own generator" in refusal(lambda x: x * framework().rand([1]).mean())
    assert "shape [6] has this pass's 4" in refusal(lambda x: x * ops.dropout(ops.ones([6])))
    assert "shape [8, 4, 6] has" in refusal(lambda x: time_first(ops.cat([x, x, x[:, :2]], 1)))
    lstm = native_layer("LSTM", 6, 6, 2, dropout=0.5)
    assert "recurrent layer" in refusal(lambda x: lstm(x)[0], lstm=lstm)
