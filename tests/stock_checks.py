"""Checks of a stock model against a plain loop of its own framework, which a `Zoo` supplies."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import polymp

STEPS, ROWS = 5, 8
# At the default epsilon, Adam turns the rounding noise of a zero gradient into a full update.
LR, EPS, DECAY = 1e-3, 1e-3, 0.1


@dataclass
class Stock:
    """A model, a batch of `ROWS` rows as NumPy arrays, its loss, and the layers to recompute."""

    model: object
    batch: dict
    loss_fn: Callable
    blocks: object


@dataclass
class Zoo:
    """One framework's stock models."""

    seed: Callable
    adamw: Callable
    """Gives a function that updates these parameters and clears their gradients."""
    builders: dict = field(default_factory=dict)

    def add(self, builder):
        self.builders[builder.__name__] = builder

    def follows_its_plain_loop(self, name, sharded=False):
        mesh, stock = polymp.current_mesh(), self._build(name)
        shares = [_share(stock.batch, rank, mesh.dp_size) for rank in range(mesh.dp_size)]
        plain = copy.deepcopy(stock.model)
        expected = self._plain_losses(plain, stock.loss_fn, shares)
        settings = {"zero": 3, "recompute": stock.blocks} if sharded else {}
        trainer = _trainer(stock, **settings)
        losses = [trainer.step(shares[mesh.dp_rank]).loss for _ in range(STEPS)]
        assert expected[0] - expected[-1] > 1e-3, "the loss must move, for the check to mean much"
        np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
        trained = trainer.state_dict()
        # Each rank's BatchNorm sees only its own rows, so statistics are compared at one rank.
        checked = plain.named_parameters() if sharded else plain.state_dict().items()
        for key, values in checked:
            if not sharded or values.requires_grad:
                ours, theirs = map(polymp.to_numpy, (trained[key], values))
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, err_msg=key)
        if sharded:
            held = sum(polymp.to_numpy(each).nbytes for each in plain.parameters())
            assert sum(each.shape[0] for each in stock.model.parameters()) * 4 < 0.6 * held
            assert trainer.plan()["recompute"]

    def trains_in_bf16(self, name, emulate=None):
        stock = self._build(name)
        expected = self._plain_losses(copy.deepcopy(stock.model), stock.loss_fn, [stock.batch])
        trainer = _trainer(stock, precision="bf16", emulate=emulate)
        steps = [trainer.step(stock.batch) for _ in range(STEPS)]
        losses = [step.loss for step in steps]
        assert not any(step.skipped for step in steps)
        assert losses[-1] < losses[0]
        assert np.abs(np.subtract(losses, expected)).max() > 2e-6, "nothing was rounded"
        np.testing.assert_allclose(losses, expected, rtol=0, atol=np.ptp(expected) / 4)

    def _build(self, name):
        self.seed(0)
        stock = self.builders[name]()
        stock.model.train()
        return stock

    def _plain_losses(self, model, loss_fn, shares):
        update, losses = self.adamw(model.parameters()), []
        batches = [{key: polymp.tensor(rows) for key, rows in each.items()} for each in shares]
        for _ in range(STEPS):
            losses.append(0.0)
            for batch in batches:
                loss = loss_fn(model, batch) / len(batches)
                loss.backward()
                losses[-1] += loss.item()
            update()
        return losses


def normal(*shape):
    return np.random.default_rng(shape).standard_normal((ROWS, *shape), "float32")


def integers(below, *shape):
    return np.random.default_rng([below, *shape]).integers(below, size=(ROWS, *shape))


def _share(batch, rank, ranks):
    return {key: np.split(rows, ranks)[rank] for key, rows in batch.items()}


def _trainer(stock, **settings):
    optimizer = polymp.AdamW(LR, eps=EPS, weight_decay=DECAY)
    return polymp.Trainer(stock.model, stock.loss_fn, optimizer=optimizer, **settings)
