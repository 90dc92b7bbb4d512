"""The simulated card catches the faults that a real one would, and a CPU would not."""

import numpy as np
import pytest
import torch
from card_samples import CONFIG, tokens

import polymp
from polymp import models, nn, ops
from polymp_torch import fp8


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_an_operand_on_another_device(other):
    def loss_fn(model, x):
        return ops.mean(model(x) * torch.ones(3, device=other))

    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        polymp.Trainer(nn.Linear(3, 3), loss_fn).step(np.ones((2, 3)))


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.nonzero, lambda x: x[x > 0]])
def test_a_wait_during_a_capture(wait):
    x = torch.ones(1, device="cuda")
    with (
        pytest.raises(RuntimeError, match="during capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        wait(x)


def test_a_misaligned_fp8_product(monkeypatch):
    monkeypatch.setattr(fp8, "_ALIGNMENT", 8)
    trainer = polymp.Trainer(models.Llama(CONFIG), models.next_token_loss, precision="fp8")
    with pytest.raises(RuntimeError, match="alignment of 16"):
        trainer.step(tokens(0))


def test_memory_that_nothing_has_written():
    assert torch.empty(3, device="cuda").isnan().all()
