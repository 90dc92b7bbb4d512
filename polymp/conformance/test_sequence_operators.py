"""The operators that text recognizers and other ports from Paddle need."""

import itertools

import numpy as np
import pytest

import polymp
from polymp import ops, tensor, to_numpy
from polymp.conformance.operator_cases import recurrent_weights
from polymp.conformance.samples import assert_close, each_engine, grad, module, normal

TARGETS = np.array([[1, 1, 9], [2, 1, 2], [9, 9, 9], [1, 1, 1]])  # 9 is padding
FRAMES, LENGTHS = np.array([5, 4, 2, 4]), np.array([2, 3, 0, 3])  # the last row cannot be spelt


def ctc_by_counting(logits):
    """Each row's loss and its gradient, from every path of classes one by one."""
    chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    losses, gradient = np.zeros(4), np.zeros(logits.shape)
    for row, (target, frames, length) in enumerate(zip(TARGETS, FRAMES, LENGTHS, strict=True)):
        visits = np.zeros((frames, 3))
        for path in itertools.product(range(3), repeat=frames):
            if [each for each, _ in itertools.groupby(path) if each] == list(target[:length]):
                visits[range(frames), path] += chances[range(frames), row, path].prod()
        if total := visits[0].sum():
            losses[row], gradient[:frames, row] = (
                -np.log(total),
                chances[:frames, row] - visits / total,
            )
    return losses, gradient


def ctc(logits, **options):
    return ops.ctc_loss(logits, tensor(TARGETS), tensor(FRAMES), tensor(LENGTHS), **options)


@each_engine
def test_operator_ctc_loss_sums_over_all_alignments(engine):
    logits = normal(5, 4, 3)
    losses, gradient = ctc_by_counting(logits)
    assert_close(ctc(tensor(logits), reduction="none"), losses)
    assert_close(ctc(tensor(logits)), np.mean(losses / np.maximum(LENGTHS, 1)))

    def loss(model, batch):
        return ops.ctc_loss(
            model.logits, batch["targets"], batch["frames"], batch["lengths"], reduction="sum"
        )

    trainer = polymp.Trainer(
        module(None, logits=logits), loss, optimizer=polymp.SGD(1.0), engine=engine
    )
    trainer.step({"targets": TARGETS, "frames": FRAMES, "lengths": LENGTHS})
    assert_close(trainer.state_dict()["logits"], logits - gradient, 1e-5)


def test_operator_ctc_loss_names_what_is_out_of_range():
    for message, shape in {
        "A target is 2": (5, 4, 2),
        "input's length": (4, 4, 3),
        "needs logits": (4, 5, 3),
    }.items():
        with pytest.raises(polymp.SetupError, match=message):
            ctc(ops.zeros(shape))


def test_operator_recurrent_layers_stop_at_each_rows_length():
    weights, x = [*map(tensor, recurrent_weights(4, layers=2, directions=2))], normal(4, 3, 3)
    options, lengths = {"num_layers": 2, "bidirectional": True}, [4, 1, 3]
    y, state = ops.lstm(tensor(x), None, weights, lengths=tensor(lengths), **options)
    for row, length in enumerate(lengths):
        alone, last = ops.lstm(tensor(x[:length, row : row + 1]), None, weights, **options)
        assert_close(to_numpy(y)[:, row], np.pad(to_numpy(alone)[:, 0], [(0, 4 - length), (0, 0)]))
        for found, expected in zip(state, last, strict=True):
            assert_close(to_numpy(found)[:, row], to_numpy(expected)[:, 0])


@each_engine
def test_operator_batch_norm_keeps_the_biased_variance_on_request(engine):
    def loss(model, x):
        y = ops.batch_norm(
            x, model.running_mean, model.running_var, model.weight, None, True, 0.25, correction=0
        )
        return ops.mean(y * x)

    model, x = module(None, weight=np.ones(2)), np.float32(normal(3, 2) + 1)
    model.register_buffer("running_mean", ops.zeros([2]))
    model.register_buffer("running_var", ops.ones([2]))
    trainer = polymp.Trainer(model, loss, engine=engine)
    assert_close(trainer.step(x).loss, ((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * x).mean())
    assert_close(trainer.state_dict()["running_mean"], 0.25 * x.mean(0))
    assert_close(trainer.state_dict()["running_var"], 0.75 + 0.25 * x.var(0))


def test_operator_masked_select_passes_the_gradient_to_what_it_took():
    model = module(None, weight=[[1, -2], [-3, 4]])
    taken = ops.masked_select(model.weight, model.weight > 0)
    ops.sum(taken * taken).backward()
    assert (to_numpy(taken).tolist(), grad(model.weight).tolist()) == ([1, 4], [[2, 0], [0, 8]])


@pytest.mark.parametrize("dtype", ["int64", "bool"])
def test_operator_cast_to_an_integer_has_no_gradient(dtype):
    model = module(None, weight=1.5)
    product = model.weight * tensor([1.0, 3.0])
    ops.sum(ops.sub(product, ops.astype(ops.astype(product, dtype), "float32"))).backward()
    assert grad(model.weight) == 4
