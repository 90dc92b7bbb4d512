"""Recomputation of layers whose Python has effects of its own."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import polymp
from polymp import SGD, Trainer, nn, ops
from polymp.conformance.samples import assert_close


class Block(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.linear, self.draw = nn.Linear(3, 3), draw
        self.calls, vars(self)["ticks"] = 0, ops.zeros([1])

    def forward(self, x, cache):
        cache.calls += 1
        self.calls += 1
        self.ticks.add_(ops.ones([1]))
        x = x * self.calls * ops.sum(self.ticks)
        cache.layers["values"].append(ops.tanh(self.linear(x) * self.draw()))
        return ops.tanh(sum(cache.layers["values"]) * float(cache.calls))


def draw_from_python_and_numpy():
    return random.random() + np.random.random()  # noqa: NPY002


@pytest.mark.parametrize("draws", [False, True], ids=["a cache", "global generators too"])
def test_trainer_recompute_repeats_a_layer_with_side_effects(draws):
    def train(recompute):
        polymp.init(seed=0)
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        draw = draw_from_python_and_numpy if draws else lambda: 1.0
        caches = []

        def loss_fn(blocks, x):
            caches.append(SimpleNamespace(calls=0, layers={"values": []}))
            for block in blocks:
                x = block(x, cache=caches[-1])
            return ops.mean(x)

        blocks = nn.ModuleList([Block(draw), Block(draw)])
        trainer = Trainer(blocks, loss_fn, optimizer=SGD(1.0), recompute=recompute, engine="eager")
        for _ in range(2):
            trainer.step(np.eye(3))
        assert [(each.calls, len(each.layers["values"])) for each in caches] == [(2, 2)] * 2
        assert [(each.calls, polymp.to_numpy(each.ticks).item()) for each in blocks] == [(2, 2)] * 2
        return trainer.state_dict()

    plain = {name: polymp.to_numpy(values) for name, values in train(False).items()}
    assert_close(train(Block), plain)
