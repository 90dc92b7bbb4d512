"""Compiled layers against eager ones, when things change between steps or cannot be compiled."""

import copy
import ctypes
import dataclasses
import os
import random
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import polymp
from polymp.engine.compiling import layer as compiled_layer
from polymp.engine.compiling.choice import default_layers
from polymp.native.roles import Roles
from polymp_torch import tracing

SHIFT = 0.0


@dataclasses.dataclass(slots=True)
class Config:
    gain: float = 1.0


class Block(nn.Module):
    def __init__(self, extra=None, number=0):
        super().__init__()
        self.linear, self.number, self.extra = nn.Linear(4, 4), number, extra
        self.config = Config()
        self.offset = torch.zeros(4)

    def forward(self, x, factor=1.0):
        y = self.linear(x) * (self.config.gain * factor) + SHIFT + self.offset
        return self.extra(self, y) if self.extra else y


class Net(nn.Module):
    def __init__(self, extra=None):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(extra, number) for number in range(3))

    def forward(self, x, factor=1.0):
        for block in self.blocks:
            x = block(x, factor=factor)
        return x


def loss_fn(model, batch):
    return model(batch["x"], batch.get("factor", 1.0)).square().mean()


def batch(rows=3, **constants):
    return {"x": np.random.default_rng(rows).standard_normal((rows, 4)), **constants}


def twins(model, compile=True, **options):
    polymp.init()
    options = {"optimizer": polymp.SGD(0.1), **options}
    eager = polymp.Trainer(copy.deepcopy(model), loss_fn, **options)
    return polymp.Trainer(model, loss_fn, compile=compile, **options), eager


def step_alike(trainers, data, tolerance=1e-5):
    losses = []
    for trainer in trainers:
        torch.manual_seed(trainer.steps)
        losses.append(trainer.step(data).loss)
    assert losses[0] == pytest.approx(losses[1], rel=tolerance)
    states = (trainer.state_dict() for trainer in trainers)
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)


def graphs():
    return counters["stats"]["unique_graphs"]


def test_equal_blocks_compile_once_and_skip_their_python():
    before, trainers = graphs(), twins(Net())
    step_alike(trainers, batch())
    assert graphs() - before == 2  # the first block's input needs no gradient
    assert trainers[0].plan()["compiled"] == ["blocks.0", "blocks.1", "blocks.2"]
    with torch.profiler.profile() as profile:
        trainers[0].step(batch())
    names = [event.name for event in profile.events()]
    assert names.count("CompiledFunction") == names.count("CompiledFunctionBackward") == 3
    assert "aten::linear" not in names
    assert not any("forward" in vars(each) for each in trainers[0].model.modules())


@pytest.mark.usefixtures("without_kernels")
def test_blocks_that_differ_in_a_number_that_they_read_do_not_share():
    before = graphs()
    step_alike(twins(Net(lambda self, y: y * (1 + 1e-4 * (self.number == 2)))), batch())
    assert graphs() - before == 3


@pytest.mark.usefixtures("without_kernels")
def test_a_change_between_steps_takes_effect(monkeypatch):
    trainers = twins(Net(lambda self, y: y * 2 if self.training else y))

    def change(edit):
        for trainer in trainers:
            edit(trainer.model.blocks[1])
        step_alike(trainers, batch())

    step_alike(trainers, batch())
    before = graphs()
    change(lambda block: block.linear.weight.data.mul_(0.5))
    change(lambda block: setattr(block.linear.bias, "data", torch.ones(4)))
    change(lambda block: setattr(block, "offset", torch.ones(4)))
    assert graphs() == before
    change(lambda block: block.eval())
    change(lambda block: block.train())
    change(lambda block: setattr(block.config, "gain", 0.5))
    change(lambda block: setattr(block.config, "gain", 1.0))
    step_alike(trainers, batch(factor=0.5))
    step_alike(trainers, batch(rows=5))
    assert trainers[0].evaluate(batch()).loss == pytest.approx(trainers[1].evaluate(batch()).loss)
    change(lambda block: monkeypatch.setitem(globals(), "SHIFT", 1.0))


@pytest.mark.usefixtures("without_kernels")
def test_an_environment_variable_is_watched(monkeypatch):
    trainers = twins(Net(lambda self, y: y * float(os.getenv("GAIN", "1"))), compile="blocks.2")
    step_alike(trainers, batch())
    monkeypatch.setenv("GAIN", "2")
    step_alike(trainers, batch())
    assert trainers[0].plan()["compiled"] == ["blocks.2"]


def test_a_block_that_reads_the_clock_is_refused():
    trainer, _ = twins(Net(lambda self, y: y * (time.time() > 0)))
    with pytest.raises(polymp.SetupError, match="it uses time"):
        trainer.step(batch())


def test_a_weight_that_feeds_only_an_unused_output_does_not_decay():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.pair = nn.Linear(4, 4), Block(lambda block, y: (y, block.side(y)))
            self.pair.side = nn.Linear(4, 2)

        def forward(self, x, factor):
            main, side = self.pair(self.stem(x))
            return main if factor == 1 else side

    trainers = twins(TwoHeads(), compile="pair", optimizer=polymp.AdamW(0.1, weight_decay=0.5))
    side = trainers[0].model.pair.side.weight
    for factor in 1, 2, 1:
        before = side.clone()
        step_alike(trainers, batch(factor=factor))
        assert side.equal(before) == (factor == 1)


@pytest.mark.usefixtures("without_kernels")
def test_a_weight_that_feeds_only_a_changed_input_gets_its_gradient():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.hidden = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x, total):
            total += self.hidden(x)
            return self.first(x), self.second(x)

    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.pair = nn.Linear(4, 4), Pair()

        def forward(self, x, factor):
            return self.pair(x, total := self.stem(x))[0] + total

    step_alike(twins(Summing(), compile="pair"), batch())


@pytest.mark.usefixtures("without_kernels")
def test_a_change_that_no_snapshot_sees_is_found_by_the_eighth_step():
    gain = ctypes.c_float(1)
    trainers = twins(Net(lambda self, y: y * gain.value), compile="blocks.2")
    for _ in range(7):
        step_alike(trainers, batch())
    gain.value = 2
    step_alike(trainers, batch())
    before = graphs()
    for _ in range(8):
        step_alike(trainers, batch())
    assert graphs() == before
    assert trainers[0].plan()["compiled"] == ["blocks.2"]


def test_dropout_draws_the_eager_masks_and_batch_norm_advances_once():
    model = Net(lambda self, y: self.norm(nn.functional.dropout(y.relu_(), 0.3)))
    for block in model.blocks:
        block.norm = polymp.nn.BatchNorm1d(4) if block.number else nn.BatchNorm1d(4)
    trainers = twins(model, recompute=Block)
    for _ in range(2):
        step_alike(trainers, batch(rows=8), tolerance=1e-4)
    assert [block.norm.num_batches_tracked for block in model.blocks] == [2, 2, 2]


@pytest.mark.parametrize("emulate", [True, False])
def test_half_precision_still_rounds_and_an_overflow_is_skipped(emulate):
    model = Net()
    exact = loss_fn(model, {"x": torch.tensor(batch()["x"]).float()}).item()
    trainers = twins(model, precision="fp16", emulate=emulate, loss_scale=polymp.LossScaler(64))
    compiled, eager = (trainer.step(batch()).loss for trainer in trainers)
    assert abs(compiled - eager) < abs(exact - eager) / 10
    before = trainers[0].state_dict()
    assert trainers[0].step({"x": batch()["x"] * 2e4}).skipped
    torch.testing.assert_close(trainers[0].state_dict(), before, rtol=0, atol=0)


def count_calls(self, y):
    self.number += 1
    return y * self.number


def keep_output(self, y):
    self.last = y
    return y


def watch_gradient(self, y):
    y.register_hook(lambda gradient: SEEN.append(1))
    return y


OUTSIDE, SEEN = torch.ones(4), []
UNCOMPILABLE = {
    "reads a tensor's values": lambda self, y: y * 2 if y.sum() > 0 else y,
    "changes self.number": count_calls,
    "changes self.last": keep_output,
    "changes SEEN": watch_gradient,
    "checkpointing of its own": lambda self, y: checkpoint(torch.tanh, y, use_reentrant=False),
    "use recompute=": lambda self, y: checkpoint(torch.tanh, y, use_reentrant=True),
    "changes a random generator": lambda self, y: y * random.random(),
    "neither an argument nor an attribute": lambda self, y: y * OUTSIDE,
    "output is off by": lambda self, y: y * (1.1 if tracing.is_tracing() else 1),
    "gradient is off by": lambda self, y: y.detach() * 0.5 + y * 0.5 if tracing.is_tracing() else y,
}


@pytest.mark.parametrize("reason", UNCOMPILABLE)
def test_what_cannot_be_compiled_is_refused_or_runs_eagerly(reason, monkeypatch):
    refusing, _ = twins(Net(UNCOMPILABLE[reason]))
    before = refusing.state_dict()
    with pytest.raises(polymp.SetupError, match=f"blocks.0 cannot be compiled: .*{reason}"):
        refusing.step(batch())
    torch.testing.assert_close(refusing.state_dict(), before, rtol=0, atol=0)

    spec = polymp.backend().spec  # "auto" compiles where the table says what it says for a card
    on_a_card = spec.capabilities("cpu") | {"compile": spec.capabilities("cuda")["compile"]}
    monkeypatch.setitem(vars(spec), "capabilities", lambda _: on_a_card)
    trainers, losses = twins(Net(UNCOMPILABLE[reason]), compile="auto"), []
    with warnings.catch_warnings(record=True) as notices:
        for trainer in trainers:
            random.seed(0)
            losses.append([trainer.step(batch()).loss for _ in range(2)])
    assert losses[0] == losses[1]
    assert sum("runs eagerly" in str(notice.message) for notice in notices) == 1
    assert trainers[0].plan()["compiled"] == []


def test_a_hook_that_comes_later_runs_in_every_step():
    trainers, seen = twins(Net()), []
    step_alike(trainers, batch())
    trainers[0].model.blocks[1].linear.register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(
        UserWarning, match="blocks.1 cannot be compiled: its layer linear has a hook"
    ):
        step_alike(trainers, batch())
    step_alike(trainers, batch())
    assert len(seen) == 2


def test_a_global_hook_takes_effect():
    trainers = twins(Net())
    step_alike(trainers, batch())
    hook = nn.modules.module.register_module_forward_hook(lambda _, __, output: output * 1.1)
    with hook, pytest.warns(UserWarning, match="has a hook"):
        step_alike(trainers, batch())


def test_an_evaluation_that_cannot_be_compiled_leaves_training_compiled():
    trainer, _ = twins(Net(lambda self, y: y if self.training else y * y.sum().item()))
    trainer.step(batch())
    with pytest.warns(UserWarning, match="runs eagerly"):
        trainer.evaluate(batch())
    before = graphs()
    trainer.step(batch(rows=5))
    assert graphs() > before


def test_values_that_keep_changing_end_in_eager_calls_and_one_notice(monkeypatch):
    monkeypatch.setattr(compiled_layer, "TRACES_A_LAYER", 1)
    trainers = twins(Net())
    with warnings.catch_warnings(record=True) as notices:
        for factor in 1.0, 0.9, 0.8, 1.0:
            step_alike(trainers, batch(factor=factor))
    assert sum("runs eagerly" in str(notice.message) for notice in notices) == 1


def test_wrong_choices_are_refused():
    for choice, options, message in [
        ("blocks", {}, "is a container"),
        ("yes", {}, "matches no layer"),
        (Block, {"recompute": "linear"}, "contains blocks.0.linear, which is recomputed"),
        (True, {"replay": True}, "needs a card"),
        (None, {}, 'must be a bool, "auto" or layers'),
    ]:
        with pytest.raises(polymp.SetupError, match=message):
            polymp.Trainer(Net(), loss_fn, compile=choice, **options)


def test_the_blocks_that_true_means():
    def stage():
        return nn.Sequential(Block(), Block())

    staged, plain = nn.Sequential(stage(), stage()), nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    assert list(default_layers(Roles(staged), {}, True)) == ["0.0", "0.1", "1.0", "1.1"]
    assert list(default_layers(Roles(plain), {}, True)) == [""]
    assert list(default_layers(Roles(plain), {}, False)) == ["0"]
    assert (
        next(iter(default_layers(Roles(staged), {"": staged[0][0].linear}, True))) == "0.0.linear"
    )


def test_same_dropout_refuses_compiling():
    with pytest.raises(polymp.SetupError, match="Leave compile= out"):
        polymp.Trainer(
            torch.nn.Linear(2, 2), lambda m, x: m(x).sum(), compile=True, same_dropout=True
        )
