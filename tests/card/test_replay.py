"""The replayed step against the eager one. Whatever it wrongly leaves to Python is frozen."""

import copy
import dataclasses
import functools
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from card_samples import CONFIG, reads_in, tokens
from simulated_card.cuda_api import Graph

import polymp
from polymp import models, nn, ops
from polymp_torch.compiler import TorchCompiler


@pytest.fixture
def graphs(monkeypatch):
    made = []

    def new_graph():
        made.append(Graph())
        return made[-1]

    monkeypatch.setattr(torch.cuda, "CUDAGraph", new_graph)
    return made


def twins(build=lambda: models.Llama(CONFIG), loss_fn=models.next_token_loss, **options):
    model = build()
    return [
        polymp.Trainer(copy.deepcopy(model), loss_fn, replay=replay, **copy.deepcopy(options))
        for replay in (True, False)
    ]


def step_alike(trainers, batch, tolerance=1e-5):
    results = []
    for trainer in trainers:
        torch.manual_seed(trainer.steps)
        results.append(dataclasses.asdict(trainer.step(batch)))
    assert results[0].pop("metrics") == pytest.approx(results[1].pop("metrics"))
    assert results[0] == pytest.approx(results[1], rel=tolerance, nan_ok=True)
    states = (trainer.state_dict() for trainer in trainers)
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)
    return results[0]


@pytest.mark.parametrize(
    "optimizer",
    [polymp.AdamW(1e-2, eps=1e-3, no_decay="*norm.weight"), polymp.SGD(0.1, momentum=0.9)],
    ids=["AdamW", "SGD"],
)
def test_the_batch_the_rate_the_count_and_clipping_follow_each_step(graphs, optimizer):
    trainers = twins(
        optimizer=optimizer,
        schedule=polymp.Schedule(warmup_steps=5),
        max_grad_norm=0.5,
        micro_batch_size=3,
        count_fn=models.count_tokens,
        recompute=True,
    )
    results = [step_alike(trainers, tokens(step)) for step in range(5)]
    assert min(result["grad_norm"] for result in results) > 0.5
    assert [graph.replays for graph in graphs] == [6]  # the first is the check
    assert [trainer.plan()["replayed"] for trainer in trainers] == [True, False]


@pytest.mark.parametrize("optimizer", [polymp.AdamW(eps=1e-3), polymp.SGD(momentum=0.9)], ids=str)
def test_an_overflow_is_skipped_until_the_scale_fits(graphs, optimizer):
    trainers = twins(optimizer=optimizer, precision="fp16", loss_scale=polymp.LossScaler(2.0**21))
    skipped = [step_alike(trainers, tokens(step), 1e-3)["skipped"] for step in range(9)]
    assert (skipped[0], skipped[-1], len(graphs)) == (True, False, 1)


def test_each_group_follows_a_schedule_function(graphs):
    groups = [polymp.ParameterGroup("*norm.weight", lr=0.1, weight_decay=0.5)]
    optimizer = polymp.AdamW(1e-2, eps=1e-3, groups=groups)
    trainers = twins(optimizer=optimizer, schedule=lambda updates: updates % 3)
    for step in range(5):
        step_alike(trainers, tokens(step))
    assert [graph.replays for graph in graphs] == [6]


def native_twins(kind, **options):
    """Two trainers whose optimizers have taken a step by themselves, and those optimizers."""
    first, trainers, optimizers = models.Llama(CONFIG).cuda(), [], []
    for model, replay in ((copy.deepcopy(first), True), (first, False)):
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
        optimizers.append(optimizer := kind(groups, lr=1e-2, eps=1e-3, **options))
        models.next_token_loss(
            model, {k: polymp.tensor(v) for k, v in tokens(9).items()}
        ).backward()
        optimizer.step()
        trainers.append(
            polymp.Trainer(model, models.next_token_loss, optimizer=optimizer, replay=replay)
        )
    return trainers, optimizers


def test_a_native_optimizers_state_rates_and_betas_are_followed(graphs):
    trainers, optimizers = native_twins(torch.optim.AdamW)
    for step in range(5):
        for optimizer in optimizers:
            optimizer.param_groups[step % 2]["lr"] *= 2
            optimizer.param_groups[0]["betas"] = (0.9 if step < 3 else 0.5, 0.999)
        step_alike(trainers, tokens(step))
    assert [graph.replays for graph in graphs] == [4, 3]


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (torch.optim.AdamW, {"amsgrad": True}, "AdamW runs in Python, since it has amsgrad"),
        (torch.optim.Adam, {"weight_decay": 0.1}, "adds a penalty"),
    ],
)
def test_an_optimizer_that_needs_python_is_not_replayed(kind, options, reason):
    trainers, _ = native_twins(kind, **options)
    with pytest.raises(polymp.SetupError, match=reason):
        trainers[0].step(tokens(0))


def test_an_id_out_of_range_changes_nothing():
    trainers = twins(optimizer=polymp.SGD(0.1))
    step_alike(trainers, tokens(0))
    with pytest.raises(polymp.SetupError, match="id is 31"):
        trainers[0].step({**tokens(1), "tokens": np.full((4, 6), 31)})
    step_alike(trainers, tokens(2))


def test_new_weights_modes_and_checkpoints_take_effect(graphs, tmp_path):
    config = dataclasses.replace(CONFIG, attention_dropout=0.3)
    trainers = twins(lambda: models.Llama(config), optimizer=polymp.AdamW(1e-2, eps=1e-3))

    def change(edit):
        before = len(graphs)
        for trainer in trainers:
            edit(trainer)
        step_alike(trainers, tokens(trainers[0].steps))
        return len(graphs) - before

    assert change(lambda trainer: None) == 1
    trainers[0].save(tmp_path)
    assert change(lambda trainer: trainer.model.model.norm.weight.data.mul_(2)) == 0
    assert change(lambda trainer: trainer.evaluate(tokens(0))) == 0
    assert change(lambda t: setattr(t.model.model.norm.weight, "data", ops.ones([16]))) == 1
    assert change(lambda trainer: trainer.model.eval()) == 1
    assert change(lambda trainer: trainer.load(tmp_path)) == 1
    assert change(lambda trainer: trainer.model.model.norm.weight.requires_grad_(False)) == 1
    assert change(lambda t: t.model.lm_head.weight.register_hook(torch.zeros_like)) == 1


def test_an_odd_shape_runs_eagerly_with_one_notice_and_a_lasting_one_is_captured(graphs):
    trainers, captures = twins(optimizer=polymp.AdamW(1e-2, eps=1e-3)), []
    with warnings.catch_warnings(record=True) as notices:
        for step, rows in enumerate([4, 2, 4, 2, 2, 2]):
            step_alike(trainers, tokens(step, rows))
            captures.append(len(graphs))
    assert captures == [1, 1, 1, 1, 2, 2]
    assert sum("another shape" in str(notice.message) for notice in notices) == 1


def test_a_stale_capture_is_freed_before_the_next_one(monkeypatch):
    captures, alive = [], []

    def capture(self, step):
        gc.collect()
        alive.append(sum(each() is not None for each in captures))
        captures.append(weakref.ref(replay := functools.partial(step)))
        return replay

    monkeypatch.setattr(TorchCompiler, "capture", capture)
    trainer, _ = twins()
    for training in True, False, True:
        trainer.model.train(training)
        trainer.step(tokens(0))
    assert alive == [0, 0, 0]


def test_fp8_scales_follow_the_eager_run(graphs):
    trainers = twins(optimizer=polymp.SGD(0.0), precision="fp8", fp8=polymp.FP8(window=2))
    for step in range(4):
        step_alike(trainers, tokens(step))
    np.testing.assert_equal(*(trainer.scaling_state.state_dict() for trainer in trainers))
    assert len(graphs) == 2  # the second reads the scales from the full history


def test_a_users_own_step_keeps_its_buffers_metrics_and_python_values(graphs):
    settings = {"gain": 1.0}

    def loss_fn(model, x):
        y = model(x)
        return {"loss": ops.mse_loss(y, x) * settings["gain"], "size": ops.mean(ops.abs(y))}

    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    trainers = twins(build, loss_fn, optimizer=polymp.SGD(0.1))
    for step, settings["gain"] in enumerate([1.0, 1.0, 2.0, torch.tensor(3.0), torch.tensor(4.0)]):
        step_alike(trainers, np.random.default_rng(step).standard_normal((5, 3)))
    assert len(graphs) == 4


def test_a_step_that_cannot_be_replayed_is_refused():
    calls = iter(range(1, 99))
    for loss_fn, reason in [
        (lambda model, x: ops.mean(model(x)) * x.sum().item(), "synchronizing CUDA operation"),
        (lambda model, x: ops.mean(model(x)) * next(calls), "for the eager"),
    ]:
        trainer, eager = twins(lambda: nn.Linear(3, 3), loss_fn)
        with pytest.raises(polymp.SetupError, match=f"cannot be replayed: .*{reason}"):
            trainer.step(np.ones((2, 3)))
        torch.testing.assert_close(trainer.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_recomputation_with_dropout_is_not_replayed():
    config = dataclasses.replace(CONFIG, attention_dropout=0.3)
    trainer, _ = twins(lambda: models.Llama(config), recompute=True)
    with pytest.raises(polymp.SetupError, match="recomputation with dropout"):
        trainer.step(tokens(0))


def test_a_tensor_made_from_the_host_is_named_as_the_cause():
    def loss_fn(model, x):
        return ops.mean(model(x)) * polymp.tensor(2.0)

    trainer, _ = twins(lambda: nn.Linear(3, 3), loss_fn)
    with pytest.raises(polymp.SetupError, match="cannot be replayed: Cannot copy between CPU and"):
        trainer.step(np.ones((2, 3)))


def failing_in_a_capture(fail):
    def loss_fn(model, x):
        if torch.cuda.is_current_stream_capturing():
            fail()
        return ops.mean(model(x))

    return twins(lambda: nn.Linear(3, 3), loss_fn)[0]


def test_a_failed_capture_names_its_cause():
    def run_out_of_memory():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(polymp.SetupError, match=r"replayed: CUDA out of memory\. Leave"):
        failing_in_a_capture(run_out_of_memory).step(np.ones((2, 3)))
    with pytest.raises(polymp.PolympError, match=r"not capture the step: .*stream is capturing"):
        failing_in_a_capture(torch.cuda.synchronize).step(np.ones((2, 3)))


def test_a_recomputed_embedding_is_checked_without_a_wait():
    def build():
        return nn.Sequential(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3)))

    trainers = twins(build, lambda model, ids: ops.mean(model(ids)), recompute="0")
    step_alike(trainers, np.arange(4))
    assert trainers[0].plan()["replayed"]
    assert [reads_in(trainer.step, np.arange(4)) for trainer in trainers] == [1, 1]


def test_only_polymps_own_python_is_skipped_unasked():
    def trainer_with(loss_fn=models.next_token_loss, compile="input_layernorm"):
        return polymp.Trainer(models.Llama(CONFIG), loss_fn, compile=compile)

    def replays(trainer):
        trainer.step(tokens(0))
        return trainer.plan()["replayed"]

    assert not replays(trainer_with(lambda *given: models.next_token_loss(*given)))
    assert not replays(trainer_with(compile="auto"))
    trainer = trainer_with()
    assert replays(trainer)
    trainer.model.model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="new hook"):
        assert not replays(trainer)
