"""The parts of the core that need no framework."""

import json

import pytest

from polymp import SGD, AdamW, Schedule, SetupError
from polymp.models import LlamaConfig, memory
from polymp.models.hub import ModelFiles

SIZES = {
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: AdamW(-1), "lr"),
        (lambda: AdamW(betas=(0.9, 1)), "betas"),
        (lambda: SGD(nesterov=True), "momentum"),
        (lambda: Schedule("cosin"), "Did you mean"),
        (lambda: Schedule("cosine", warmup_steps=5, total_steps=5), "total_steps"),
        (lambda: Schedule(total_steps=5), "does not use total_steps"),
    ],
)
def test_wrong_settings_are_named(build, message):
    with pytest.raises(SetupError, match=message):
        build()


@pytest.mark.parametrize(
    "setting",
    [
        {"model_type": "gemma"},
        {"hidden_act": "gelu"},
        {"sliding_window": 4096},
        {"rope_scaling": {"rope_type": "yarn"}},
        {"rope_scaling": {"type": "linear"}},
        {"rope_scaling": 2},
        {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
        {"layer_types": ["linear_attention"]},
        {"rope_interleaved": True},
        {"partial_rotary_factor": 0.5},
        {"quantization_config": {"bits": 4}},
        {"num_key_value_heads": 3},
        {"hidden_size": "8"},
        {"vocab_size": None},
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(setting):
    with pytest.raises(SetupError, match=next(iter(setting))):
        LlamaConfig.from_dict({**SIZES, **setting})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "Cannot read"),
        ("config.json", "[" * 10**5, "nests deeper than 32"),
        ("config.json", " " * 2**21, "limit of 1 MiB"),
        ("model.gguf", "", "no safetensors weights"),
        ("model.safetensors.part", "", "unfinished download"),
        ("pytorch_model.bin.aria2", "", "unfinished download"),
        ("Unconfirmed 1.crdownload", "", "unfinished download"),
        ("config.json", '{"model_type": "gpt2"}', "polymp port"),
        ("tokenizer.model", "", "tokenizer.json"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "no weight file in"),
    ],
    ids=lambda value: value[:20],
)
def test_a_model_folder_is_never_half_read(tmp_path, name, content, message):
    (tmp_path / "config.json").write_text(json.dumps(SIZES))
    (tmp_path / name).write_text(content)
    with pytest.raises(SetupError, match=message):
        ModelFiles.find(tmp_path)


def test_a_run_that_cannot_fit_names_the_settings_with_which_it_would(monkeypatch):
    config = LlamaConfig(32000, 2048, 8192, 16, 32)  # 1.2B parameters, and so 18 GiB
    monkeypatch.setattr(memory, "_machine_memory", lambda: 12 * 2**30)
    with pytest.raises(SetupError, match=r"fit with --optimizer-bits 8 .*, or with --lora 16 \("):
        memory.Footprint(trains=True).check(config)
    memory.Footprint(trains=True, state_bits=8).check(config)
