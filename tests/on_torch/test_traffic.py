"""What ranks send to each other between hosts, over gloo and on the path that NCCL takes."""

import json
import os
from pathlib import Path

import pytest
import torch

import polymp
from polymp import models
from polymp.conformance.samples import assert_close, module
from polymp.distributed import traffic

HERE = Path(__file__).parent
NCCL_PATH = os.pathsep.join(filter(None, [str(HERE / "nccl_path"), os.environ.get("PYTHONPATH")]))
NEEDED = {"zero": 8, "tp": 40, "sp": 40}  # for a parameter, or an element of the hidden state


@pytest.mark.parametrize(
    ("counter", "path"),
    [("sockets", {}), ("calls", {"PYTHONPATH": NCCL_PATH})],
    ids=["gloo", "nccl"],
)
def test_a_step_sends_what_its_layout_needs_and_its_plan_says(run, counter, path):
    command = "-m", "polymp", "launch", "--nproc", 2, HERE / "traffic.py", counter
    results = json.loads(run(*command, POLYMP_TRANSPORT="native", **path).stdout)
    print(results)
    assert len(results) == 7
    for layout, found in results.items():
        assert found["counted"] <= 1.1 * NEEDED[layout.split()[0].rstrip(",")], layout
        assert found["planned"] == pytest.approx(found["counted"], rel=0.03), layout


def test_the_collectives_on_nccls_path(run):
    selection = "(2ranks or 3ranks) and test_collectives and native"
    environment = {"POLYMP_TRANSPORT": "native", "PYTHONPATH": NCCL_PATH}
    run("-m", "polymp", "conformance", "-k", selection, **environment)


def sends_as_much_when_compiled():
    def outcome(**options):
        polymp.init(seed=0)
        model = models.Llama(models.LlamaConfig(16, 16, 32, 2, 2))
        trainer = polymp.Trainer(model, models.next_token_loss, precision="bf16", zero=3, **options)
        ids = torch.arange(8).reshape(2, 4)
        losses = [trainer.step({"tokens": ids, "targets": ids}).loss for _ in range(2)]
        return losses, trainer.plan()["sent_bytes"]

    (compiled, sent), (eager, needed) = outcome(compile=True), outcome()
    assert compiled == pytest.approx(eager, abs=2e-2)
    assert sent == pytest.approx(needed, rel=0.05)


@pytest.mark.slow
def test_compiled_blocks_gather_in_half_precision_too(on_two_ranks):
    on_two_ranks("test_traffic", "sends_as_much_when_compiled")


def blocks(count):
    pair = (torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 4)) for _ in range(count))
    return torch.nn.Sequential(*pair)


def fetches_one_block_ahead():
    model, calls = blocks(4), []
    for block in model:
        block.register_forward_pre_hook(lambda *_: calls.append(traffic.so_far().calls))
    model[0][0].register_full_backward_pre_hook(lambda *_: calls.append(traffic.so_far().calls))
    trainer = polymp.Trainer(model, lambda model, x: model(x).square().mean(), zero=3)
    for _ in range(2):
        calls.clear()
        trainer.step(torch.ones(2, 4, requires_grad=True))
    # When a block begins, its one call has been made during the block before. By the last layer of
    # the backward pass, all blocks have come again, and all but the last have been sent off.
    assert [each - calls[0] for each in calls] == [0, 2, 3, 4, 4 + 4 + 3]


def test_zero_3_fetches_one_block_ahead_and_sums_during_the_backward_pass(on_two_ranks):
    on_two_ranks("test_traffic", "fetches_one_block_ahead")


def follows_its_plain_loop(habit):
    def forward(self, x, step):
        for number, block in enumerate(self.blocks):
            if not (habit == "skips a block" and number == step % 3):
                x = block(x)
            if habit == "writes through a kept reference" and number == 0:
                kept[id(self)].data.mul_(0.9)
            if habit == "writes in later steps" and number == 0 and step > 1:
                self.blocks[1][0].weight.data.mul_(0.9)
        return x

    def build():
        torch.manual_seed(0)
        model = module(forward, blocks=blocks(3))
        kept[id(model)] = model.blocks[1][0].weight
        if habit == "hooks a gradient":
            kept[id(model)].register_hook(lambda gradient: gradient * 5)
        return model

    kept, x = {}, torch.arange(8.0).reshape(2, 4)
    plain, sgd = build(), polymp.SGD(0.1)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    trainer = polymp.Trainer(
        build(), lambda m, x: m(x, step).square().mean(), optimizer=sgd, zero=3
    )
    for step in range(5):
        optimizer.zero_grad()
        plain(x, step).square().mean().backward()
        optimizer.step()
        trainer.step(x)
    assert_close(trainer.state_dict(), {k: v.numpy() for k, v in plain.state_dict().items()})


@pytest.mark.parametrize(
    "habit",
    [
        "skips a block",
        "writes through a kept reference",
        "writes in later steps",
        "hooks a gradient",
    ],
)
def test_fetching_ahead_and_summing_late_change_nothing(on_two_ranks, habit):
    on_two_ranks("test_traffic", "follows_its_plain_loop", habit=habit)
