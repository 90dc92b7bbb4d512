"""A small image classifier in PyTorch. port.py is the same training in Paddle.

polymp compare torch:original.py paddle:port.py
"""

import numpy as np
import torch
from torch import nn

import polymp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4)
        self.act, self.drop, self.fc = nn.GELU(), nn.Dropout(0.1), nn.Linear(144, 2)

    def forward(self, x):
        return self.fc(self.drop(self.act(self.bn(self.conv(x))).flatten(1)))


torch.manual_seed(0)
model = Net()
polymp.save_weights(model, "start.safetensors", overwrite=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95))

with polymp.record(model) as recording:
    for images in np.random.default_rng(0).standard_normal((8, 16, 1, 8, 8), "float32"):
        labels = (images.mean(axis=(1, 2, 3)) > 0).astype("int64")
        loss = nn.functional.cross_entropy(model(torch.tensor(images)), torch.tensor(labels))
        loss.backward()
        recording.step(loss, (images, labels))
        optimizer.step()
        optimizer.zero_grad()
