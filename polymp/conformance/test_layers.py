"""The layers of `polymp.nn`, and the Llama."""

import copy

import numpy as np
import pytest

import polymp
from polymp import models, nn, ops, tensor
from polymp.conformance import reference as ref
from polymp.conformance.samples import arrays, assert_close, assert_equal, grad, mlp, normal


def test_layer_are_native_modules_with_pytorchs_names_and_layout():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    assert isinstance(model, polymp.backend().modules.base)
    assert {name: value.shape for name, value in arrays(model.state_dict()).items()} == {
        "0.weight": (3, 2),
        "0.bias": (3,),
        "1.weight": (3,),
        "1.bias": (3,),
        "1.running_mean": (3,),
        "1.running_var": (3,),
        "1.num_batches_tracked": (),
    }


@pytest.mark.ranks(1, 2)
def test_layer_initial_weights_depend_on_the_seed_alone():
    polymp.init(seed=7)
    nn.Linear(4, 4)
    uniform = np.random.default_rng([7, 0, 3]).random((3, 16), np.float32)
    assert_equal(nn.Linear(16, 3).weight, (uniform - 0.5) * 0.5)


def test_layer_batch_norm_keeps_pytorchs_statistics():
    layer, x = nn.BatchNorm2d(3), normal(4, 3, 2, 2) * 3 + 1
    layer(tensor(x))
    assert_close(layer.running_mean, 0.1 * x.mean((0, 2, 3)))
    assert_close(layer.running_var, 0.9 + 0.1 * x.var((0, 2, 3), ddof=1))
    layer.eval()(tensor(x))
    assert_equal(layer.num_batches_tracked, 1)


def test_layer_make_a_convolutional_network():
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1, bias=False),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Identity(),
    ).eval()
    x = normal(2, 2, 4, 4)
    features = np.maximum(ref.conv2d(x, polymp.to_numpy(model[0].weight), padding=1), 0)
    assert_close(model(tensor(x)), ref.windows(features, 2, 2, 0).max((4, 5)).mean((2, 3)))


def test_layer_attention():
    layer, x = nn.Attention(6, 3, causal=True, bias=False), normal(2, 4, 6)
    weights = arrays(layer.state_dict())
    heads = [(x @ weights[f"{n}_proj.weight"].T).reshape(2, 4, 3, 2).swapaxes(1, 2) for n in "qkv"]
    mixed = ref.attention(*heads, ref.causal_bias(4, 4)).swapaxes(1, 2).reshape(x.shape)
    assert_close(layer(tensor(x)), mixed @ weights["o_proj.weight"].T)


def test_layer_containers():
    model = mlp()
    assert len(model) == 3
    assert [type(layer) for layer in model[1:]] == [nn.Tanh, nn.Linear]
    named = nn.ModuleDict({"body": model, "extra": nn.ModuleList([nn.Linear(1, 1)])})
    assert list(named) == ["body", "extra"]
    assert len(list(named.parameters())) == 6
    x = tensor(normal(2, 5))
    assert_equal(copy.deepcopy(named)["body"](x), polymp.to_numpy(model(x)))


@pytest.mark.parametrize("tied", [False, True])
def test_layer_llama_matches_numpy(tied):
    config = models.LlamaConfig(11, 16, 24, 2, 4, 2, tie_word_embeddings=tied, mlp_bias=tied)
    model, rows = models.Llama(config), np.random.default_rng(0).integers(0, 11, (2, 6))
    tokens, targets = rows[:, :-1], rows[:, 1:]
    loss = models.next_token_loss(model, {"tokens": tensor(tokens), "targets": tensor(targets)})
    loss.backward()
    weights = arrays(model.state_dict())
    assert_close(loss, ref.llama_loss(weights, config, tokens, targets), 5e-6)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    for name, parameter in model.named_parameters():
        direction = normal(*parameter.shape).astype(np.float64)

        def moved(distance, name=name, direction=direction):
            changed = {**weights, name: weights[name] + distance * direction}
            if tied:
                changed["lm_head.weight"] = changed["model.embed_tokens.weight"]
            return ref.llama_loss(changed, config, tokens, targets)

        assert_close((grad(parameter) * direction).sum(), ref.gradient(moved, 0.0), 2e-5)
    assert ops.dtype(loss) == "float32"
