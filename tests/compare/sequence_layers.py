"""sequence_layers.py FOLDER: ports attention and recurrent layers, and saves their outputs.

The script loads every file that the other frameworks have left in FOLDER: with `load_weights` what
they saved themselves, and with its framework's own loader what `save_weights` wrote for it. Then it
leaves such files of its own. Each output is saved as `<layer>/<whose weights>/<way>`.
"""

import importlib
import sys
from pathlib import Path

import numpy as np

import polymp

name, folder = polymp.backend().name, Path(sys.argv[1])
framework = importlib.import_module(name)
nn, is_paddle = framework.nn, name == "paddle"
ENDINGS = {"torch": ".pt", "paddle": ".pdparams", "oneflow": ""}
random = np.random.default_rng(0)
x, memory, keys, values = (
    polymp.tensor(random.standard_normal(shape))
    for shape in [(2, 3, 4), (2, 5, 4), (2, 5, 6), (2, 5, 2)]
)


def recurrent_layers():
    """Input and hidden sizes are equal, so that a wrong layout would not show as a wrong shape."""
    simple = "SimpleRNN" if is_paddle else "RNN"
    one_way = {} if is_paddle else {"batch_first": True}
    both_ways = {"direction": "bidirect"} if is_paddle else {"bidirectional": True, **one_way}
    layers = {}
    for label, kind in (("rnn", simple), ("lstm", "LSTM"), ("gru", "GRU")):
        layers[f"{label}_forward"] = getattr(nn, kind)(4, 4, 2, **one_way), [x]
        layers[f"{label}_both"] = getattr(nn, kind)(4, 4, 2, **both_ways), [x]
        start = (x[:, 1], x[:, 2]) if label == "lstm" else x[:, 1]
        layers[f"{label}_cell"] = getattr(nn, f"{kind}Cell")(4, 4), [x[:, 0], start]
    layers["projected"] = nn.LSTM(4, 4, 2, proj_size=3, **both_ways), [x]
    return layers


class Attention(polymp.nn.Module):
    """Written by hand, since OneFlow has no attention layer."""

    def __init__(self, width, heads, kdim=4, vdim=4, bias=True):
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(size, width, bias) for size in (width, kdim, vdim, width)
        )

    def forward(self, *inputs):
        parts = (
            layer(each).reshape(*each.shape[:2], self.heads, -1).transpose(1, 2)
            for layer, each in zip((self.q_proj, self.k_proj, self.v_proj), inputs, strict=True)
        )
        return self.out_proj(polymp.ops.attention(*parts).transpose(1, 2).flatten(2))


def attention_layers():
    batch_first = {"batch_first": True} if name == "torch" else {}
    kind = getattr(nn, "MultiHeadAttention" if is_paddle else "MultiheadAttention", Attention)
    no_bias = {"bias_attr" if is_paddle else "bias": False}
    return {
        "plain": (kind(4, 2, **batch_first), [x, memory, memory]),
        "no_bias": (kind(4, 2, **batch_first, **no_bias), [x, memory, memory]),
        "other_widths": (kind(4, 2, kdim=6, vdim=2, **batch_first), [x, keys, values]),
    }


def transformer_layers():
    options = {"dim_feedforward": 4, "dropout": 0.0} | ({} if is_paddle else {"batch_first": True})
    return {
        "encoder_layer": (nn.TransformerEncoderLayer(4, 2, **options), [x]),
        "decoder_layer": (nn.TransformerDecoderLayer(4, 2, **options), [x, memory]),
        "transformer": (nn.Transformer(4, 2, 2, 2, **options), [memory, x]),
    }


def randomise(model):
    for each in model.parameters():
        drawn = random.standard_normal(tuple(each.shape)) / 2
        polymp.backend().tensors.copy_(each, polymp.tensor(drawn))


def load_natively(model, path):
    state = framework.load(str(path))
    result = model.set_state_dict(state) if is_paddle else model.load_state_dict(state)
    missing, unexpected = result
    # Paddle's second names for an LSTM with a projection are wrong, so the file has none of them.
    assert [key for key in missing if not key.startswith("projected.")] == unexpected == [], result


def record(layers, label):
    for key, (layer, inputs) in layers.items():
        result = layer(*inputs)
        outputs[f"{key}/{label}"] = polymp.to_numpy(
            result[0] if isinstance(result, tuple) else result
        )


groups, outputs = {"recurrent": recurrent_layers(), "attention": attention_layers()}, {}
if name == "oneflow":
    polymp.register_rule(Attention, like="attention")
else:
    groups["transformer"] = transformer_layers()
for group, layers in groups.items():
    model = polymp.nn.ModuleDict({key: layer for key, (layer, _) in layers.items()})
    model.eval()
    for other, ending in ENDINGS.items():
        if other != name and (saved := folder / f"{group}-{other}{ending}").exists():
            randomise(model)
            polymp.load_weights(model, saved)
            record(layers, f"{other}/load_weights")
            if (group, name) != ("attention", "oneflow"):
                randomise(model)
                load_natively(model, folder / f"{group}-{other}-for-{name}{ENDINGS[name]}")
                record(layers, f"{other}/save_weights")
    if not (own := folder / f"{group}-{name}{ENDINGS[name]}").exists():
        randomise(model)
        record(layers, f"{name}/own")
        framework.save(model.state_dict(), str(own))
        for other, ending in ENDINGS.items():
            polymp.save_weights(model, folder / f"{group}-{name}-for-{other}{ending}", other)
for key, output in outputs.items():
    (folder / key).mkdir(parents=True, exist_ok=True)
    np.save(folder / key / name, output)
