"""Paddle's files, and its layers whose tensors have no plain counterpart in PyTorch."""

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import polymp
from polymp.cli import app


def assert_same(model, other):
    np.testing.assert_equal(*([p.numpy() for p in each.parameters()] for each in (model, other)))


def test_a_square_linear_of_polymps_comes_back_from_paddles_own_file(tmp_path):
    saved, loaded = polymp.nn.Linear(3, 3), polymp.nn.Linear(3, 3)
    paddle.save(saved.state_dict(), str(tmp_path / "a.pdparams"))
    polymp.load_weights(loaded, tmp_path / "a.pdparams")
    assert_same(loaded, saved)


def test_a_square_linear_in_paddles_safetensors_is_right_or_refused(tmp_path):
    saved = paddle.nn.Linear(3, 3)
    for name in ("a.safetensors", "a.pdparams"):
        paddle.save(saved.state_dict(), str(tmp_path / name), safetensors=True)
    with pytest.raises(polymp.SetupError, match=r"source=.*paddle"):
        polymp.load_weights(paddle.nn.Linear(3, 3), tmp_path / "a.safetensors")
    for name, source in (("a.safetensors", "paddle"), ("a.pdparams", None)):
        polymp.load_weights(loaded := paddle.nn.Linear(3, 3), tmp_path / name, source)
        assert_same(loaded, saved)


def test_a_complex_buffer_and_an_empty_one_load(tmp_path):
    def holding(values):
        layer = paddle.nn.Linear(2, 3)
        layer.register_buffer("turns", paddle.to_tensor(np.complex64(values)))
        layer.register_buffer("marker", paddle.empty([0]))
        return layer

    saved, loaded = holding([1j, 2 - 1j]), holding([0, 0])
    paddle.save(saved.state_dict(), str(tmp_path / "a.pdparams"), protocol=2)
    polymp.load_weights(loaded, tmp_path / "a.pdparams")
    assert_same(loaded, saved)
    assert loaded.turns.tolist() == [1j, 2 - 1j]


class Tagger(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm = paddle.nn.LSTM(4, 5, 2, proj_size=4)
        self.attention = paddle.nn.MultiHeadAttention(4, 2)

    def forward(self, x):
        return self.attention(self.lstm(x)[0]).square().mean()


def test_a_checkpoint_of_attention_and_a_projected_lstm_resumes_and_converts(tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    models = Tagger(), Tagger()
    first, resumed = (polymp.Trainer(each, lambda model, x: model(x)) for each in models)
    first.step(x)
    first.save(tmp_path / "run")
    arguments = ["convert", str(tmp_path / "run"), str(tmp_path / "a.safetensors")]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    written, attention = load_file(tmp_path / "a.safetensors"), models[0].attention
    np.testing.assert_equal(
        written["attention.in_proj_weight"][4:8].T, attention.k_proj.weight.numpy()
    )
    np.testing.assert_equal(
        written["lstm.weight_hr_l1"].T, models[0].lstm[1].cell.weight_ho.numpy()
    )
    resumed.load(tmp_path / "run")
    for trainer in (first, resumed):
        trainer.step(x)
    assert_same(*models)
