"""The parts of the core that need no framework."""

import json

import numpy as np
import pytest

from polymp import SGD, AdamW, Schedule, SetupError
from polymp.models import LlamaConfig
from polymp.models.hub import ModelFiles
from polymp.training.text import TrainingWindows, read_text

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
        ("model.gguf", "", "no safetensors weights"),
        ("tokenizer.model", "", "tokenizer.json"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "no weight file in"),
    ],
)
def test_a_model_folder_is_never_half_read(tmp_path, name, content, message):
    (tmp_path / "config.json").write_text(json.dumps(SIZES))
    (tmp_path / name).write_text(content)
    with pytest.raises(SetupError, match=message):
        ModelFiles.find(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "un été.txt"
    path.write_bytes("é\r\nb\n".encode(encoding))
    assert read_text(path) == "é\nb\n"
    path.write_bytes("é!".encode("latin-1"))
    with pytest.raises(SetupError, match=r"un été\.txt is not utf-8"):
        read_text(path)


def test_data_order_depends_on_the_seed_and_the_step_alone():
    def windows(seed):
        return TrainingWindows(np.arange(41), 4, seed, "text")

    whole = windows(0).batch(10, 5)
    shares = [windows(0).batch(10, 5, rank, 3)["tokens"] for rank in range(3)]
    assert np.array_equal(np.vstack(shares), whole["tokens"])
    assert np.array_equal(whole["targets"], whole["tokens"] + 1)
    assert not np.array_equal(windows(1).batch(10, 5)["tokens"], whole["tokens"])
    epoch = np.vstack([windows(0).batch(seen, 5)["tokens"] for seen in (10, 15)])
    assert sorted(epoch.flat) == list(range(40))
