"""The replayed step without a card.

A CUDA graph repeats recorded kernels on the same memory, and runs no Python. `Tape` does the same
with PyTorch's CPU operators, so whatever a step wrongly leaves to Python is frozen here too.
"""

import contextlib
import copy
import dataclasses
import functools
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import polymp
from polymp import models, nn, ops
from polymp.distributed import mesh
from polymp_torch.compiler import TorchCompiler

CONFIG = models.LlamaConfig(31, 16, 16, 2, 2, tie_word_embeddings=True)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("The step waits for the device.")
        result = operator(*args, **kwargs or {})
        # Aliases, since a graph knows addresses and not which tensor object has them now.
        alias = torch.utils._pytree.tree_map_only
        self.calls.append((operator, *alias(torch.Tensor, torch.detach, (args, kwargs, result))))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, args, kwargs, recorded in self.calls:
            result = operator(*args, **kwargs or {})
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def card_capabilities(monkeypatch):
    spec = polymp.backend().spec
    table = spec.capabilities("cpu") | {"replay": spec.capabilities("cuda")["replay"]}
    monkeypatch.setitem(vars(spec), "capabilities", lambda _: table)


@pytest.fixture
def tapes(monkeypatch, card_capabilities):
    made = []

    def capture(self, step):
        step()
        with Tape() as tape:
            result = step()
        made.append(tape)
        return lambda: tape.replay() or result

    monkeypatch.setattr(TorchCompiler, "capture", capture)
    return made


def tokens(seed, rows=4, length=6):
    ids = np.random.default_rng(seed).integers(0, CONFIG.vocab_size, (rows, length + 1))
    targets = ids[:, 1:].copy()
    targets[0, : seed % length] = -100
    return {"tokens": ids[:, :-1], "targets": targets}


def twins(build=lambda: models.Llama(CONFIG), loss_fn=models.next_token_loss, **options):
    polymp.init()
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
def test_the_batch_the_rate_the_count_and_clipping_follow_each_step(tapes, optimizer):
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
    assert [tape.replays for tape in tapes] == [6]  # the first is the check
    assert [trainer.plan()["replayed"] for trainer in trainers] == [True, False]


@pytest.mark.parametrize("optimizer", [polymp.AdamW(eps=1e-3), polymp.SGD(momentum=0.9)], ids=str)
def test_an_overflow_is_skipped_until_the_scale_fits(tapes, optimizer):
    trainers = twins(optimizer=optimizer, precision="fp16", loss_scale=polymp.LossScaler(2.0**21))
    skipped = [step_alike(trainers, tokens(step), 1e-3)["skipped"] for step in range(9)]
    assert (skipped[0], skipped[-1], len(tapes)) == (True, False, 1)


def test_each_group_follows_a_schedule_function(tapes):
    groups = [polymp.ParameterGroup("*norm.weight", lr=0.1, weight_decay=0.5)]
    optimizer = polymp.AdamW(1e-2, eps=1e-3, groups=groups)
    trainers = twins(optimizer=optimizer, schedule=lambda updates: updates % 3)
    for step in range(5):
        step_alike(trainers, tokens(step))
    assert [tape.replays for tape in tapes] == [6]


def native_twins(kind, **options):
    """Two trainers whose optimizers have taken a step by themselves, and those optimizers."""
    polymp.init()
    first, trainers, optimizers = models.Llama(CONFIG), [], []
    for model, replay in ((copy.deepcopy(first), True), (first, False)):
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
        optimizers.append(optimizer := kind(groups, lr=1e-2, eps=1e-3, **options))
        models.next_token_loss(model, {k: torch.tensor(v) for k, v in tokens(9).items()}).backward()
        optimizer.step()
        trainers.append(
            polymp.Trainer(model, models.next_token_loss, optimizer=optimizer, replay=replay)
        )
    return trainers, optimizers


def test_a_native_optimizers_state_rates_and_betas_are_followed(tapes):
    trainers, optimizers = native_twins(torch.optim.AdamW)
    for step in range(5):
        for optimizer in optimizers:
            optimizer.param_groups[step % 2]["lr"] *= 2
            optimizer.param_groups[0]["betas"] = (0.9 if step < 3 else 0.5, 0.999)
        step_alike(trainers, tokens(step))
    assert [tape.replays for tape in tapes] == [4, 3]


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (torch.optim.AdamW, {"amsgrad": True}, "AdamW runs in Python, since it has amsgrad"),
        (torch.optim.Adam, {"weight_decay": 0.1}, "adds a penalty"),
    ],
)
def test_an_optimizer_that_needs_python_is_not_replayed(tapes, kind, options, reason):
    trainers, _ = native_twins(kind, **options)
    with pytest.raises(polymp.SetupError, match=reason):
        trainers[0].step(tokens(0))


def test_an_id_out_of_range_changes_nothing(tapes):
    trainers = twins(optimizer=polymp.SGD(0.1))
    step_alike(trainers, tokens(0))
    with pytest.raises(polymp.SetupError, match="id is 31"):
        trainers[0].step({**tokens(1), "tokens": np.full((4, 6), 31)})
    step_alike(trainers, tokens(2))


def test_new_weights_modes_and_checkpoints_take_effect(tapes, tmp_path):
    config = dataclasses.replace(CONFIG, attention_dropout=0.3)
    trainers = twins(lambda: models.Llama(config), optimizer=polymp.AdamW(1e-2, eps=1e-3))

    def change(edit):
        before = len(tapes)
        for trainer in trainers:
            edit(trainer)
        step_alike(trainers, tokens(trainers[0].steps))
        return len(tapes) - before

    assert change(lambda trainer: None) == 1
    trainers[0].save(tmp_path)
    assert change(lambda trainer: trainer.model.model.norm.weight.data.mul_(2)) == 0
    assert change(lambda trainer: trainer.evaluate(tokens(0))) == 0
    assert change(lambda t: setattr(t.model.model.norm.weight, "data", torch.ones(16))) == 1
    assert change(lambda trainer: trainer.model.eval()) == 1
    assert change(lambda trainer: trainer.load(tmp_path)) == 1
    assert change(lambda trainer: trainer.model.model.norm.weight.requires_grad_(False)) == 1
    assert change(lambda t: t.model.lm_head.weight.register_hook(torch.zeros_like)) == 1


def test_an_odd_shape_runs_eagerly_with_one_notice_and_a_lasting_one_is_captured(tapes):
    trainers, captures = twins(optimizer=polymp.AdamW(1e-2, eps=1e-3)), []
    with warnings.catch_warnings(record=True) as notices:
        for step, rows in enumerate([4, 2, 4, 2, 2, 2]):
            step_alike(trainers, tokens(step, rows))
            captures.append(len(tapes))
    assert captures == [1, 1, 1, 1, 2, 2]
    assert sum("another shape" in str(notice.message) for notice in notices) == 1


def test_a_stale_capture_is_freed_before_the_next_one(card_capabilities, monkeypatch):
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


def test_fp8_scales_follow_the_eager_run(tapes):
    trainers = twins(optimizer=polymp.SGD(0.0), precision="fp8", fp8=polymp.FP8(window=2))
    for step in range(4):
        step_alike(trainers, tokens(step))
    np.testing.assert_equal(*(trainer.scaling_state.state_dict() for trainer in trainers))
    assert len(tapes) == 2  # the second reads the scales from the full history


def test_a_users_own_step_keeps_its_buffers_metrics_and_python_values(tapes):
    settings = {"gain": 1.0}

    def loss_fn(model, x):
        y = model(x)
        return {"loss": ops.mse_loss(y, x) * settings["gain"], "size": ops.mean(ops.abs(y))}

    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    trainers = twins(build, loss_fn, optimizer=polymp.SGD(0.1))
    for step, settings["gain"] in enumerate([1.0, 1.0, 2.0, torch.tensor(3.0), torch.tensor(4.0)]):
        step_alike(trainers, np.random.default_rng(step).standard_normal((5, 3)))
    assert len(tapes) == 4


def test_a_step_that_cannot_be_replayed_is_refused(tapes):
    calls = iter(range(1, 99))
    for loss_fn, reason in [
        (lambda model, x: ops.mean(model(x)) * x.sum().item(), "waits for the device"),
        (lambda model, x: ops.mean(model(x)) * next(calls), "for the eager"),
    ]:
        trainer, eager = twins(lambda: nn.Linear(3, 3), loss_fn)
        with pytest.raises(polymp.SetupError, match=f"cannot be replayed: .*{reason}"):
            trainer.step(np.ones((2, 3)))
        torch.testing.assert_close(trainer.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_recomputation_with_dropout_is_not_replayed(tapes):
    config = dataclasses.replace(CONFIG, attention_dropout=0.3)
    trainer, _ = twins(lambda: models.Llama(config), recompute=True)
    with pytest.raises(polymp.SetupError, match="recomputation with dropout"):
        trainer.step(tokens(0))


@pytest.fixture
def on_meta(monkeypatch, card_capabilities):
    """Any read of a value raises on the meta device, and so does a stray CPU tensor.

    Only polymp's own `to_numpy` is let through, counted, with zeros. Returns each capture's count.
    """
    monkeypatch.setattr(mesh, "_mesh", dataclasses.replace(polymp.init(), device="meta"))
    reads, by_capture = [], []

    def to_numpy(tensor):
        reads.append(tensor)
        return torch.zeros(tensor.shape, dtype=tensor.dtype).numpy()

    def capture(self, step):
        before = len(reads)
        result = step()
        by_capture.append(len(reads) - before)
        return lambda: result

    # Inductor generates no code for this device, so the traced operators run as they are.
    traced_only = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: traced_only(function))
    monkeypatch.setattr(polymp.backend().tensors, "to_numpy", to_numpy)
    monkeypatch.setattr(TorchCompiler, "capture", capture)
    monkeypatch.setattr(polymp.backend(), "has_kernels", lambda *_: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    kernels = torch.library.Library("aten", "IMPL")  # it lasts as long as this object
    kernels.impl("_fused_adamw_.tensor_lr", lambda *_, **__: None, "Meta")
    yield by_capture
    del kernels


def meta_trainer(loss_fn=models.next_token_loss, **options):
    # The meta device has no autocast.
    settings = {"micro_batch_size": 2, "max_grad_norm": 1.0, "precision": "fp16", "emulate": True}
    return polymp.Trainer(models.Llama(CONFIG), loss_fn, **settings | options)


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_the_compiled_step_that_is_replayed_never_waits_for_the_device(on_meta, precision):
    recipe = polymp.FP8(layers="up_proj") if precision == "fp8" else None
    trainer = meta_trainer(compile=True, precision=precision, fp8=recipe)
    trainer.step(tokens(0))
    assert (trainer.plan()["replayed"], len(trainer.plan()["compiled"])) == (True, 2)
    assert on_meta == [0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.filterwarnings("ignore:A batch has another shape")
def test_packed_rows_are_compiled_and_replayed_without_a_wait(on_meta, monkeypatch, dtype):
    # In place of autocast, so that each dtype's variable-length kernel is traced.
    attend = ops.packed_attention
    monkeypatch.setattr(
        ops,
        "packed_attention",
        lambda *given, **options: attend(
            *(x.to(getattr(torch, dtype)) for x in given[:3]), given[3], **options
        ).float(),
    )
    trainer, graphs = meta_trainer(compile=True, precision="fp32", emulate=None), set()
    for length in 6, 9, 9:  # a length that comes twice is captured
        places = np.tile(np.arange(length - 3), (4, 1))
        trainer.step(tokens(0, 4, length) | {"starts": places, "keep": places, "targets": places})
        graphs.add(counters["stats"]["unique_graphs"])
    assert (trainer.plan()["replayed"], len(trainer.plan()["compiled"])) == (True, 2)
    assert (on_meta, len(graphs)) == ([0, 0], 1)


def test_only_polymps_own_python_is_skipped_unasked(on_meta):
    def replays(trainer):
        trainer.step(tokens(0))
        return trainer.plan()["replayed"]

    small = {"compile": "input_layernorm"}
    assert not replays(meta_trainer(lambda *given: models.next_token_loss(*given), **small))
    assert not replays(meta_trainer(compile="auto"))
    trainer = meta_trainer(**small)
    assert replays(trainer)
    trainer.model.model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="new hook"):
        assert not replays(trainer)
