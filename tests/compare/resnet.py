"""resnet.py WEIGHTS OUT: loads ResNet-18, and writes its logits and its weights into OUT."""

import importlib
import sys
from pathlib import Path

import numpy as np

import polymp

name = polymp.backend().name
nn = importlib.import_module(name).nn

if name == "paddle":
    from paddle.vision.models import resnet18
else:

    class Block(nn.Module):
        def __init__(self, inputs, width):
            super().__init__()
            stride = width // inputs
            self.conv1, self.bn1 = (
                nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
                nn.BatchNorm2d(width),
            )
            self.conv2, self.bn2 = (
                nn.Conv2d(width, width, 3, 1, 1, bias=False),
                nn.BatchNorm2d(width),
            )
            shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
            self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

        def forward(self, x):
            return (
                self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)
            ).relu()

    class resnet18(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
            for n, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
                setattr(self, f"layer{n}", nn.Sequential(Block(inputs, width), Block(width, width)))
            self.pool, self.fc = nn.MaxPool2d(3, 2, 1), nn.Linear(512, 1000)

        def forward(self, x):
            x = self.pool(self.bn1(self.conv1(x)).relu())
            return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


model, out = resnet18(), Path(sys.argv[2])
if name == "torch":  # the reference, which polymp does not touch
    model.load_state_dict(importlib.import_module("safetensors.torch").load_file(sys.argv[1]))
else:
    polymp.load_weights(model, sys.argv[1], source="torch")
    polymp.save_weights(model, out / f"{name}.safetensors", "torch")
model.eval()
images = np.random.default_rng(0).standard_normal((2, 3, 224, 224))
np.save(out / f"{name}.npy", polymp.to_numpy(model(polymp.tensor(images))))
