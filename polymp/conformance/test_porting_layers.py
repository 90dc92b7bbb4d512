"""Porting attention and recurrent layers, whose tensors the frameworks group differently."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import polymp
from polymp import nn, tensor, to_numpy
from polymp.conformance.samples import (
    assert_close,
    assert_equal,
    framework,
    module,
    native_layer,
    normal,
)

WIDTH, HEADS = 4, 2
ROLES = ("q_proj", "k_proj", "v_proj")
# Each way to store attention, with the framework whose layout it has.
GROUPINGS = {"packed": "torch", "split": "torch", "paddle": "paddle"}


def attention_weights(grouping, bias=True):
    weights = {
        f"{layer}.{key}": normal(*shape, seed=seed)
        for seed, layer in enumerate((*ROLES, "out_proj"))
        for key, shape in [("weight", (WIDTH, WIDTH)), ("bias", (WIDTH,))][: 1 + bias]
    }
    if grouping == "packed":
        for key in ["weight", "bias"][: 1 + bias]:
            weights[f"in_proj_{key}"] = np.concatenate([weights.pop(f"{r}.{key}") for r in ROLES])
    return {name: each.T if grouping == "paddle" else each for name, each in weights.items()}


def attended(x, bias):
    weights = attention_weights("split", bias)

    def project(layer, rows):
        return rows @ weights[f"{layer}.weight"].T + weights.get(f"{layer}.bias", 0)

    q, k, v = (project(role, x).reshape(len(x), HEADS, -1).swapaxes(0, 1) for role in ROLES)
    scores = np.exp(np.float64(q @ k.swapaxes(1, 2)) / np.sqrt(WIDTH / HEADS))
    heads = scores / scores.sum(-1, keepdims=True) @ v
    return project("out_proj", heads.swapaxes(0, 1).reshape(x.shape))


def attention(width, heads, bias, native=True):
    """The framework's own layer if it has one, and a function that runs it on one sequence."""
    known = framework().nn
    if native and hasattr(known, "MultiHeadAttention"):
        layer = known.MultiHeadAttention(width, heads, bias_attr=None if bias else False)
    elif native and hasattr(known, "MultiheadAttention"):
        layer = known.MultiheadAttention(width, heads, bias=bias, batch_first=True)
        layer.to(polymp.current_mesh().device)
        return layer, lambda rows: layer(*[tensor([rows])] * 3)[0][0]
    else:
        layer = nn.Attention(width, heads, bias=bias)
    return layer, lambda rows: layer(tensor([rows]))[0]


def test_porting_packed_attention_keeps_the_order_of_query_key_and_value():
    layer, run = attention(2, 1, bias=False)
    packed = np.arange(12.0).reshape(6, 2)
    polymp.load_weights(layer, {"in_proj_weight": packed, "out_proj.weight": np.eye(2)})
    assert_equal(run([[1.0, 0.0]]), [[8, 10]])


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_porting_attention_of_any_grouping(native, bias, grouping):
    (layer, run), x = attention(WIDTH, HEADS, bias, native), normal(3, WIDTH) / 2
    polymp.load_weights(layer, attention_weights(grouping, bias), GROUPINGS[grouping])
    assert_close(run(x), attended(x, bias), 1e-5)


def test_porting_saves_attention_as_the_targets_own_layer_has_it(tmp_path):
    layer, _ = attention(WIDTH, HEADS, bias=True)
    if isinstance(layer, nn.Attention):  # this framework has none, so describe a hand-written one
        layer = module(print, **{name: nn.Linear(WIDTH, WIDTH) for name in (*ROLES, "out_proj")})
        polymp.register_rule(type(layer), like="attention")
    polymp.load_weights(layer, attention_weights("split"))
    for grouping in ("packed", "paddle"):
        polymp.save_weights(layer, tmp_path / f"{grouping}.safetensors", GROUPINGS[grouping])
        assert_equal(load_file(tmp_path / f"{grouping}.safetensors"), attention_weights(grouping))


def test_porting_saves_other_projections_under_their_own_names(tmp_path):
    layer = nn.Attention(WIDTH, HEADS)
    polymp.save_weights(layer, tmp_path / "w.safetensors")
    assert load_file(tmp_path / "w.safetensors").keys() == layer.state_dict().keys()


def test_porting_renames_before_joining_and_after_splitting():
    own_names = dict(zip((*ROLES, "out_proj"), ("query", "key", "value", "dense"), strict=True))
    written = module(print, **{name: nn.Linear(WIDTH, WIDTH) for name in own_names.values()})
    report = polymp.load_weights(written, attention_weights("packed"), rename=own_names)
    assert "in_proj_weight -> key.weight" in report.renamed
    (layer, run), x = attention(WIDTH, HEADS, bias=True), normal(3, WIDTH) / 2
    back = {new: old for old, new in own_names.items()}
    polymp.load_weights(layer, written.state_dict(), "torch", rename=back)
    assert_close(run(x), attended(x, bias=True), 1e-5)


def test_porting_loses_no_part_of_a_packed_tensor_silently():
    layer, packed = nn.Attention(WIDTH, HEADS), attention_weights("packed")
    dropped = polymp.load_weights(layer, packed, rename={"in_proj_bias": None}, strict=False)
    assert dropped.missing == [f"{role}.bias" for role in ROLES]
    with pytest.raises(polymp.SetupError, match=r"third of in_proj_weight is \(2, 4\), not \(4, 4"):
        polymp.load_weights(layer, packed | {"in_proj_weight": normal(6, WIDTH)})
    layer.v_proj = nn.Linear(WIDTH, WIDTH, bias=False)
    with pytest.raises(polymp.SetupError, match=r"unexpected: in_proj_bias$"):
        polymp.load_weights(layer, packed)


def test_porting_fills_no_second_layer_from_a_tensor_that_has_its_own():
    model = module(print, out_proj=nn.Linear(2, 2, False), o_proj=nn.Linear(2, 2, False))
    with pytest.raises(polymp.SetupError, match=r"missing: o_proj\.weight$"):
        polymp.load_weights(model, {"out_proj.weight": np.eye(2)})


@pytest.mark.ranks(2)
def test_porting_packed_attention_into_a_split_model():
    polymp.init(tp=2)
    (layer, run), x = attention(WIDTH, HEADS, bias=True, native=False), normal(3, WIDTH) / 2
    polymp.parallelize(layer, {**dict.fromkeys(ROLES, "column"), "o_proj": "row"})
    polymp.load_weights(layer, attention_weights("packed"))
    assert_close(run(x), attended(x, bias=True), 1e-5)


def test_porting_refuses_if_only_square_matrices_could_tell_the_layout(tmp_path):
    square, path = np.float32([[1, 2], [3, 4]]), tmp_path / "w.safetensors"
    save_file({"weight": square}, path)  # as `paddle.save` does, with no word on the format
    layer = nn.Linear(2, 2, bias=False)
    with pytest.raises(polymp.SetupError, match=r'transposed: weight.*source="torch".*paddle'):
        polymp.load_weights(layer, path)
    polymp.load_weights(layer, path, "paddle")
    assert_equal(layer.weight, square.T)
    polymp.load_weights(nn.Embedding(2, 2), path)
    save_file({"weight": square}, path, {"format": "pt"})
    polymp.load_weights(layer, path)
    assert_equal(layer.weight, square)
    save_file({"weight": square}, tmp_path / "w.pdparams")
    polymp.load_weights(layer, tmp_path / "w.pdparams")
    assert_equal(layer.weight, square.T)
    save_file({"0.weight": square, "1.weight": normal(3, 2)}, path)
    polymp.load_weights(nn.Sequential(layer, nn.Linear(2, 3, bias=False)), path)


def test_porting_reads_a_state_dict_in_the_layout_of_its_own_layers():
    makers, x = (
        [lambda: nn.Linear(4, 4), lambda: native_layer("Linear", 4, 4)],
        tensor(normal(2, 4)),
    )
    for first, second in ((a(), b()) for a in makers for b in makers):
        polymp.load_weights(second, first.state_dict())
        assert_close(second(x), to_numpy(first(x)))


def test_porting_says_if_the_weights_fit_in_another_layout():
    with pytest.raises(polymp.SetupError, match=r'fits as paddle.*source="paddle"'):
        polymp.load_weights(nn.Linear(2, 3, bias=False), {"weight": normal(2, 3)})
