"""The path for a card, on the meta device: a stray CPU tensor or a read of a value raises there."""

import dataclasses

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import polymp
from polymp import models
from polymp.distributed import mesh


class Transfers(TorchDispatchMode):
    """Counts copies to the host, each of which would wait for a card, and gives them zeros."""

    count = 0

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        kwargs = kwargs or {}
        to_host = operator is torch.ops.aten._to_copy.default and kwargs.get(
            "device"
        ) == torch.device("cpu")
        if to_host and args[0].is_meta:
            self.count += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return operator(*args, **kwargs)


def test_a_step_waits_for_the_device_once(monkeypatch):
    monkeypatch.setattr(mesh, "_mesh", dataclasses.replace(polymp.init(), device="meta"))
    trainer = polymp.Trainer(
        models.load_llama("tiny"),
        models.next_token_loss,
        count_fn=models.count_tokens,
        micro_batch_size=1,
        max_grad_norm=1.0,
        precision="fp16",
        emulate=True,  # the meta device has no autocast
    )
    tokens = np.zeros((2, 8), np.int64)
    with Transfers() as transfers:
        assert not trainer.step({"tokens": tokens, "targets": tokens}).skipped
    assert transfers.count == 1
