"""`polymp port`, and the examples that it makes up for models of transformers."""

import json
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import polymp
from polymp.cli import app
from polymp.models.hub import ModelFiles
from polymp.models.pretrained import load_language_model
from polymp.porting import pretrained
from polymp.porting.loading import load_model
from polymp.porting.writing import checksum_of

NET = """
import torch
def net():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh())
x = torch.linspace(-1, 1, 6).reshape(2, 3)
def with_tensor(): return net(), x
def with_tuple(): return net(), (x,)
def with_dict(): return net(), {"input": x}
def with_array(): return net(), x.numpy()
def reversed_pair(): return x, (x,)
"""
BLOCK = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = BLOCK | {"vocab_size": 20}
VIT = BLOCK | {"image_size": 8, "patch_size": 4}
MULTI_LABEL = VIT | {"problem_type": "multi_label_classification"}
T5 = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
WHISPER = {"vocab_size": 20, "pad_token_id": 0, "d_model": 12, "max_source_positions": 6}
WAV2VEC = BLOCK | {"conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 2}
RESNET = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
DETR = {"backbone_config": RESNET, "d_model": 8, "encoder_layers": 1, "decoder_layers": 1}
TEXT = "input_ids attention_mask"
# Each class and its settings, with the arguments that its example should have.
HEADS = [
    ("GPT2LMHeadModel", BERT, f"{TEXT} labels"),
    ("LlamaForCausalLM", BERT, f"{TEXT} labels"),
    ("BertModel", BERT, f"{TEXT} token_type_ids"),
    ("BertForMaskedLM", BERT, f"{TEXT} token_type_ids labels"),
    ("BertForTokenClassification", BERT, f"{TEXT} token_type_ids labels"),
    ("BertForMultipleChoice", BERT, f"{TEXT} token_type_ids labels"),
    ("BertForQuestionAnswering", BERT, f"{TEXT} token_type_ids start_positions end_positions"),
    ("BertForSequenceClassification", BERT, f"{TEXT} token_type_ids labels"),
    ("BertForSequenceClassification", BERT | {"num_labels": 1}, f"{TEXT} token_type_ids labels"),
    ("ViTForImageClassification", MULTI_LABEL, "pixel_values labels"),
    ("T5ForConditionalGeneration", T5, f"{TEXT} decoder_input_ids labels"),
    ("WhisperForConditionalGeneration", WHISPER, "input_features decoder_input_ids labels"),
    ("DetrForObjectDetection", DETR, "pixel_values"),
    ("Wav2Vec2ForCTC", WAV2VEC, "input_values"),
    ("Wav2Vec2ForSequenceClassification", WAV2VEC, "input_values labels"),
    ("CLIPModel", {"text_config": BERT, "vision_config": VIT}, f"{TEXT} pixel_values"),
]  # fmt: skip


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def port(arguments):
    return CliRunner().invoke(app, ["port", *arguments.split()], catch_exceptions=False).output


def tiny(name, settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings)).eval()


@pytest.mark.parametrize(("name", "settings", "arguments"), HEADS)
def test_the_example_suits_the_models_head(name, settings, arguments):
    model = tiny(name, settings)
    example = pretrained.example_for(model)
    assert list(example) == arguments.split()
    result = model(**{key: torch.tensor(values) for key, values in example.items()})
    assert ("loss" in result) == arguments.endswith(("labels", "positions"))
    assert result[0].isfinite().all()


def test_a_model_whose_input_is_unknown_is_pointed_to_a_function():
    model = tiny("PatchTSTModel", {"d_model": 4, "num_hidden_layers": 1})
    with pytest.raises(polymp.SetupError, match=r"past_values of a PatchTSTModel.*FILE\.py"):
        pretrained.example_for(model)


def test_a_transformers_folder_is_ported_in_float32_as_the_class_it_names():
    original = tiny("BertForSequenceClassification", BERT).bfloat16()
    original.save_pretrained("bert")
    said = port("bert ported")
    for line in ("Capturing training mode", "Checked:", "labels: int64 [any], optional"):
        assert line in said
    ids = torch.randint(20, (5, 6))
    torch.testing.assert_close(load_model("ported")(ids).logits, original.float()(ids).logits)


@pytest.mark.parametrize("function", ["with_tensor", "with_tuple", "with_dict"])
def test_a_function_gives_the_model_and_its_example(function):
    assert "input: float32 [any, 3]" in port(f"net.py:{function} ported")
    x = torch.randn(5, 3)
    torch.testing.assert_close(load_model("ported")(x), runpy.run_path("net.py")["net"]()(x))


def test_a_check_runs_the_sample_and_fails_on_other_outputs(tmp_path):
    port("net.py:with_tensor ported --python first.py")
    assert "differ from the original's by 0.0e+00" in port("--check ported --python second.py")
    assert "nn.Linear(in_features, out_features)" in (tmp_path / "first.py").read_text()
    assert (tmp_path / "first.py").read_text() == (tmp_path / "second.py").read_text()
    with pytest.raises(polymp.SetupError, match="ported exists"):
        port("net.py:with_tensor ported")
    port("net.py:with_tensor ported --python first.py --overwrite")
    program = tmp_path / "ported" / "program.json"
    content = json.loads(program.read_text().replace('"tanh"', '"sigmoid"'))
    program.write_text(json.dumps(content | {"checksum": checksum_of(content)}))
    with pytest.raises(polymp.PolympError, match="Do not use this port") as error:
        port("--check ported")
    assert not isinstance(error.value, polymp.SetupError)  # so the exit code is 1


def test_a_ported_language_model_is_fine_tuned_and_given_back(run, tmp_path):
    def command(line):
        return CliRunner().invoke(app, line.split(), catch_exceptions=False).output

    ids = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8, 9]])
    np.save("ids.npy", ids[0].numpy())
    original = tiny("GPT2LMHeadModel", BERT).eval()
    original.save_pretrained("gpt2")
    port("gpt2 ported")
    flags = "--data ids.npy --seq-len 8 --batch 1 --steps 5 --lr 0.02 --out run"
    run("-m", "polymp", "train", "--model", "ported", *flags.split())
    shutil.rmtree("ported")
    command("convert run tuned --to hf")
    loss = transformers.AutoModelForCausalLM.from_pretrained("tuned")(ids, labels=ids).loss.item()
    assert loss < original(ids, labels=ids).loss - 0.1
    printed = run("-m", "polymp", "eval", "--model", "run", "--data", "ids.npy", "--json").stdout
    assert json.loads(printed)["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_port_that_sees_later_tokens_is_no_language_model_but_goes_back_to_transformers():
    original, ids = (
        tiny("BertForMaskedLM", BERT | {"initializer_range": 1.0}).eval(),
        torch.tensor([[1, 2, 3, 4]]),
    )
    original.save_pretrained("bert")
    port("bert ported")
    with pytest.raises(polymp.SetupError, match="no causal language model"):
        load_language_model(ModelFiles.find("ported"))
    CliRunner().invoke(app, "convert ported back --to hf", catch_exceptions=False)
    back = transformers.AutoModelForMaskedLM.from_pretrained("back")
    torch.testing.assert_close(back(ids).logits, original(ids).logits, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either MODEL and FOLDER, or --check"),
        ("net.py:with_tensor", "either MODEL and FOLDER"),
        ("net.py:with_tensor out --check out", "either MODEL and FOLDER"),
        ("--check .", "no ported model"),
        ("net.py out", r"must be FILE\.py:FUNCTION"),
        ("absent.py:f out", r"absent\.py does not exist"),
        ("net.py:x out", "defines no function 'x'"),
        ("net.py:net out", r"returned \(Sequential\)\. It must return a model and"),
        ("net.py:with_array out", r"returned \(Sequential, ndarray\)"),
        ("net.py:reversed_pair out", "not a module"),
        ("net.py:with_tensor .", "not just a ported model"),
        ("net.py:with_tensor out --python net.py --overwrite", "builds the original"),
        ("net.py:with_tuple out --python out/model.py", "a file outside out"),
        ("net.py:with_tuple out --python .. --overwrite", "a file outside out"),
        ("--check out --python net.py", r"net\.py exists"),
        (". out", r"no config\.json"),
        ("./a/b/c out", "not a folder, a hub id or"),
    ],
)
def test_wrong_input_is_refused_and_nothing_is_written(tmp_path, arguments, message):
    with pytest.raises(polymp.SetupError, match=message):
        port(arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["net.py"]
    assert (tmp_path / "net.py").read_text() == NET


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["BertForMaskedLM"]}, r"no weights for cls\..*partly random"),
        ({"architectures": ["MyBert"]}, "MyBert, which transformers does not have"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantized"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "code of its own"),
        ({"hidden_size": 16}, "transformers cannot load bert"),
    ],
)
def test_a_folder_that_would_not_give_its_model_is_refused(tmp_path, change, message):
    tiny("BertModel", BERT).save_pretrained("bert")
    config = tmp_path / "bert" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    (tmp_path / "bert" / "mine.py").write_text("open('ran', 'w')")
    with pytest.raises(polymp.SetupError, match=message):
        port("bert out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bert", "net.py"]
