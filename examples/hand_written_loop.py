"""Mixed precision and data parallelism around a native model and a native optimizer.

POLYMP_BACKEND=paddle polymp launch --nproc 2 examples/hand_written_loop.py
"""

import importlib

import numpy as np

import polymp

mesh = polymp.init(seed=0)

# Your own script has just its one framework here.
framework = importlib.import_module(polymp.backend().name)
nn = framework.nn
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
if polymp.backend().name == "paddle":
    optimizer = framework.optimizer.AdamW(0.01, parameters=model.parameters())
else:
    optimizer = framework.optim.AdamW(model.parameters(), lr=0.01)

wrapped = polymp.PrecisionWrapper(model, "fp16")
scaler = polymp.LossScaler()
buffer = polymp.FusedAllReduceBuffer(model.parameters(), accumulation_steps=2)

data = np.random.default_rng(mesh.dp_rank)
for step in range(1, 101):
    for _ in range(2):
        x = data.standard_normal((32, 8))
        y = np.sin(x[:, :1]) + x[:, 1:2]
        loss = nn.functional.mse_loss(wrapped(polymp.tensor(x)), polymp.tensor(y))
        scaler.scale(loss / 2).backward()
    buffer.finish()
    if scaler.unscale(model.parameters()):
        polymp.clip_grad_norm(model, 1.0)
        optimizer.step()
    buffer.zero()
    if mesh.rank == 0 and (step == 1 or step % 25 == 0):
        print(f"step {step}: loss {polymp.to_numpy(loss).item():.4f}")
