"""What cannot be ported is refused, with the layer and the line, and nothing is written."""

import itertools
import random
import re

import numpy as np
import pytest
import torch
from torch import nn

import polymp


class Odd(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def around(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), Odd(function)), nn.Linear(4, 4))


def refusal(function, folder):
    with pytest.raises(polymp.SetupError) as caught:
        polymp.save_model(around(function), folder / "port", (torch.randn(3, 5, 4),))
    assert not any(folder.iterdir())
    assert "1.1 (Odd)" in str(caught.value)
    return str(caught.value)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def with_tensor_hook(self, x):
    y = x * 2
    y.register_hook(lambda gradient: gradient * 0.9)
    return y


OWN_GENERATOR, COUNTER = random.Random(0), itertools.count(1)
SILENT = {
    "autograd.Function": (lambda self, x: Reversed.apply(x), "the gradient of .*autograd.Function"),
    "tensor hook": (with_tensor_hook, "the gradient of .*a hook on a tensor"),
    "random": (lambda self, x: x * 0 if random.random() < 1e-9 else x * 2, "random number from"),
    "numpy.random": (lambda self, x: x * np.random.rand(), "random number from"),  # noqa: NPY002
    "own generator": (lambda self, x: x * OWN_GENERATOR.random(), "result differs"),
    "counter": (lambda self, x: x * next(COUNTER), "result differs"),
    "path for export": (lambda self, x: x * (2 + torch.compiler.is_exporting()), "result differs"),
}


@pytest.mark.parametrize("fault", SILENT)
def test_what_export_gets_wrong_silently_is_caught(fault, tmp_path):
    function, message = SILENT[fault]
    assert re.search(message, refusal(function, tmp_path))


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * min(self.calls / 1000, 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (counting, "each call changes 1.1.calls"),
        (lambda self, x: x * (1 + torch.is_grad_enabled()), "other outputs under no_grad"),
    ],
)
def test_what_one_call_cannot_show_is_refused(function, message, tmp_path):
    with pytest.raises(polymp.SetupError, match=message):
        polymp.save_model(around(function), tmp_path, (torch.randn(3, 5, 4),))


def test_evaluation_mode_can_be_ported_alone(tmp_path):
    def guarded(self, x):
        return x.nan_to_num() if self.training and not torch.isfinite(x).all() else x

    model, x = around(guarded), torch.randn(3, 5, 4)
    with pytest.raises(polymp.SetupError, match="evaluation_only=True"):
        polymp.save_model(model, tmp_path, (x,))
    polymp.save_model(model, tmp_path, (x,), evaluation_only=True)
    port = polymp.load_model(tmp_path)
    torch.testing.assert_close(port(x[:2]), model(x[:2]))
    with pytest.raises(polymp.SetupError, match="only evaluation was ported"):
        port.train()(x)


def test_a_branch_on_a_size_becomes_a_condition(tmp_path):
    def branching(self, x):
        x = x * 2 if x.shape[1] > 8 else x * 3
        return x + 1 if x.shape[0] == 1 else x

    model = around(branching)
    polymp.save_model(model, tmp_path, (torch.randn(3, 5, 4),))
    port, x = polymp.load_model(tmp_path), torch.randn(2, 9, 4)
    for length in 1, 8:
        torch.testing.assert_close(port(x[:, :length]), model(x[:, :length]))
    with pytest.raises(polymp.SetupError, match=r"only where input.shape\[1\] <= 8"):
        port(x)
    with pytest.raises(polymp.SetupError, match=r"only where input.shape\[0\] >= 2"):
        port(x[:1, :5])


def with_average(self, x):
    self.average.mul_(0.9).add_(x.detach().mean())
    return x


LOUD = {
    "if tensor": (lambda self, x: x if x.sum() > 0 else -x, "choice by a tensor's value"),
    "layer drop": (lambda self, x: x if torch.rand([]) < 0.1 else -x, "set its rate to 0"),
    "numpy": (lambda self, x: x + torch.from_numpy(x.detach().numpy()), "no .numpy()"),
    "item": (lambda self, x: x * x.max().item(), ".item()"),
    "mask": (lambda self, x: x + x[x > 0].sum(), "`where`"),
    "cond": (lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "torch.cond"),
    "pool": (
        lambda self, x: x * nn.MaxPool2d((1, 4), return_indices=True)(x)[1],
        "further results",
    ),
    "buffer": (with_average, "A change to 1.1.average"),
}


@pytest.mark.parametrize("fault", LOUD)
def test_what_cannot_be_captured_is_refused_with_its_line(fault, tmp_path):
    function, message = LOUD[fault]
    found = refusal(function, tmp_path)
    assert message in found
    assert re.search(r"test_capture_refusals.py:\d+: `", found)


def test_one_message_lists_all_missing_operators(tmp_path):
    found = refusal(lambda self, x: torch.special.i0e(x.lgamma()), tmp_path)
    assert "aten.lgamma" in found
    assert "aten.special_i0e" in found
    assert "`found = refusal(lambda" in found


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (nn.Linear(4, 4), torch.ones(2, 4), "args is a Tensor"),
        (nn.Linear(4, 4), (), "does not fit the model's forward"),
        (nn.Linear(4, 4), (torch.ones(2, 3),), "The model itself fails on the example"),
        (nn.Linear(4, 4).bfloat16(), (torch.ones(2, 4),), r"Call model.float\(\)"),
        (nn.Identity(), (object(),), "input is a object"),
        (Odd(lambda self, x: iter([x])), (torch.ones(2),), "result is a list_iterator"),
    ],
)
def test_wrong_input_is_refused(model, args, message, tmp_path):
    with pytest.raises(polymp.SetupError, match=message):
        polymp.save_model(model, tmp_path, args)
