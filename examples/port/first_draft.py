"""original.py in Paddle. docs/comparing-ports.md leads from first_draft.py to port.py."""

import numpy as np
import paddle
from paddle import nn

import polymp

model = nn.Sequential(
    ("stem", nn.Conv2D(1, 4, 3, bias_attr=False)),
    ("norm", nn.BatchNorm2D(4, momentum=0.1)),
    ("gelu", nn.GELU()),
    ("flatten", nn.Flatten()),
    ("dropout", nn.Dropout(0.1)),
    ("head", nn.Linear(144, 2)),
)
names = {"^conv": "stem", "^bn": "norm", "^fc": "head"}
polymp.load_weights(model, "start.safetensors", rename=names)
optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())

with polymp.record(model) as recording:
    for images in np.random.default_rng(0).standard_normal((8, 16, 1, 8, 8), "float32"):
        labels = (images.mean(axis=(1, 2, 3)) > 0).astype("int64")
        logits = model(paddle.to_tensor(images))
        loss = nn.functional.cross_entropy(logits, paddle.to_tensor(labels))
        loss.backward()
        recording.step(loss, (images, labels))
        optimizer.step()
        optimizer.clear_grad()
