"""A small Paddle model with much that is Paddle's own. It is the original of two fixtures.

`python varied_paddle_model.py FOLDER` wrote "model-2" and "paddle-inference" there.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.regularizer import L1Decay, L2Decay

import polymp


class Stem(nn.Layer):
    def __init__(self):
        super().__init__()
        slow = paddle.ParamAttr(learning_rate=0.25, regularizer=L1Decay(0.02))
        self.conv = nn.Conv2D(3, 4, 3, stride=2, padding="SAME", weight_attr=slow, bias_attr=False)
        exempt = paddle.ParamAttr(regularizer=L2Decay(0.0), need_clip=False)
        self.norm = nn.BatchNorm2D(4, momentum=0.8, weight_attr=exempt)
        self.act = nn.PReLU(4)

    def forward(self, x):
        x = self.act(self.norm(self.conv(x)))
        if x.shape[3] > 20:
            x = functional.max_pool2d(x, 2)
        return x, x.shape[2]


class VariedPaddleModel(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem = Stem()
        self.add_sublayer("blocks.0.", nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0))
        self.reader = nn.GRU(4, 4)
        self.mix, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head.weight = self.mix.weight
        self.mix.bias.stop_gradient = True
        self.table = self.create_parameter([4, 4])
        self.register_buffer("offset", paddle.to_tensor([0.5, -0.5, 1.0, 0.0]))

    def forward(self, image, mask=None):
        mask = paddle.ones_like(image) if mask is None else mask
        x, height = self.stem(image * mask)
        x = getattr(self, "blocks.0.")(x.sum(2).transpose([0, 2, 1]) / height)
        return self.head(self.mix(self.reader(x)[0] @ self.table).tanh()) + self.offset


def build():
    paddle.seed(0)
    return VariedPaddleModel()


def example(*shape):
    image = np.random.default_rng(0).standard_normal(shape or (2, 3, 6, 8), np.float32)
    return paddle.to_tensor(image), paddle.to_tensor((image < 1).astype("float32"))


def write_fixtures(folder):
    model, (image, _) = build(), example(4, 3, 9, 13)
    polymp.save_model(model, folder / "model-2", example())
    clip = nn.ClipGradByGlobalNorm(0.5)
    optimizer = paddle.optimizer.Momentum(
        0.1, 0.9, model.parameters(), weight_decay=0.05, grad_clip=clip
    )
    losses = []
    for _ in range(5):
        losses.append(model(image).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.clear_grad()
    model.eval()
    expected = {"image": image, "losses": paddle.stack(losses), "trained": model(image)}
    free = [paddle.static.InputSpec([None, 3, None, 13], name="image")]
    paddle.jit.save(model, str(folder / "paddle-inference" / "inference"), free)
    np.savez(
        folder / "paddle-inference" / "expected.npz", **{k: x.numpy() for k, x in expected.items()}
    )


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
