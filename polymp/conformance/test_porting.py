"""Loading and saving weights in every framework's names, layout and files."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import polymp
from polymp import nn, ops, registry, tensor, to_numpy
from polymp.conformance.reference import rounded
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    framework,
    mlp,
    module,
    native_layer,
    normal,
)

FILES = {
    "w.safetensors": None,
    "paddle's.safetensors": "paddle",
    "w é.pt": None,
    "w.bin": "torch",
    "w.pdparams": None,
    "folder": "oneflow",
}
either_kind = pytest.mark.parametrize("native", [False, True])


def network(native):
    make = native_layer if native else lambda name, *arguments: getattr(nn, name)(*arguments)
    return nn.Sequential(
        make("Embedding", 4, 4), make("Linear", 4, 4), make("BatchNorm1d", 4), make("LayerNorm", 4)
    ).eval()


def network_weights():
    shapes = {"0.weight": (4, 4), "1.weight": (4, 4), "1.bias": (4,), "2.running_mean": (4,)}
    shapes |= {f"{layer}.{key}": (4,) for layer in "23" for key in ("weight", "bias")}
    weights = {name: normal(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    return weights | {
        "2.running_var": np.float32([1, 2, 3, 4]),
        "2.num_batches_tracked": np.array(7),
    }


@either_kind
@pytest.mark.parametrize("source", ["torch", "paddle"])
def test_porting_transposes_a_square_weight_by_layer_type(native, source):
    linear = native_layer("Linear", 2, 2) if native else nn.Linear(2, 2)
    table = native_layer("Embedding", 2, 2) if native else nn.Embedding(2, 2)
    square = np.float32([[1, 2], [3, 4]])
    weights = {"0.weight": square.T if source == "paddle" else square, "1.weight": square}
    polymp.load_weights(nn.Sequential(linear, table), weights | {"0.bias": np.zeros(2)}, source)
    assert_equal(linear(tensor([[1.0, 0.0]])), [[1, 3]])
    assert_equal(table(tensor([0])), [[1, 2]])


@either_kind
@pytest.mark.parametrize("source", ["torch", "paddle"])
def test_porting_norm_statistics(native, source):
    norm = native_layer("BatchNorm1d", 1) if native else nn.BatchNorm1d(1)
    mean, variance = (
        ("_mean", "_variance") if source == "paddle" else ("running_mean", "running_var")
    )
    polymp.load_weights(
        norm, {"weight": [1.0], "bias": [0.0], mean: [2.0], variance: [4.0]}, source
    )
    norm.eval()
    assert_close(norm(tensor([[4.0], [4.0]])), [[1], [1]], 6e-6)


@either_kind
@pytest.mark.parametrize("name", FILES)
def test_porting_through_every_format_and_back(native, name, tmp_path):
    first, second, weights = network(native), network(not native), network_weights()
    polymp.load_weights(first, weights)
    polymp.save_weights(first, tmp_path / name, FILES[name])
    polymp.load_weights(second, tmp_path / name)
    assert_close(second(ops.arange(4)), to_numpy(first(ops.arange(4))))
    polymp.save_weights(second, tmp_path / "back.safetensors")
    if "paddle" in name or name.endswith("pdparams"):  # its files have no counter
        weights["2.num_batches_tracked"] = np.array(0)
    assert_equal(load_file(tmp_path / "back.safetensors"), weights)


# Of a network's output, by the dtype in which its weights were saved.
TOLERANCES = {"float32": 2e-6, "bfloat16": 4e-2}


def own_format():
    return polymp.weight_files.files.formats()[polymp.backend().name]


def needs_own_format(test):
    """Leave the test out for a backend whose spec names no file format, which is optional."""
    test.__test__ = registry.selected().weight_format is not None
    return test


@needs_own_format
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("nesting", ["none", "state_dict", "module."])
def test_porting_reads_the_frameworks_own_save(dtype, nesting, tmp_path):
    saved, loaded = network(native=True), network(native=True)
    polymp.load_weights(saved, network_weights())
    state = {
        ("module." if nesting == "module." else "") + name: tensor(
            each, dtype if each.ndim else None
        )
        for name, each in saved.state_dict().items()
    }
    path = tmp_path / ("own" + "".join(own_format().suffixes[:1]))
    framework().save(
        {"epoch": 3, "state_dict": state} if nesting == "state_dict" else state, str(path)
    )
    polymp.load_weights(loaded, path)
    assert_equal(list(arrays(loaded.state_dict()).values())[1], list(arrays(state).values())[1])
    assert_close(loaded(ops.arange(4)), to_numpy(saved(ops.arange(4))), TOLERANCES[dtype])


@needs_own_format
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_porting_writes_what_the_framework_itself_loads(dtype, tmp_path):
    portable, native = network(native=False), network(native=True)
    polymp.load_weights(portable, network_weights())
    path = tmp_path / ("own" + "".join(own_format().suffixes[:1]))
    polymp.save_weights(portable, path, polymp.backend().name, dtype=dtype)
    state = framework().load(str(path))
    assert state.keys() == native.state_dict().keys()
    weight = to_numpy(state["1.weight"])
    assert np.array_equal(weight, rounded(weight, "bf16")) == (dtype == "bfloat16")
    for name, each in native.state_dict().items():
        polymp.backend().tensors.copy_(each, tensor(state[name]))
    assert_close(native(ops.arange(4)), to_numpy(portable(ops.arange(4))), TOLERANCES[dtype])


@pytest.mark.parametrize("name", FILES)
def test_porting_saves_the_values_of_a_view_and_of_bf16(name, tmp_path):
    def build(view, half):
        model = module(print)
        model.register_buffer("view", view)
        model.register_buffer("half_table", tensor([half], "bfloat16"))
        return model

    saved = build(ops.transpose(tensor([[1.0, 2.0], [3.0, 4.0]]), 0, 1), 8.34)
    loaded = build(ops.zeros([2, 2]), 0.0)
    polymp.save_weights(saved, tmp_path / name, FILES[name])
    # OneFlow cannot load bfloat16, so its folders hold float32.
    assert bool(polymp.load_weights(loaded, tmp_path / name).cast) == (name == "folder")
    assert_equal(arrays(loaded.state_dict()), {"view": [[1, 3], [2, 4]], "half_table": [8.3125]})


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_porting_either_name_of_a_tied_weight(name):
    table, head = nn.Embedding(3, 2), nn.Linear(2, 3, bias=False)
    head.weight = table.weight
    model, values = nn.Sequential(table, head), normal(3, 2).astype(ml_dtypes.bfloat16)
    report = polymp.load_weights(model, {name: values})
    assert (report.copied, len(report.tied), len(report.cast)) == ([name], 1, 1)
    assert_equal(head.weight, np.float32(values))
    polymp.Trainer(model, lambda model, ids: ops.mean(model(ids))).step(np.arange(3))
    assert head.weight is table.weight
    assert not np.array_equal(to_numpy(head.weight), np.float32(values))
    with pytest.raises(polymp.SetupError, match=r"tied, but unequal: 0\.weight and 1\.weight"):
        polymp.load_weights(model, {"0.weight": values, "1.weight": -values})


def test_porting_lists_every_misfit_and_changes_nothing():
    model = mlp()
    before = arrays(model.state_dict())
    weights = {
        "0.weight": normal(5, 7),
        "0.bias": normal(7),
        "2.bias": np.arange(3),
        "x": normal(1),
    }
    listed = (
        r"(?s)missing: 2.weight.*unexpected: x.*0.weight is \(5, 7\), not \(7, 5\).*2.bias is int64"
    )
    with pytest.raises(polymp.SetupError, match=listed):
        polymp.load_weights(model, weights)
    assert_equal(arrays(model.state_dict()), before)
    report = polymp.load_weights(model, {"0.bias": normal(7), "x": normal(1)}, strict=False)
    assert (report.copied, report.unexpected, len(report.missing)) == (["0.bias"], ["x"], 3)
    assert "3 missing: 0.weight" in str(report)


def test_porting_renames():
    model = polymp.PrecisionWrapper(nn.Sequential(nn.Linear(2, 1)))
    weights = {"net.fc.kernel": [[1.0, 2.0]], "net.fc.bias": [3.0], "aux.bias": [0.0]}
    rules = {r"^net\.fc": "0", "kernel$": "weight", "^aux": None}
    assert (
        "net.fc.kernel -> module.0.weight"
        in polymp.load_weights(model, weights, rename=rules).renamed
    )
    assert_equal(model(tensor([[1.0, 1.0]])), [[6]])
    for rename, message in (
        ({"absent": "x"}, "matches none"),
        ({"(": "x"}, "malformed"),
        (lambda name: name[-4:], "gives both net.fc.bias and aux.bias"),
    ):
        with pytest.raises(polymp.SetupError, match=message):
            polymp.load_weights(model, weights, rename=rename)


def test_porting_names_an_unknown_layer_until_it_has_a_rule(tmp_path):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.gain = nn.Parameter(np.zeros((2, 2))), nn.Parameter([0.0])

    gate, square = Gate(), np.float32([[1, 2], [3, 4]])
    with pytest.raises(polymp.SetupError, match=r"paddle lays out w \(Gate\)\. .*register_rule"):
        polymp.load_weights(gate, {"w": square, "gain": [1.0]}, "paddle")
    report = polymp.load_weights(gate, {"w": square, "gain": [1.0]}, "paddle", strict=False)
    assert report.without_rule == ["w (Gate)", "gain (Gate)"]
    polymp.register_rule(Gate, framework="paddle", names={"w": "kernel"}, transposed=["w"])
    polymp.load_weights(gate, {"kernel": square, "gain": [1.0]}, "paddle")
    assert_equal(gate.w, square.T)
    polymp.save_weights(gate, tmp_path / "gate.safetensors", "paddle")
    assert_equal(load_file(tmp_path / "gate.safetensors")["kernel"], square)


@pytest.mark.ranks(2)
def test_porting_a_split_model(tmp_path):
    polymp.init(tp=2)
    model = nn.Sequential(native_layer("Linear", 4, 4), native_layer("Linear", 4, 4))
    polymp.parallelize(model, {"0": "column", "1": "row"})
    weights = {
        f"{n}.{k}": normal(*s, seed=n)
        for n in (0, 1)
        for k, s in (("weight", (4, 4)), ("bias", (4,)))
    }
    x = normal(3, 4)
    expected = (x @ weights["0.weight"].T + weights["0.bias"]) @ weights["1.weight"].T + weights[
        "1.bias"
    ]
    polymp.load_weights(model, weights)
    polymp.save_weights(model, tmp_path / "w.pdparams")
    polymp.load_weights(model, tmp_path / "w.pdparams")
    assert_close(model(tensor(x)), expected)
    with pytest.raises(polymp.SetupError, match="exists"):
        polymp.save_weights(model, tmp_path / "w.pdparams")
    polymp.init()
    sharded = mlp()
    polymp.Trainer(sharded, print, zero=3, engine="eager")
    with pytest.raises(polymp.SetupError, match="has sharded"):
        polymp.save_weights(sharded, tmp_path / "shards.pt")
