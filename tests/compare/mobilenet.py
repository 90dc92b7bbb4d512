"""mobilenet.py FOLDER PRECISION: records torchvision's or Paddle's MobileNetV3, in that order."""

import sys
from pathlib import Path

import numpy as np

import polymp
from polymp.weights import entries

folder, precision, name = Path(sys.argv[1]), sys.argv[2], polymp.backend().name
polymp.init(seed=0)
if name == "torch":
    import torch
    from torchvision.models import mobilenet_v3_small

    model = mobilenet_v3_small(num_classes=10)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    clear = optimizer.zero_grad
else:
    import paddle
    from paddle.vision.models import mobilenet_v3_small

    model = mobilenet_v3_small(num_classes=10)
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
    clear = optimizer.clear_grad

# The two have other names, but define their layers in one order.
tensors = [each for each in entries.describe(model) if not each.is_counter]
if name == "torch":
    np.savez(folder / "start.npz", *(polymp.to_numpy(each.slot.tensor) for each in tensors))
start = np.load(folder / "start.npz").values()
polymp.load_weights(model, {each.name: x for each, x in zip(tensors, start, strict=True)})

wrapped = polymp.PrecisionWrapper(model, precision)
with polymp.record(wrapped, folder / f"{name}-{precision}", steps=2) as recording:
    for step in range(4):
        random = np.random.default_rng(step)
        x, y = map(
            polymp.tensor, (random.standard_normal((8, 3, 64, 64)), random.integers(0, 10, 8))
        )
        loss = polymp.ops.cross_entropy(wrapped(x), y)
        loss.backward()
        recording.step(loss, (x, y))
        optimizer.step()
        clear()
    wrapped.eval()
    wrapped(x)
