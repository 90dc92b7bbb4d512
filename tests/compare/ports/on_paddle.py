"""Ports of on_torch.py's models to Paddle, with other names. An option plants a fault."""

import paddle
from driver import HEADS, LENGTH, VOCABULARY, WIDTH, main
from paddle import nn
from paddle.nn import functional

import polymp


class ConvNorm(nn.Layer):
    def __init__(self, inputs, outputs, size, stride=1, bias=False, **norm):
        super().__init__()
        self.conv = nn.Conv2D(inputs, outputs, size, stride, size // 2, bias_attr=bias or False)
        self.norm = nn.BatchNorm2D(outputs, **norm)

    def forward(self, x):
        return self.norm(self.conv(x))


class ConvNet(nn.Layer):
    """It defines its layers in another order, runs the shortcut first, and has no ReLU layers."""

    def __init__(self, options):
        super().__init__()
        self.options = options
        self.classifier, self.neck = nn.Linear(12, 5), nn.Linear(12, 12)
        self.gelu = nn.GELU("gelu" in options)
        self.dropout = nn.Dropout(
            0.2 if "rate" in options else 0.25,
            mode="downscale_in_infer" if "unscaled" in options else "upscale_in_train",
        )
        self.short = ConvNorm(8, 12, 1, 2)
        self.second = ConvNorm(12, 12, 3, epsilon=1e-3 if "epsilon" in options else 1e-5)
        self.first = ConvNorm(8, 12, 3, 2, momentum=0.1 if "momentum" in options else 0.9)
        self.entry = ConvNorm(3, 8, 3, bias=True, momentum=0.89 if "near" in options else 0.9)
        self.channels = nn.Dropout(0.2) if "elementwise" in options else nn.Dropout2D(0.2)

    def forward(self, x):
        x = self.channels(functional.relu(self.entry(x)))
        short = self.short(x.detach() if "detach" in self.options else x)
        x = functional.relu(short + self.second(functional.relu(self.first(x))))
        x = self.neck(x.mean([2, 3]))
        x = self.gelu(self.dropout(x)) if "place" in self.options else self.dropout(self.gelu(x))
        return self.classifier(x)


class Transformer(nn.Layer):
    def __init__(self, options):
        super().__init__()
        self.words, self.places = (
            nn.Embedding(VOCABULARY, WIDTH),
            self.create_parameter([LENGTH, WIDTH]),
        )
        self.blocks = nn.LayerList(
            nn.TransformerEncoderLayer(
                WIDTH,
                4 if "heads" in options else HEADS,
                32,
                0.1,
                "gelu",
                attn_dropout=0.2 if "attention_rate" in options and number else 0.1,
                layer_norm_eps=1e-6 if "epsilon" in options and number else 1e-5,
            )
            for number in range(2)
        )
        if "gelu" in options:
            self.blocks[1].activation = lambda x: functional.gelu(x, approximate=True)
        self.output = nn.Linear(WIDTH, VOCABULARY)
        self.mask = None if "mask" in options else paddle.ones([LENGTH, LENGTH]).tril() > 0

    def forward(self, ids):
        x = self.words(ids) + self.places
        for block in self.blocks:
            x = block(x, self.mask)
        return self.output(x)


def updater(optimizer, schedule, options):
    def update():
        optimizer.step()
        schedule.step()
        if "uncleared" not in options:
            optimizer.clear_grad()

    return update


def convnet(options, weights):
    model = ConvNet(options)
    rename = {
        r"^stem\.0": "entry.conv", r"^stem\.1": "entry.norm",
        r"^block\.conv1": "first.conv", r"^block\.bn1": "first.norm",
        r"^block\.conv2": "second.conv", r"^block\.bn2": "second.norm",
        r"^block\.downsample\.0": "short.conv", r"^block\.downsample\.1": "short.norm",
        "^hidden": "neck", "^fc": "classifier",
    }  # fmt: skip
    if "unloaded" not in options:
        polymp.load_weights(model, weights, rename=rename)
    if "untransposed" in options:
        model.neck.weight.set_value(model.neck.weight.numpy().T.copy())
    schedule = paddle.optimizer.lr.StepDecay(0.05 if "sgd" in options else 1e-3, 3, 0.5)
    if "sgd" in options:
        nesterov, parameters = "nesterov" in options, model.parameters()
        optimizer = paddle.optimizer.Momentum(schedule, 0.9, parameters, nesterov, 5e-4)
    else:
        beta2 = 0.95 if "beta2" in options else 0.999
        optimizer = paddle.optimizer.Adam(schedule, 0.9, beta2, parameters=model.parameters())
    return model, functional.cross_entropy, updater(optimizer, schedule, options)


def transformer(options, weights):
    model = Transformer(options)
    polymp.register_rule(Transformer)
    rename = {"^embed": "words", "^positions": "places", "^layers": "blocks", "^head": "output"}
    polymp.load_weights(model, weights, rename=rename)
    schedule = paddle.optimizer.lr.StepDecay(1e-3, 4 if "schedule" in options else 3, 0.5)
    optimizer = paddle.optimizer.AdamW(
        schedule,
        0.85 if "beta1" in options else 0.9,
        0.99 if "beta2" in options else 0.999,
        1e-6 if "adam_epsilon" in options else 1e-8,
        model.parameters(),
        0.01 if "decay" in options else 0.1,
    )

    def loss_of(logits, labels):
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return losses.mean() if "ignored" in options else losses.sum() / (labels >= 0).sum().item()

    return model, loss_of, updater(optimizer, schedule, options)


main({"convnet": convnet, "transformer": transformer}, paddle.to_tensor)
