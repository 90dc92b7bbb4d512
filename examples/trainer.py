"""A model written once, which gives the same losses on every backend and at any number of ranks.

POLYMP_BACKEND=oneflow polymp launch --nproc 2 examples/trainer.py
"""

import numpy as np

import polymp
from polymp import nn, ops


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 1)

    def forward(self, x):
        return self.down(ops.silu(self.up(x)))


def loss_fn(model, batch):
    return ops.mean((model(batch["x"]) - batch["y"]) ** 2)


mesh = polymp.init(seed=0)
trainer = polymp.Trainer(Net(), loss_fn, optimizer=polymp.AdamW(lr=0.01), precision="bf16")

for step in range(1, 101):
    everything = np.random.default_rng(step).standard_normal((48, 8))
    x = np.array_split(everything, mesh.dp_size)[mesh.dp_rank]
    result = trainer.step({"x": x, "y": np.sin(x[:, :1]) + x[:, 1:2]})
    if mesh.rank == 0 and (step == 1 or step % 25 == 0):
        print(f"step {step}: loss {result.loss:.4f}")
