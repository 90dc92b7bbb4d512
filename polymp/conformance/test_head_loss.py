"""`ops.linear_cross_entropy` against NumPy, with enough rows for several chunks."""

import contextlib

import numpy as np
import pytest

import polymp
from polymp import models, nn, ops, tensor
from polymp.conformance import reference as ref
from polymp.conformance.samples import assert_close, each_engine, grad, module, normal
from polymp.ops.head_loss import CHUNK_ROWS

CLASSES, WIDTH = 7, 5
LENGTH = CHUNK_ROWS + 3  # two sequences make two full chunks and a short one


def problem(length=LENGTH):
    labels = np.random.default_rng(0).integers(0, CLASSES, (2, length))
    labels[0, ::3] = -100
    return normal(2, length, WIDTH), normal(CLASSES, WIDTH), labels


def expected(x, weight, labels, row_gradients):
    """Each row's loss, and the gradients of their weighted sum."""
    rows, flat = x.reshape(-1, WIDTH).astype(float), labels.reshape(-1, 1)
    is_label, logs = flat == np.arange(CLASSES), ref.log_softmax(rows @ weight.T)
    logit_gradients = (np.exp(logs) - is_label) * (flat >= 0) * np.reshape(row_gradients, (-1, 1))
    losses = -(logs * is_label).sum(1).reshape(labels.shape)
    return losses, (logit_gradients @ weight).reshape(x.shape), logit_gradients.T @ rows


def own_classes(whole):
    """This tensor rank's rows, after padding with rows that would win if they counted."""
    mesh = polymp.current_mesh()
    padded = np.pad(whole, [(0, -CLASSES % mesh.tp_size), (0, 0)], constant_values=9)
    return np.split(padded, mesh.tp_size)[mesh.tp_rank]


@contextlib.contextmanager
def rows_of_products():
    """Lists the leading size of each linear product's input."""
    kernels, products = polymp.backend().kernels, []
    linear = kernels.linear
    kernels.linear = lambda rows, *rest: products.append(rows.shape[0]) or linear(rows, *rest)
    try:
        yield products
    finally:
        del kernels.linear


def relative_error(actual, wanted):
    return np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("length", [4, LENGTH])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_operator_linear_cross_entropy(ranks, length, reduction):
    mesh = polymp.init(tp=ranks)
    x, weight, labels = problem(length)
    outer = {"mean": 3 / (labels >= 0).sum(), "sum": 3.0, "none": normal(2, length)}[reduction]
    losses, x_gradient, weight_gradient = expected(x, weight, labels, outer)
    inputs = nn.Parameter(x), nn.Parameter(own_classes(weight))
    result = ops.linear_cross_entropy(
        *inputs, tensor(labels), reduction=reduction, vocab_size=CLASSES
    )
    total = ops.sum(result * (tensor(outer) if reduction == "none" else 3.0))
    total.backward()
    wanted = {"mean": losses[labels >= 0].mean(), "sum": losses.sum(), "none": losses}
    assert_close(result, wanted[reduction], 1e-5)
    assert relative_error(grad(inputs[0]), x_gradient) < 1e-5
    whole = polymp.to_numpy(mesh.tp_group.all_gather(tensor(grad(inputs[1]))))
    assert relative_error(whole[:CLASSES], weight_gradient) < 1e-5
    assert (abs(whole[CLASSES:]) < 1e-30).all()  # Paddle's exp never quite reaches 0


@pytest.mark.parametrize(("precision", "limit"), [("bf16", 2e-2), ("fp16", 3e-3)])
def test_operator_linear_cross_entropy_in_half_precision(precision, limit):
    """The small outer gradient would underflow in fp16, but for the loss scale after it."""
    x, weight, labels = problem()
    model = module(
        lambda self: ops.linear_cross_entropy(self.x, self.w, tensor(labels)), x=x, w=weight
    )
    (polymp.PrecisionWrapper(model, precision)() * 1024).backward()
    _, *gradients = expected(x, weight, labels, 1024 / (labels >= 0).sum())
    for actual, wanted in zip((model.x, model.w), gradients, strict=True):
        assert limit / 100 < relative_error(grad(actual), wanted) < limit


def test_operator_linear_cross_entropy_keeps_no_logits_and_spares_a_frozen_weight():
    x, weight, labels = problem()
    inputs = nn.Parameter(x), tensor(weight)
    with rows_of_products() as products:
        ops.linear_cross_entropy(*inputs, tensor(labels), reduction="sum").backward()
    assert products == [CHUNK_ROWS, CHUNK_ROWS, 6]
    assert relative_error(grad(inputs[0]), expected(x, weight, labels, 1.0)[1]) < 1e-5


def test_operator_linear_cross_entropy_names_wrong_input():
    x, weight, labels = map(tensor, problem())
    with pytest.raises(polymp.SetupError, match=r"x \[..., features\]"):
        ops.linear_cross_entropy(x, weight, labels[0])
    with pytest.raises(polymp.SetupError, match="label is 6"):
        ops.linear_cross_entropy(x, weight, labels, vocab_size=6)
    with pytest.raises(polymp.SetupError, match="has 7 classes"):
        ops.linear_cross_entropy(x, weight, labels, vocab_size=8)


@each_engine
@pytest.mark.ranks(2)
def test_trainer_with_linear_cross_entropy_over_a_split_vocabulary(engine):
    polymp.init(tp=2)
    x, _, labels = problem(4)

    def compute(self, batch):
        return ops.linear_cross_entropy(batch[0], self.head.weight, batch[1], vocab_size=CLASSES)

    model = module(compute, head=nn.VocabParallelHead(WIDTH, CLASSES))
    trainer = polymp.Trainer(model, lambda m, b: m(b), optimizer=polymp.SGD(1.0), engine=engine)
    weight = polymp.to_numpy(trainer.state_dict()["head.weight"])
    losses, _, gradient = expected(x, weight, labels, 1 / (labels >= 0).sum())
    assert_close(trainer.step((x, labels)).loss, losses[labels >= 0].mean(), 1e-5)
    assert_close(trainer.state_dict()["head.weight"], weight - gradient, 1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [{"tp": 2, "sequence_parallel": True}, {"pp": 2}, {}], ids=str)
def test_trainer_llama_loss_in_chunks_equals_that_of_its_logits(layout):
    config = models.LlamaConfig(CLASSES, 8, 8, 2, 2, tie_word_embeddings=True)
    tokens = np.random.default_rng(0).integers(0, CLASSES, (CHUNK_ROWS // 4 + 1, 5))
    batch, states = {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}, []

    def from_logits(model, batch):
        flat = ops.flatten(model(batch["tokens"]), 0, 1)
        return ops.vocab_parallel_cross_entropy(flat, ops.flatten(batch["targets"]))

    for loss_fn in from_logits, models.next_token_loss:
        polymp.init(**layout)
        options = {"optimizer": polymp.SGD(1.0), "zero": 3, "engine": "eager"}
        trainer = polymp.Trainer(models.Llama(config), loss_fn, **options)
        with rows_of_products() as products:
            trainer.step(batch)
        states.append({k: polymp.to_numpy(v) for k, v in trainer.state_dict().items()})
    mesh = polymp.current_mesh()
    assert (products[-2:] == [CHUNK_ROWS, 4]) == (mesh.pp_rank == mesh.pp_size - 1)
    assert_close(*states, 1e-5)


def test_operator_linear_cross_entropy_without_labels_has_zero_gradients():
    x, weight, labels = problem()
    inputs = nn.Parameter(x), nn.Parameter(weight)
    loss = ops.linear_cross_entropy(*inputs, tensor(np.full_like(labels, -100)))
    loss.backward()
    assert np.isnan(polymp.to_numpy(loss))
    assert not any(grad(each).any() for each in inputs)


def test_trainer_weighs_the_llamas_passes_by_their_targets_unasked():
    def loss(**options):
        polymp.init(seed=0)
        model = models.Llama(models.LlamaConfig(7, 8, 8, 1, 2))
        trainer = polymp.Trainer(model, models.next_token_loss, engine="eager", **options)
        targets = np.array([[1, 2, 3], [4, -100, -100]])
        return trainer.step({"tokens": np.arange(6).reshape(2, 3), "targets": targets}).loss

    assert loss(micro_batch_size=1) == pytest.approx(loss(), abs=1e-6)
