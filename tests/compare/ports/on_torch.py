"""The originals: a convolutional net with BatchNorm, and a transformer on PyTorch's own layers."""

import torch
from driver import HEADS, LENGTH, VOCABULARY, WIDTH, main
from torch import nn
from torch.nn import functional

import polymp


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(8, 12, 3, 2, 1, bias=False), nn.BatchNorm2d(12)
        self.conv2, self.bn2 = nn.Conv2d(12, 12, 3, 1, 1, bias=False), nn.BatchNorm2d(12)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Sequential(nn.Conv2d(8, 12, 1, 2, bias=False), nn.BatchNorm2d(12))

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.downsample(x)
        return self.relu(out)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout2d(0.2)
        )
        self.block, self.pool = Block(), nn.AdaptiveAvgPool2d(1)
        self.hidden, self.act, self.drop = nn.Linear(12, 12), nn.GELU(), nn.Dropout(0.25)
        self.fc = nn.Linear(12, 5)

    def forward(self, x):
        x = self.pool(self.block(self.stem(x))).flatten(1)
        return self.fc(self.drop(self.act(self.hidden(x))))


class Transformer(nn.Module):
    """It puts time before the batch, as PyTorch's layers do by default."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.1, "gelu") for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH), False)

    def forward(self, ids):
        x = (self.embed(ids) + self.positions).transpose(0, 1)
        for layer in self.layers:
            x = layer(x, self.mask)
        return self.head(x.transpose(0, 1))


def prepared(kind, weights, optimizer_of):
    torch.manual_seed(0)
    model = kind()
    if not weights.exists():
        polymp.save_weights(model, weights)
    optimizer = optimizer_of(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    def update():
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    def loss_of(logits, labels):
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

    return model, loss_of, update


def convnet(options, weights):
    if "sgd" in options:
        return prepared(ConvNet, weights, lambda p: torch.optim.SGD(p, 0.05, 0.9, 0, 5e-4))
    return prepared(ConvNet, weights, lambda p: torch.optim.Adam(p, 1e-3))


def transformer(options, weights):
    return prepared(Transformer, weights, lambda p: torch.optim.AdamW(p, 1e-3, weight_decay=0.1))


main({"convnet": convnet, "transformer": transformer}, torch.tensor)
