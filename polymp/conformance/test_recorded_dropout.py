"""The dropout masks that recorded runs share between backends."""

import numpy as np
import pytest

import polymp
from polymp import nn, ops, tensor, to_numpy
from polymp.comparing.comparison import compare
from polymp.comparing.recording.recorder import Destination
from polymp.comparing.trace import Trace
from polymp.conformance.samples import assert_close, mlp_batch, mse, native_layer


class Functional(nn.Module):
    def forward(self, x):
        return ops.dropout(x, 0.25)


def expected_mask(number, *lengths):
    """Stored traces rely on these very numbers: the first step's, on the first rank."""
    return (np.random.default_rng([1, 0, 0, 0, number, *lengths]).random(lengths) >= 0.25) / 0.75


@pytest.mark.parametrize("kind", ["native", "portable", "functional"])
def test_recording_gives_every_dropout_numpys_masks(kind, tmp_path):
    kinds = {"native": lambda p: native_layer("Dropout", p), "portable": nn.Dropout}
    model = Functional() if kind == "functional" else kinds[kind](0.25)
    with polymp.record(model, tmp_path / "trace", dropout=True):
        assert_close(to_numpy(model(ops.ones([4, 9]))), expected_mask(1, 4, 9))
        assert_close(to_numpy(model(ops.ones([9, 4]))), expected_mask(2, 4, 9).T)
        if kind != "functional":
            model.eval()
            assert_close(to_numpy(model(ops.ones([4]))), np.ones(4))
            model.train()
    assert (to_numpy(model(ops.ones([16, 16]))) == 0).any()


def test_recording_drops_whole_channels(tmp_path):
    model, x = native_layer("Dropout2d", 0.25), ops.ones([4, 9, 2, 2])
    with polymp.record(model, tmp_path / "off"):
        assert_close(to_numpy(model(x)), to_numpy(x))
    with polymp.record(model, tmp_path / "on", dropout=True):
        assert_close(to_numpy(model(x)), to_numpy(x) * expected_mask(1, 4, 9)[..., None, None])


def test_recording_repeats_a_mask_for_recomputation(tmp_path):
    def build():
        polymp.init(seed=0)
        blocks = [nn.Sequential(nn.Linear(5, 5), native_layer("Dropout", 0.5)) for _ in range(2)]
        return nn.Sequential(*blocks, nn.Linear(5, 3))

    with pytest.MonkeyPatch.context() as patch:
        destination = Destination(tmp_path / "trainer", dropout=True)
        patch.setattr("polymp.training.stepping.requested", lambda: destination)
        options = {"optimizer": polymp.SGD(0.0), "engine": "eager", "recompute": ["0", "1"]}
        polymp.Trainer(build(), mse, **options).step(mlp_batch(0))
    model = build()
    with polymp.record(model, tmp_path / "loop", dropout=True) as recording:
        batch = {key: tensor(rows) for key, rows in mlp_batch(0).items()}
        loss = mse(model, batch)
        loss.backward()
        recording.step(loss, batch)
    traces = Trace.read(tmp_path / "loop"), Trace.read(tmp_path / "trainer")
    assert compare(*traces).verdict.startswith("No difference")
    assert [item.rate for item in traces[0].records[1].items if item.kind == "dropout"] == [0.5] * 2
