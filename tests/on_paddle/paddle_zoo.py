"""Small models from paddle.vision and paddle.nn, without dropout."""

import paddle
from paddle import nn
from paddle.vision import models
from stock_checks import DECAY, EPS, LR, Stock, Zoo, integers, normal


def adamw(parameters):
    optimizer = paddle.optimizer.AdamW(LR, epsilon=EPS, parameters=parameters, weight_decay=DECAY)
    return lambda: (optimizer.step(), optimizer.clear_grad(set_to_zero=False))


ZOO = Zoo(paddle.seed, adamw)
follows_its_plain_loop = ZOO.follows_its_plain_loop


def classifier(model, blocks, shape=(3, 64, 64)):
    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch["images"]), batch["labels"])

    for layer in model.sublayers():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    return Stock(model, {"images": normal(*shape), "labels": integers(3)}, loss_fn, blocks)


def regression(model, run, blocks, width):
    def loss_fn(model, batch):
        return nn.functional.mse_loss(run(model, batch["x"]), batch["y"])

    return Stock(model, {"x": normal(6, 16), "y": normal(6, width)[::-1].copy()}, loss_fn, blocks)


@ZOO.add
def lenet():
    model = models.LeNet(num_classes=3)
    return classifier(model, model.features, (1, 28, 28))


@ZOO.add
def squeezenet():
    model = models.squeezenet1_1(num_classes=3)
    return classifier(model, type(model._conv1), (3, 35, 35))


@ZOO.add
def mobilenet_v3():
    model = models.mobilenet_v3_small(scale=0.25, num_classes=3)
    return classifier(model, list(model.blocks))


@ZOO.add
def shufflenet_with_swish():
    model = models.ShuffleNetV2(scale=0.25, act="swish", num_classes=3)
    return classifier(model, model._block_list)


@ZOO.add
def transformer():
    def run(model, x):
        return model(x, x, tgt_mask=model.generate_square_subsequent_mask(6))

    model = nn.Transformer(16, 4, 2, 2, 24, dropout=0.0)
    return regression(model, run, [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer], 16)


@ZOO.add
def lstm():
    model = nn.LSTM(16, 8, num_layers=2, direction="bidirect")
    return regression(model, lambda model, x: model(x)[0], model, 16)


@ZOO.add
def gru():
    model = nn.GRU(16, 8)
    return regression(model, lambda model, x: model(x)[0], model, 8)
