"""Weight files that hold more than plain tensors, or lie among the leftovers of earlier saves."""

import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import polymp
from polymp.cli import app

VALUES = torch.tensor([[0.5, -2.0], [3.0, 4.0]])
HOSTILE, ESCAPED = "a\x1b[2Jb\x07c\rd", r"a\x1b[2Jb\x07c\rd"


def annotated(tensor):
    tensor = tensor.clone()
    tensor.note = "an attribute"
    return tensor


def holding(**buffers):
    model = torch.nn.Linear(2, 2)
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


def convert(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)], catch_exceptions=False).stdout


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


TENSORS = {
    "complex64": lambda: torch.complex(VALUES, -VALUES),
    "complex128": lambda: torch.complex(VALUES, -VALUES).to(torch.complex128),
    "conjugate": lambda: torch.complex(VALUES, -VALUES).conj(),
    "negative": lambda: torch.complex(VALUES, -VALUES).conj().imag,
    "e4m3": lambda: VALUES.to(torch.float8_e4m3fn).T,
    "e5m2": lambda: VALUES.to(torch.float8_e5m2)[1],
    "attribute": lambda: annotated(VALUES),
    "empty": lambda: torch.empty(0, 3),
}
LEFT_OUT = {
    "empty array": lambda: np.empty((0, 3)),
    "complex array": lambda: np.ones(2, complex),
    "uint16": lambda: torch.ones(2, dtype=torch.uint16),
    "bits": lambda: torch.empty(2, dtype=torch.bits8),
    "sparse": VALUES.to_sparse,
    "quantized": lambda: torch.quantize_per_tensor(VALUES, 0.1, 0, torch.qint32),
    "meta": lambda: torch.empty(2, device="meta"),
    "keyed by tensors": lambda: {VALUES: {"step": 1}},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kind", TENSORS)
def test_an_unusual_tensor_loads_into_a_model_that_has_it(tmp_path, kind, zipped):
    saved = holding(extra=TENSORS[kind]())
    loaded = holding(extra=torch.zeros(saved.extra.shape, dtype=saved.extra.dtype))
    state = saved.state_dict() | {"extra": saved.extra}
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    polymp.load_weights(loaded, tmp_path / "a.pt")
    assert_same(loaded, saved)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kind", TENSORS | LEFT_OUT)
def test_nothing_beside_the_weights_keeps_them_from_loading(tmp_path, kind, zipped):
    saved, loaded = holding(), holding()
    content = {"extra": (TENSORS | LEFT_OUT)[kind](), "model": saved.state_dict()}
    torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    polymp.load_weights(loaded, tmp_path / "a.pt")
    assert_same(loaded, saved)


@pytest.mark.parametrize("way", ["safetensors", "state dict", "a.pt", "a.pdparams"])
def test_complex_and_fp8_buffers_load_from_every_source(tmp_path, way):
    buffers = {kind: TENSORS[kind]().contiguous() for kind in ("complex64", "e4m3", "e5m2")}
    saved = holding(**buffers)
    loaded = holding(**{name: torch.zeros_like(each) for name, each in buffers.items()})
    source = saved.state_dict() if way == "state dict" else tmp_path / f"a.{way}"
    if way == "safetensors":
        save_file(saved.state_dict(), source, {"format": "pt"})
    elif way != "state dict":
        polymp.save_weights(saved, source)
    polymp.load_weights(loaded, source)
    assert_same(loaded, saved)


def test_fp8_is_cast_to_a_wider_float_but_complex_is_not(tmp_path):
    layer = torch.nn.Linear(2, 2, bias=False)
    torch.save({"weight": VALUES.to(torch.float8_e4m3fn)}, tmp_path / "a.pt")
    assert polymp.load_weights(layer, tmp_path / "a.pt").cast == [
        "weight (float8_e4m3fn -> float32)"
    ]
    assert torch.equal(layer.weight, VALUES)
    with pytest.raises(polymp.SetupError, match="weight is complex64, not float32"):
        polymp.load_weights(layer, {"weight": TENSORS["complex64"]()})


def test_a_file_without_checksums_loads_and_a_wrong_checksum_is_refused(tmp_path):
    saved, loaded = holding(), holding()
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(saved.state_dict(), tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    polymp.load_weights(loaded, tmp_path / "a.pt")
    assert_same(loaded, saved)
    torch.save(saved.state_dict(), tmp_path / "b.pt")
    data = (tmp_path / "b.pt").read_bytes()
    (tmp_path / "b.pt").write_bytes(data.replace(saved.bias.detach().numpy().tobytes(), bytes(8)))
    with pytest.raises(polymp.SetupError, match="Bad CRC"):
        polymp.load_weights(loaded, tmp_path / "b.pt")


@pytest.mark.parametrize("shard_is_left", [False, True])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin"]
)
def test_a_whole_file_wins_over_a_stale_index(tmp_path, name, shard_is_left):
    saved, loaded, shard = holding(), holding(), name.replace(".", "-00001-of-00001.")
    save = torch.save if name.endswith("bin") else lambda *both: save_file(*both, {"format": "pt"})
    save(saved.state_dict(), tmp_path / name)
    index = {"weight_map": dict.fromkeys(saved.state_dict(), shard)}
    (tmp_path / f"{name}.index.json").write_text(json.dumps(index))
    if shard_is_left:
        save(holding().state_dict(), tmp_path / shard)
    polymp.load_weights(loaded, tmp_path)
    assert_same(loaded, saved)


@pytest.mark.parametrize("compiled", ["saved", "loaded"])
def test_names_from_a_compiled_layer_load_without_it(tmp_path, compiled):
    models = {side: torch.nn.Sequential(holding(), holding()) for side in ("saved", "loaded")}
    weights = {side: list(model.parameters()) for side, model in models.items()}
    models[compiled][1] = torch.compile(models[compiled][1])
    torch.save(models["saved"].state_dict(), tmp_path / "a.pt")
    polymp.load_weights(models["loaded"], tmp_path / "a.pt")
    torch.testing.assert_close(weights["loaded"], weights["saved"], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["absent/model.pt", "absent/model.safetensors", "a/b/c", "runs/a"])
def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, name):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(polymp.SetupError, match=f"^{name} does not exist"):
        polymp.load_weights(holding(), name)


def test_control_characters_in_names_are_escaped_in_every_report_and_error(tmp_path):
    def said(action, *arguments, **options):
        with pytest.raises(polymp.SetupError) as error:
            action(*arguments, **options)
        return str(error.value)

    source, model = tmp_path / "a.pt", torch.nn.ModuleDict({HOSTILE: holding()})
    torch.save(model.state_dict(), source)
    (tmp_path / "code.pdparams").write_bytes(b"\x80\x02c" + HOSTILE.encode() + b"\nf\n.")
    with pytest.warns(match="names code") as caught:
        said(polymp.load_weights, model, tmp_path / "code.pdparams")
    for text in (
        convert(source, tmp_path / "b.pdparams", "--linear", "*"),
        convert(source, tmp_path / f"{HOSTILE}.safetensors"),
        said(convert, source, tmp_path / "c.pdparams"),
        said(convert, source, tmp_path / "c.pt", "--rename", ".+=x"),
        said(polymp.load_weights, holding(), source),
        str(polymp.load_weights(holding(), source, strict=False)),
        str(caught[0].message),
    ):
        assert ESCAPED in text
        assert text.replace("\n", "").isprintable()
    assert f"{HOSTILE}.weight" in pickle.loads((tmp_path / "b.pdparams").read_bytes())


def test_convert_regroups_attention_and_recurrent_layers_without_the_model(tmp_path):
    decoder, lstm = torch.nn.TransformerDecoderLayer(4, 2, 4), torch.nn.LSTM(4, 4, 2, proj_size=3)
    model = torch.nn.ModuleDict({"decoder": decoder, "lstm": lstm})
    torch.save(model.state_dict(), tmp_path / "a.pt")
    convert(tmp_path / "a.pt", tmp_path / "b.safetensors", "--to", "paddle", "--linear", "linear?")
    convert(tmp_path / "b.safetensors", tmp_path / "b.pdparams")
    written = pickle.loads((tmp_path / "b.pdparams").read_bytes())
    keys = decoder.multihead_attn.in_proj_weight.detach()[4:8]
    assert np.array_equal(written["decoder.cross_attn.k_proj.weight"], keys.T)
    assert np.array_equal(written["lstm.1.cell.weight_ho"], lstm.weight_hr_l1.detach().T)
    convert(tmp_path / "b.safetensors", tmp_path / "back.pt")
    torch.testing.assert_close(torch.load(tmp_path / "back.pt"), model.state_dict(), rtol=0, atol=0)


def test_convert_refuses_if_the_source_does_not_say_whose_layout_it_has(tmp_path):
    save_file({"fc.weight": VALUES}, tmp_path / "a.safetensors")
    with pytest.raises(polymp.SetupError, match=r"fc.weight.*--from torch"):
        convert(tmp_path / "a.safetensors", tmp_path / "b.pdparams", "--linear", "fc")


def test_convert_leaves_no_tensor_out(tmp_path):
    quantized = torch.quantize_per_tensor(VALUES, 0.1, 0, torch.qint8)
    state = {"plain": VALUES, "sparse": VALUES.to_sparse(), "packed": (quantized, None)}
    torch.save(state, tmp_path / "a.pt")
    with pytest.raises(polymp.SetupError, match="does not read: sparse, packed"):
        convert(tmp_path / "a.pt", tmp_path / "b.safetensors")


def test_a_checkpoint_without_its_frozen_weights_says_so(tmp_path):
    model = holding()
    model.weight.requires_grad_(False)
    trainer = polymp.Trainer(model, lambda model, x: model(x).sum())
    trainer.step(VALUES)
    trainer.save(tmp_path / "run", include_frozen=False)
    with pytest.raises(polymp.SetupError, match=r"(?s)missing: weight.*leaves out 1 frozen"):
        polymp.load_weights(loaded := holding(), tmp_path / "run")
    polymp.load_weights(loaded, tmp_path / "run", strict=False)
    assert torch.equal(loaded.bias, model.bias)
    done = CliRunner().invoke(app, ["convert", str(tmp_path / "run"), str(tmp_path / "a.pt")])
    assert "leaves out 1 frozen" in done.output
    assert list(torch.load(tmp_path / "a.pt")) == ["bias"]


def test_attention_with_key_and_value_biases_is_refused_for_paddle(tmp_path):
    layer = torch.nn.MultiheadAttention(4, 2, add_bias_kv=True)
    with pytest.raises(polymp.SetupError, match=r"no counterpart to bias_k, bias_v.*add_bias_kv"):
        polymp.save_weights(layer, tmp_path / "a.pdparams")
