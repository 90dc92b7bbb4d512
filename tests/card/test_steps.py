"""Training and generating on one card."""

import copy
import dataclasses
import itertools
import json

import numpy as np
import pytest
import torch
from card_samples import CONFIG, reads_in, tokens
from chat_model import CHATS, write_chat_model, write_lines
from simulated_card import state
from torch._dynamo.utils import counters
from torch.nn import functional

import polymp
from polymp import models, nn, ops
from polymp.conformance.samples import module, normal
from polymp.models.generation import Generator

LR = 0.02
# For the loss and the gradient norm, relative to those of a plain loop in fp32.
TOLERANCES = {"fp32": (2e-6, 1e-5), "bf16": (5e-4, 5e-2), "fp16": (2e-4, 2e-2), "fp8": (5e-3, 0.3)}


def llama_trainer(config=CONFIG, **options):
    polymp.init(seed=0)
    settings = {"optimizer": polymp.SGD(LR), "count_fn": models.count_tokens, "max_grad_norm": 1.0}
    return polymp.Trainer(models.Llama(config), models.next_token_loss, **settings | options)


def check_against_a_plain_loop(results, batches, precision, config=CONFIG):
    polymp.init(seed=0)
    model, expected = models.Llama(config).cuda(), []
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for batch in batches:
        ids, targets = (torch.tensor(batch[key], device="cuda") for key in ("tokens", "targets"))
        loss = functional.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        expected.append([loss.item(), norm.item()])
    found = [[result.loss, result.grad_norm] for result in results]
    gaps = np.abs(np.divide(found, expected) - 1).max(0)
    np.testing.assert_array_less(gaps, TOLERANCES[precision])


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_compiled_step_is_replayed_with_one_wait(precision):
    options = {"fp8": polymp.FP8(window=2)} if precision == "fp8" else {}
    trainer = llama_trainer(precision=precision, compile=True, micro_batch_size=2, **options)
    batches = [tokens(step) for step in range(4)]
    check_against_a_plain_loop(list(map(trainer.step, batches)), batches, precision)
    plan = trainer.plan()
    assert (plan["replayed"], len(plan["compiled"]), plan["emulated"]) == (True, 2, False)
    assert bool(state.calls["_scaled_mm"]) == (precision == "fp8")
    state.calls.clear()
    assert (reads_in(trainer.step, tokens(0)), state.calls["mm"]) == (1, 0)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_an_eager_step_waits_once(precision):
    """In FP8, the history is still filling."""
    trainer = llama_trainer(precision=precision, micro_batch_size=1)
    assert [reads_in(trainer.step, tokens(step)) for step in range(3)] == [1, 1, 1]


def packed(batch):
    rows, length = batch["tokens"].shape
    (keep,) = np.nonzero(batch["targets"].ravel() != -100)
    row = batch["tokens"].ravel(), batch["targets"].ravel()[keep], np.arange(rows) * length, keep
    return dict(zip(["tokens", "targets", "starts", "keep"], (x[None] for x in row), strict=True))


def check_packed_rows(precision, kernel, config=CONFIG):
    batches = [tokens(1, rows, length) for rows, length in [(3, 6), (4, 9), (2, 7)]]
    trainer = llama_trainer(config, precision=precision, compile=True, replay=False)
    results, graphs = [], set()
    for batch in batches:
        results.append(trainer.step(packed(batch)))
        graphs.add(counters["stats"]["unique_graphs"])
    check_against_a_plain_loop(results, batches, precision, config)
    assert (len(trainer.plan()["compiled"]), len(graphs)) == (2, 1)
    state.calls.clear()
    assert reads_in(trainer.step, packed(batches[0])) == 1
    assert state.calls[f"_{kernel}_attention_forward"] == 2
    assert state.calls[f"_{kernel}_attention_backward"] == 2
    return trainer.plan()


@pytest.mark.parametrize(
    ("precision", "kernel"), [("fp32", "efficient"), ("bf16", "flash"), ("fp8", "flash")]
)
def test_packed_rows_take_one_kernel_and_one_program(precision, kernel):
    check_packed_rows(precision, kernel)


def test_the_flash_kernel_takes_a_sliding_window():
    config = dataclasses.replace(CONFIG, model_type="mistral", sliding_window=2)
    check_packed_rows("fp16", "flash", config)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_old_card_emulates_what_it_lacks(old_card, precision):
    assert check_packed_rows(precision, "efficient")["emulated"] == (precision == "bf16")


def test_an_old_card_emulates_fp8(old_card):
    trainer = llama_trainer(precision="fp8")
    check_against_a_plain_loop([trainer.step(tokens(0))], [tokens(0)], "fp8")
    assert trainer.plan()["emulated"]


@pytest.fixture
def attention_calls(monkeypatch):
    """For each call, whether the heads were grouped, and whether cuDNN could be chosen."""
    attend, calls = functional.scaled_dot_product_attention, set()

    def spy(query, key, *args, **options):
        calls.add((query.shape[1] > key.shape[1], torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, key, *args, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", spy)
    return calls


@pytest.mark.parametrize(
    ("dtype", "is_masked", "stays_grouped"),
    [("bf16", False, True), ("bf16", True, False), ("fp32", False, False)],
)
def test_heads_stay_grouped_only_for_flash(attention_calls, dtype, is_masked, stays_grouped):
    query, key = (polymp.tensor(normal(1, heads, 5, 8), dtype) for heads in (4, 2))
    mask = polymp.tensor(normal(5, 5) > 0) if is_masked else None
    assert reads_in(lambda: ops.attention(query, key, key, mask, causal=True, dropout=0.1)) == 0
    assert attention_calls == {(stays_grouped, True)}


def test_an_old_card_gets_equal_heads_which_its_fused_kernel_needs(old_card, attention_calls):
    llama_trainer(precision="fp16").step(tokens(0))
    assert attention_calls == {(False, True)}


def test_generating_keeps_away_from_cudnns_attention(attention_calls):
    generator = Generator(models.Llama(CONFIG).cuda(), "bf16")
    assert len(list(itertools.islice(generator.tokens([1, 2, 3]), 3))) == 3
    assert attention_calls == {(True, False)}


def test_integers_are_multiplied_exactly():
    x, y = np.array([[2**40 + 1, 3]]), np.array([[2**20 + 1], [-1]])
    product = ops.matmul(polymp.tensor(x), polymp.tensor(y))
    assert (product.device.type, product.tolist()) == ("cuda", (x @ y).tolist())


def test_masks_drawn_on_the_host_are_recomputed_and_resumed(tmp_path):
    def forward(self, x):
        return self.inner(x).tanh() * (torch.rand(x.shape) < 0.5).to(x.device)

    def trainer_with(**options):
        torch.manual_seed(0)
        return polymp.Trainer(copy.deepcopy(model), lambda m, x: m(x).square().mean(), **options)

    def norms(trainer):
        return [trainer.step(normal(8, 4)).grad_norm for _ in range(2)]

    model = nn.Sequential(module(forward, inner=nn.Linear(4, 4)))
    plain = trainer_with()
    first = norms(plain)
    plain.save(tmp_path)
    later = norms(plain)
    assert norms(trainer_with(recompute="0")) == first
    resumed = trainer_with()
    resumed.load(tmp_path)
    assert norms(resumed) == later


def test_a_state_without_the_hosts_generator_still_loads():
    """As the checkpoints of 0.2.0 hold it."""
    stored = bytes(torch.cuda.get_rng_state().tolist()).hex()
    expected, runtime = torch.rand(3, device="cuda"), polymp.backend().runtime
    runtime.set_random_state(runtime.decode_random_state(stored))
    assert torch.equal(torch.rand(3, device="cuda"), expected)


def test_the_command_fine_tunes_on_chats_as_it_does_on_a_cpu(run, tmp_path):
    model, data = write_chat_model(tmp_path / "model"), write_lines(tmp_path / "c.jsonl", CHATS)
    flags = "--model", model, "--data", data, "--val-data", data, "--steps", 6, "--batch", 3
    losses, plans = [], []
    for name, own in ("card", ["--precision", "bf16"]), ("host", ["--device", "cpu"]):
        run(
            "-m",
            "polymp",
            "train",
            *flags,
            "--lr",
            1e-2,
            "--eval-every",
            1,
            "--log",
            tmp_path / name,
            *own,
        )
        lines = list(map(json.loads, (tmp_path / name).read_text().splitlines()))
        losses.append([line["val_loss"] for line in lines if "val_loss" in line])
        plans += [line["plan"] for line in lines if "plan" in line]
    assert [plan["compiled"] for plan in plans] == [["model.layers.0"], []]
    assert losses[0] == pytest.approx(losses[1], abs=2e-2)
    assert losses[0][-1] < losses[0][0] - 1
