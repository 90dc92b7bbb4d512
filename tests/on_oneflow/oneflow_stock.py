"""Small models from flowvision and from OneFlow itself, and the checks that each must pass."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import oneflow as flow
import pytest
from flowvision.models import (
    conv_mixer,
    convnext,
    mlp_mixer,
    poolformer,
    swin_transformer,
    vision_transformer,
)
from flowvision.models.mobilenet_v2 import InvertedResidual, MobileNetV2
from oneflow import nn

import polymp
from polymp.conformance.samples import arrays, assert_close, normal, own_share

CLASSES, ROWS, STEPS = 4, 8, 5
SGD = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}
SMALL = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "num_classes": CLASSES}


class Recurrent(nn.Module):
    """Classifies a sequence by the last output of one of OneFlow's recurrent layers."""

    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(6, 8, batch_first=True, **options)
        self.head = nn.Linear(16 if self.rnn.bidirectional else 8, CLASSES)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


@dataclass(frozen=True)
class Stock:
    build: Callable[[], nn.Module]
    recompute: object
    row_shape: tuple[int, ...] = (3, 16, 16)
    engine_on_two_ranks: str = "graph"


MODELS = {
    "vit": Stock(
        lambda: vision_transformer.VisionTransformer(depth=1, num_heads=2, **SMALL), "blocks.*"
    ),
    "swin": Stock(
        lambda: swin_transformer.SwinTransformer(
            depths=[2], num_heads=[2], window_size=2, drop_path_rate=0.0, **SMALL
        ),
        swin_transformer.SwinTransformerBlock,
    ),
    "mlp_mixer": Stock(lambda: mlp_mixer.MlpMixer(num_blocks=1, **SMALL), "blocks.*"),
    "convnext": Stock(
        lambda: convnext.ConvNeXt(3, CLASSES, [1, 0, 0, 1], [8] * 4, layer_scale_init_value=0.5),
        convnext.Block,
        (3, 32, 32),
    ),
    "poolformer": Stock(
        lambda: poolformer.PoolFormer(
            [2], [8], [2], [False], num_classes=CLASSES, layer_scale_init_value=0.5
        ),
        poolformer.PoolFormerBlock,
    ),
    "conv_mixer": Stock(lambda: conv_mixer.ConvMixer(8, 1, 3, 4, CLASSES), nn.Conv2d),
    "mobilenet_v2": Stock(
        lambda: MobileNetV2(CLASSES, 0.25, [[2, 32, 1, 1], [2, 32, 1, 2]]),
        InvertedResidual,
    ),
    "lstm": Stock(lambda: Recurrent(nn.LSTM), "rnn", (3, 6), "eager"),
    "gru": Stock(lambda: Recurrent(nn.GRU, bidirectional=True), "rnn", (3, 6), "eager"),
}


def built(stock):
    flow.manual_seed(0)
    model = stock.build()
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        if isinstance(layer, nn.Linear) and not layer.weight.numpy().any():
            nn.init.normal_(layer.weight, std=0.1)  # a head of zeros hides the layers before it
    return model


def on_this_rank(model):
    """OneFlow makes a recurrent layer's weights on "cpu:0", but rank 1's inputs on "cpu:1"."""
    return model.to("cpu")


def batch_of(stock, step):
    return {"x": normal(ROWS, *stock.row_shape, seed=step), "y": (np.arange(ROWS) + step) % CLASSES}


def loss_fn(model, batch):
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def plain_loop(model, stock, ranks):
    """Each rank's rows are a pass of their own, since BatchNorm's statistics are per rank."""
    optimizer, losses = flow.optim.SGD(model.parameters(), **SGD), np.zeros(STEPS)
    for step in range(STEPS):
        optimizer.zero_grad()
        for rows in np.split(np.arange(ROWS), ranks):
            share = {key: flow.tensor(x[rows]) for key, x in batch_of(stock, step).items()}
            loss = loss_fn(model, share) / ranks
            loss.backward()
            losses[step] += loss.item()
        optimizer.step()
    return losses


def trained(stock, batches, **options):
    """Train under ZeRO 3 with recomputation, if there are two ranks."""
    alone = polymp.current_mesh().world_size == 1
    layout = {} if alone else {"zero": 3, "recompute": stock.recompute}
    trainer = polymp.Trainer(
        built(stock), loss_fn, optimizer=polymp.SGD(**SGD), **layout, **options
    )
    engine = "graph" if alone else stock.engine_on_two_ranks
    with pytest.warns(match="runs eagerly") if engine == "eager" else contextlib.nullcontext():
        results = [trainer.step(own_share(batch)) for batch in batches]
    assert trainer.plan()["engine"] == engine
    assert not any(result.skipped for result in results)
    return trainer, [result.loss for result in results]


def follows_its_plain_loop(name):
    stock, ranks = MODELS[name], polymp.current_mesh().world_size
    plain = on_this_rank(built(stock))
    expected_losses = plain_loop(plain, stock, ranks)
    trainer, losses = trained(stock, [batch_of(stock, step) for step in range(STEPS)])
    # The plain loop takes the ranks' statistics in turn, where the trainer averages them.
    expected = arrays(plain.state_dict() if ranks == 1 else plain.named_parameters())
    state = arrays(trainer.state_dict())
    assert_close(np.array(losses), expected_losses, 1e-4)
    assert_close({key: state[key] for key in expected}, expected, 1e-4)


def trains_in_bf16(name):
    stock = MODELS[name]
    batch = batch_of(stock, 0)
    tensors = {key: flow.tensor(x) for key, x in batch.items()}
    in_fp32 = loss_fn(on_this_rank(built(stock)), tensors).item()
    _, losses = trained(stock, [batch] * STEPS, precision="bf16")
    assert 0 < abs(losses[0] - in_fp32) < 0.05
    assert losses[-1] < losses[0]
