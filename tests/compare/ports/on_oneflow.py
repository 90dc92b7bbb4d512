"""Ports of on_torch.py's models to OneFlow, with other names. An option plants a fault."""

import oneflow as flow
from driver import HEADS, LENGTH, VOCABULARY, WIDTH, main
from oneflow import nn
from oneflow.nn import functional

import polymp


class Residual(nn.Module):
    def __init__(self, branch, shortcut):
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


def conv_net(options):
    branch = nn.Sequential(
        nn.Conv2d(8, 12, 3, 2, 1, bias=False),
        nn.BatchNorm2d(12, momentum=0.9 if "momentum" in options else 0.1),
        nn.ReLU(inplace=True),
        nn.Conv2d(12, 12, 3, 1, 1, bias=False),
        nn.BatchNorm2d(12),
    )
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout2d(0.2),
        Residual(branch, nn.Sequential(nn.Conv2d(8, 12, 1, 2, bias=False), nn.BatchNorm2d(12))),
        nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
        nn.Linear(12, 12), nn.GELU(), nn.Dropout(0.25), nn.Linear(12, 5),
    )  # fmt: skip


class Attention(nn.Module):
    """OneFlow has no attention layer."""

    def __init__(self, options):
        super().__init__()
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )
        self.drop = nn.Dropout(0.3 if "attention_rate" in options else 0.1)
        self.register_buffer("mask", flow.triu(flow.full((LENGTH, LENGTH), -1e9), 1), False)

    def forward(self, x):
        key, value, query = (
            layer(x).reshape(-1, LENGTH, HEADS, WIDTH // HEADS).transpose(1, 2)
            for layer in (self.k_proj, self.v_proj, self.q_proj)
        )
        scores = flow.matmul(query, key.transpose(2, 3)) / (WIDTH // HEADS) ** 0.5 + self.mask
        heads = flow.matmul(self.drop(scores.softmax(-1)), value)
        return self.out_proj(heads.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.attention, self.drop = Attention(options), nn.Dropout(0.1)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 32),
            nn.GELU("tanh" if "gelu" in options else "none"),
            nn.Dropout(0.0 if "undropped" in options else 0.1),
            nn.Linear(32, WIDTH),
        )
        self.after_mlp = nn.LayerNorm(WIDTH, 1e-12 if "epsilon" in options else 1e-5)
        self.after_attention = nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = self.after_attention(x + self.drop(self.attention(x)))
        return self.after_mlp(x + self.drop(self.mlp(x)))


class Transformer(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.tokens, self.offsets = (
            nn.Embedding(VOCABULARY, WIDTH),
            nn.Parameter(flow.zeros(LENGTH, WIDTH)),
        )
        self.body = nn.Sequential(Block([]), Block(options))
        self.logits = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        return self.logits(self.body(self.tokens(ids) + self.offsets))


def prepared(model, optimizer):
    schedule = flow.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    def update():
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    def loss_of(logits, labels):
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

    return model, loss_of, update


def convnet(options, weights):
    model = conv_net(options)
    rename = {
        r"^stem\.": "", r"^block\.downsample": "4.shortcut",
        r"^block\.conv1": "4.branch.0", r"^block\.bn1": "4.branch.1",
        r"^block\.conv2": "4.branch.3", r"^block\.bn2": "4.branch.4",
        "^hidden": "8", "^fc": "11",
    }  # fmt: skip
    polymp.load_weights(model, weights, rename=rename)
    return prepared(model, flow.optim.Adam(model.parameters(), 1e-3))


def transformer(options, weights):
    model = Transformer(options)
    rename = {
        "^embed": "tokens", "^positions": "offsets", "^layers": "body", "^head": "logits",
        "self_attn": "attention", "linear1": "mlp.0", "linear2": "mlp.3",
        "norm1": "after_attention", "norm2": "after_mlp",
    }  # fmt: skip
    polymp.load_weights(model, weights, rename=rename)
    betas = 0.9, 0.95 if "beta2" in options else 0.999
    return prepared(model, flow.optim.AdamW(model.parameters(), 1e-3, betas, weight_decay=0.1))


main({"convnet": convnet, "transformer": transformer}, flow.tensor)
