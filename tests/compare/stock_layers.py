"""stock_layers.py FILE_IN|- FILE_OUT TARGET: ports one of each stock layer, and prints results."""

import importlib
import json
import sys

import numpy as np

import polymp

name = polymp.backend().name
framework = importlib.import_module(name)
nn, is_paddle = framework.nn, name == "paddle"
major = {"time_major": True} if is_paddle else {}
affine = {} if is_paddle else {"affine": True}
layers = {
    "linear": nn.Linear(3, 3),
    "conv": (nn.Conv1D if is_paddle else nn.Conv1d)(3, 3, 3),
    "deconv": (nn.Conv1DTranspose if is_paddle else nn.ConvTranspose1d)(3, 3, 3),
    "batch": (nn.BatchNorm1D if is_paddle else nn.BatchNorm1d)(3),
    "instance": (nn.InstanceNorm1D if is_paddle else nn.InstanceNorm1d)(3, **affine),
    "layer": nn.LayerNorm([3, 3]),
    "group": nn.GroupNorm(1, 3),
    "prelu": nn.PReLU(3),
    "lstm": nn.LSTM(3, 3, 2, **major),
    "gru": nn.GRU(3, 3, **major),
}
model, random = polymp.nn.ModuleDict(layers), np.random.default_rng(0)
if sys.argv[1] == "-":
    for each in model.state_dict().values():
        polymp.backend().tensors.copy_(each, polymp.tensor(random.random(tuple(each.shape))))
else:
    polymp.load_weights(model, sys.argv[1])
polymp.save_weights(model, sys.argv[2], sys.argv[3])
model.eval()
x = polymp.tensor(np.random.default_rng(1).standard_normal((3, 3, 3)))
results = {key: layer(x) for key, layer in layers.items()}
print(
    json.dumps(
        {
            k: polymp.to_numpy(y[0] if isinstance(y, tuple) else y).ravel().tolist()
            for k, y in results.items()
        }
    )
)
