"""A small PyTorch model that uses most of the format. tests/fixtures/model-1 is its port."""

import torch
from torch import nn
from torch.nn import functional


class ScaleNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        return self.gain * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class DropPath(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        if not self.training:
            return x
        return x * x.new_empty(x.shape[0], 1, 1).bernoulli_(1 - self.rate).div_(1 - self.rate)


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.norm, self.qkv, self.drop_path = ScaleNorm(), nn.Linear(8, 24), DropPath(rate)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 8))

    def forward(self, hidden, mask):
        rows, length, _ = hidden.shape
        q, k, v = self.qkv(self.norm(hidden)).view(rows, length, 6, 4).transpose(1, 2).chunk(3, 1)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, mask, 0.2 if self.training else 0.0
        )
        hidden = hidden + self.drop_path(mixed.transpose(1, 2).reshape(rows, length, 8))
        return hidden + self.mlp(hidden)


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets = torch.linspace(-1, 1, 8)  # neither a parameter nor a buffer

    def forward(self, x, other=None):
        return x + (self.offsets if other is None else other)


class VariedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(20, 8), nn.Embedding(32, 8)
        self.positions.requires_grad_(False)
        self.blocks = nn.ModuleList(Block(rate) for rate in (0.1, 0.1, 0.3))
        self.parts = nn.ModuleDict(
            {"conv": nn.Conv1d(8, 8, 3, padding=1), "norm": nn.BatchNorm1d(8)}
        )
        self.shift, self.head = Shift(), nn.Linear(8, 20, bias=False)
        self.head.weight = self.embedding.weight
        self.same_shift = self.shift
        self.register_buffer("steps", torch.arange(32), persistent=False)

    def forward(self, ids, mask=None, labels=None, temperature=1.0):
        x = self.shift(self.embedding(ids) + self.positions(self.steps[: ids.shape[1]]))
        mask = torch.ones_like(ids) if mask is None else mask
        bias = torch.zeros_like(x[:, None, None, :, 0]).masked_fill(
            mask[:, None, None] == 0, -torch.inf
        )
        for block in self.blocks:
            x = block(x, bias)
        mixed = self.parts["norm"](self.parts["conv"](x.transpose(1, 2))).transpose(1, 2)
        logits = self.head(self.same_shift(x, mixed)) / temperature
        result = {"logits": logits, "states": (x, None)}
        if labels is not None:
            result["loss"] = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return result


def example(rows=3, length=6):
    ids, mask = torch.randint(20, (rows, length)), torch.ones(rows, length, dtype=torch.int64)
    mask[0, -1] = 0
    return {"ids": ids, "mask": mask, "labels": ids, "temperature": 2.0}
