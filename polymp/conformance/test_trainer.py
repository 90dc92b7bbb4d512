"""The trainer, on each engine that the backend has."""

import math

import numpy as np
import pytest

import polymp
from polymp import SGD, AdamW, Schedule, Trainer, nn, ops
from polymp.conformance import reference as ref
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    engines,
    from_every_rank,
    has_graph,
    mlp,
    mlp_batch,
    module,
    mse,
    native_layer,
    normal,
    own_share,
)
from polymp.native import walking

BIASES = ("0.bias", "2.bias")
OPTIMIZERS = {
    "adamw": (AdamW(0.05), ref.adamw()),
    "adamw_tuned": (
        AdamW(0.05, betas=(0.8, 0.9), eps=0.01, weight_decay=0.5, no_decay="bias"),
        ref.adamw(0.5, BIASES, (0.8, 0.9), 0.01),
    ),
    "sgd": (SGD(0.05), ref.sgd()),
    "momentum": (
        SGD(0.05, momentum=0.9, weight_decay=0.5, no_decay=["*.bias"]),
        ref.sgd(0.9, 0.5, BIASES),
    ),
    "nesterov": (SGD(0.05, momentum=0.9, nesterov=True), ref.sgd(0.9, nesterov=True)),
}
SCHEDULES = {
    "constant": (Schedule(warmup_steps=4), [0.25, 0.5, 0.75, 1, 1, 1, 1]),
    "linear": (
        Schedule("linear", total_steps=4, final_factor=0.2),
        [1, 0.8, 0.6, 0.4, 0.2, 0.2, 0.2],
    ),
    "cosine": (Schedule("cosine", warmup_steps=2, total_steps=5), [0.5, 1, 1, 0.75, 0.25, 0, 0]),
    "step": (
        Schedule("step", warmup_steps=1, step_size=2, gamma=0.5),
        [1, 1, 1, 0.5, 0.5, 0.25, 0.25],
    ),
}


def scaled_input():
    """A model whose loss is the mean of `x * weight`."""
    model = module(lambda self, x: ops.mean(x * self.weight), weight=[1.0])
    polymp.register_rule(type(model), role="linear")
    return model


def output(model, batch):
    return model(batch)


def check_against_numpy(batches, optimizer="adamw", max_grad_norm=None, **options):
    model, (settings, update) = mlp(), OPTIMIZERS[optimizer]
    history, weights = ref.train_mlp(
        arrays(model.state_dict()),
        batches,
        update,
        [0.05] * len(batches),
        max_grad_norm or math.inf,
    )
    trainer = Trainer(model, mse, optimizer=settings, max_grad_norm=max_grad_norm, **options)
    results = [trainer.step(own_share(batch)) for batch in batches]
    assert_close([(each.loss, each.grad_norm) for each in results], history, 6e-6)
    assert_close(trainer.state_dict(), weights, 1e-5)
    assert_close(arrays(model.state_dict()), weights, 1e-5)
    assert_close(
        trainer.evaluate(own_share(batches[-1])).loss, ref.mlp_loss(weights, batches[-1])[0], 3e-6
    )
    return trainer


@each_engine
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_trainer_optimizers_with_clipping(engine, optimizer):
    check_against_numpy([mlp_batch(n) for n in range(5)], optimizer, 0.4, engine=engine)


@each_engine
@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_trainer_equals_one_large_batch(engine, micro_batch_size):
    batches = [mlp_batch(n) for n in range(4)]
    trainer = check_against_numpy(batches, engine=engine, micro_batch_size=micro_batch_size)
    assert trainer.plan()["engine"] == engine
    assert trainer.plan()["optimizer_bytes"] == 2 * 4 * (5 * 7 + 7 + 7 * 3 + 3)


@each_engine
@pytest.mark.ranks(1, 2)
def test_trainer_takes_batches_of_any_size(engine):
    batches = [mlp_batch(n, rows) for n, rows in enumerate([8, 5, 8, 6, 3])]
    check_against_numpy(batches, engine=engine, micro_batch_size=2)


@each_engine
def test_trainer_norm_of_ten_million_gradients(engine):
    x = normal(1, 10_000_000)
    model = module(lambda self, x: ops.sum(x * self.weight), weight=np.zeros(x.shape))
    trainer = Trainer(model, output, optimizer=SGD(), engine=engine)
    assert_close(trainer.step(x).grad_norm, np.linalg.norm(x.astype(np.float64)))


def test_trainer_uses_a_graph_where_there_is_one():
    assert Trainer(mlp(), mse).plan()["engine"] == engines()[-1]
    if not has_graph():
        with pytest.raises(polymp.SetupError, match="does not support graph"):
            Trainer(mlp(), mse, engine="graph")


@pytest.mark.parametrize("kind", SCHEDULES)
def test_trainer_schedules_do_not_count_skipped_steps(kind):
    schedule, factors = SCHEDULES[kind]
    trainer = Trainer(scaled_input(), output, optimizer=SGD(0.1), schedule=schedule)
    for factor in factors:
        before = polymp.to_numpy(trainer.model.weight)
        assert trainer.step(np.float32([np.nan])).skipped
        assert_close(trainer.step(np.float32([1])).lr, 0.1 * factor)
        assert_close(before - polymp.to_numpy(trainer.model.weight), [0.1 * factor], 1e-6)


@each_engine
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_trainer_weighs_by_tokens(engine, micro_batch_size):
    def loss_fn(model, batch):
        return ops.sum(batch["loss"] * batch["mask"] * model.weight) / ops.sum(batch["mask"])

    batch = {
        "loss": np.float32([[4, 9, 9], [9, 9, 9], [0, 0, 0], [9, 9, 9]]),
        "mask": np.float32([[1, 0, 0], [0, 0, 0], [1, 1, 1], [0, 0, 0]]),
    }
    options = {"engine": engine, "micro_batch_size": micro_batch_size}
    trainer = Trainer(scaled_input(), loss_fn, count_fn=lambda b: b["mask"].sum(), **options)
    assert_close(trainer.evaluate(own_share(batch)).loss, 1)
    result = trainer.step(own_share(batch))
    assert_close([result.loss, result.grad_norm, result.count], [1, 1, 4])
    batch["mask"][2] = 0  # now a whole rank has no tokens
    assert_close(trainer.step(own_share(batch)).grad_norm, 4)
    batch["mask"][0] = 0
    with pytest.raises(polymp.SetupError, match="gives 0"):
        trainer.step(own_share(batch))


@each_engine
@pytest.mark.ranks(1, 2)
def test_trainer_differentiates_only_the_loss_of_a_dict(engine):
    def loss_fn(model, x):
        return {"loss": model(x), "aux_loss": model(x) * 10, "loss_scale": 7}

    trainer = Trainer(scaled_input(), loss_fn, engine=engine, micro_batch_size=1)
    result = trainer.step(own_share({"x": np.float32([1, 2, 3, 6])})["x"])
    assert_close([result.loss, result.grad_norm, result.loss_scale], [3, 3, 1])
    assert_close(result.metrics, {"aux_loss": 30, "loss_scale": 7})


@each_engine
def test_trainer_names_what_is_wrong_with_a_loss(engine):
    for loss_fn, message in (
        (lambda model, x: {"total": model(x), "aux": 1}, r"\['total', 'aux'\]"),
        (lambda model, x: x * model.weight, r"shape \(2,\)"),
        (lambda model, x: 1.5, "is a float"),
        (lambda model, x: ops.mean(x), "does not depend"),
    ):
        with pytest.raises(polymp.SetupError, match=message):
            Trainer(scaled_input(), loss_fn, engine=engine).step(np.float32([1, 2]))


@each_engine
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_trainer_overflow_changes_nothing_but_the_scale(engine, precision):
    def run(poisoned):
        polymp.init(seed=0)
        scaler = polymp.LossScaler(1024) if precision == "fp16" else None
        options = {"precision": precision, "loss_scale": scaler, "engine": engine}
        trainer = Trainer(mlp(), mse, schedule=Schedule(warmup_steps=4), **options)
        trainer.step(own_share(mlp_batch(0)))
        if poisoned:
            before, bad = arrays(trainer.state_dict()), mlp_batch(1)
            bad["y"][-1, 0] = np.inf
            result = trainer.step(own_share(bad))
            assert result.skipped
            assert result.loss_scale == (512 if scaler else 1)
            assert_equal(trainer.state_dict(), before)
        result = trainer.step(own_share(mlp_batch(2)))
        assert not result.skipped
        assert result.lr == 5e-4
        return arrays(trainer.state_dict())

    assert_close(run(poisoned=True), run(poisoned=False), 1e-6)


@each_engine
def test_trainer_fp16_scale_follows_real_overflows(engine):
    """The gradient is 1, so it overflows at a scale of 65536 and not at 32768."""
    scaler = polymp.LossScaler(growth_interval=2)
    trainer = Trainer(scaled_input(), output, precision="fp16", loss_scale=scaler, engine=engine)
    results = [trainer.step(np.float32([1])) for _ in range(5)]
    assert [each.skipped for each in results] == [True, False, False, True, False]
    assert [each.loss_scale for each in results] == [32768, 32768, 65536, 32768, 32768]
    assert results[-1].grad_norm == 1


@each_engine
def test_trainer_fp16_passes_carry_only_their_share_of_the_scale(engine):
    trainer = Trainer(scaled_input(), output, precision="fp16", micro_batch_size=1, engine=engine)
    assert trainer.step(np.float32([1, 1])).grad_norm == 1


@each_engine
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer_gives_up_on_a_loss_that_stays_nan(engine, precision):
    trainer = Trainer(scaled_input(), output, precision=precision, engine=engine)
    scales = [trainer.step(np.float32([np.nan])).loss_scale for _ in range(16)]
    assert scales == [2.0 ** (15 - n) if precision == "fp16" else 1 for n in range(16)]
    with pytest.raises(polymp.NonFiniteError, match="loss itself is not finite"):
        trainer.step(np.float32([np.nan]))
    assert_equal(trainer.state_dict(), {"weight": [1]})


@each_engine
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer_precision_rounds_and_keeps_fp32_masters(engine, precision):
    model = module(lambda self, x: (x * self.weight, self.weight * 3), weight=[1.2345678])
    polymp.register_rule(type(model), role="linear")
    options = {"precision": precision, "loss_scale": False, "engine": engine}
    trainer = Trainer(model, lambda m, x: ops.mean(m(x)[0]), optimizer=SGD(1e-5), **options)
    x, weight = ref.rounded(0.7654321, precision), ref.rounded(1.2345678, precision)
    expected = ref.rounded(x * weight, precision)
    assert_close(trainer.evaluate(np.float32([0.7654321])).loss, expected, 1e-7)
    result = trainer.step(np.float32([0.7654321]))
    assert_close([result.loss, result.grad_norm], [expected, x], 1e-7)
    assert_close(trainer.state_dict(), {"weight": [1.2345678 - 1e-5 * x]}, 1e-7)


@each_engine
@pytest.mark.ranks(1, 2)
def test_trainer_leaves_unused_and_frozen_parameters_alone(engine):
    model = module(
        lambda self, x: ops.mean(x * self.used * self.frozen), used=[1], unused=[1], frozen=[1]
    )
    polymp.backend().autograd.set_requires_grad(model.frozen, False)
    trainer = Trainer(model, output, optimizer=AdamW(0.1, weight_decay=1.0), engine=engine)
    trainer.step(np.float32([1]))
    assert_close(trainer.state_dict(), {"used": [0.8], "unused": [1], "frozen": [1]})


@pytest.mark.ranks(2)
def test_trainer_eager_parameter_used_on_one_rank():
    rank = polymp.current_mesh().rank
    model = module(lambda self, x: ops.mean(x * (self.b if rank else self.a)), a=[1], b=[1])
    trainer = Trainer(model, output, optimizer=SGD(1.0), engine="eager")
    trainer.step(np.float32([2]))
    assert_close(trainer.state_dict(), {"a": [0], "b": [0]})


@each_engine
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("native", [False, True])
def test_trainer_batch_norm_is_per_rank_and_pass(engine, native):
    mesh = polymp.current_mesh()
    model = native_layer("BatchNorm1d", 3) if native else nn.BatchNorm1d(3)
    trainer = Trainer(model, mse, optimizer=SGD(0.0), engine=engine, micro_batch_size=4)
    x, y = normal(mesh.dp_size, 2, 4, 3) + 1, normal(mesh.dp_size, 2, 4, 3, seed=1)
    batch = own_share({"x": x.reshape(-1, 3), "y": y.reshape(-1, 3)})
    assert_close(trainer.step(batch).loss, ((ref.normalize(x, 2) - y) ** 2).mean(), 3e-6)
    trainer.evaluate(batch)
    assert model.training
    state = arrays(trainer.state_dict())
    first, second = x.mean((0, 2))
    assert_close(state.get("running_mean", state.get("_mean")), 0.09 * first + 0.1 * second)
    assert state.get("num_batches_tracked", 2) == 2


@each_engine
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("native", [False, True])
def test_trainer_dropout_masks_differ(engine, native):
    """Each rank and pass reads its own row of each weight, whose change then shows one mask."""
    mesh = polymp.current_mesh()
    rows, width = 2 * mesh.dp_size, 64

    def forward(self, x):
        return ops.mean(self.first(ops.matmul(x, self.a)) + self.second(ops.matmul(x, self.b)))

    def masks(seed):
        polymp.init(seed=seed)
        first, second = (native_layer("Dropout", 0.5) if native else nn.Dropout(0.5) for _ in "ab")
        zeros = np.zeros((rows, width))
        model = module(forward, a=zeros, b=zeros, first=first, second=second)
        trainer = Trainer(model, output, optimizer=SGD(1.0), engine=engine, micro_batch_size=1)
        found, before = [], 0
        for _ in range(2):
            trainer.step(own_share({"x": np.eye(rows)})["x"])
            after = np.stack(list(arrays(trainer.state_dict()).values()))
            found.extend(row.tobytes() for row in (after != before).reshape(-1, width))
            before = after
        assert_close(trainer.evaluate(own_share({"x": np.eye(rows)})["x"]).loss, 2 * after.mean())
        return found

    found = masks(seed=1)
    assert len(set(found)) == len(found)
    assert masks(seed=1) == found
    assert not set(masks(seed=2)) & set(found)


@pytest.mark.ranks(2)
def test_trainer_takes_a_native_model_unchanged():
    model = native_layer(
        "Sequential",
        native_layer("Linear", 5, 7),
        native_layer("Tanh"),
        native_layer("Linear", 7, 3),
    )
    layout = np.transpose if polymp.backend().modules.linear_is_transposed else np.asarray
    start = {name: layout(from_every_rank(value)[0]) for name, value in model.state_dict().items()}
    batches = [mlp_batch(n) for n in range(3)]
    _, expected = ref.train_mlp(start, batches, ref.adamw(), [1e-3] * 3)
    walking.move_(model, "cpu")  # where a plain script leaves it
    trainer = Trainer(model, mse)
    for batch in batches:
        trainer.step(own_share(batch))
    assert_close({name: layout(w) for name, w in arrays(model.state_dict()).items()}, expected)
