"""Models that PyTorch ported, trained on every backend against plain PyTorch."""

import functools
import json
import os
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "porting"
QUICK = ("llama", "resnet", "mixture_of_experts")
GROUPS = {
    "decoders": ("gpt2", "qwen2", "qwen3", "mistral", "gemma"),
    "encoders": ("bert", "distilbert", "roberta", "transformer_encoder", "lstm"),
    "two stacks": ("t5", "bart", "whisper"),
    "images": ("vit", "convnext", "segformer"),
    "more decoders": ("opt", "gpt_neox", "bloom", "gemma2", "phi3", "mixtral"),
    "other kinds": ("albert", "deberta_v2", "clip", "wav2vec2"),
    "newer text models": ("falcon", "gptj", "gemma3", "mamba", "mpnet", "modernbert", "pegasus"),
    "more images and sound": ("dinov2", "beit", "swinv2", "regnet", "wavlm"),
    "other libraries": ("timm_vit", "timm_swin", "timm_efficientnet", "unet"),
}
SLOW = [pytest.param(names, id=group, marks=pytest.mark.slow) for group, names in GROUPS.items()]
# Each feature's largest gap to PyTorch's float32 losses.
FEATURES = {
    "zero 3 with recomputation": 1e-4,
    "tensor parallel": 1e-4,
    "fp8": 5e-3,
    "resumed": 1e-4,
    "bf16": 1e-3,
    "fp16": 2e-4,
}


@pytest.fixture(scope="session")
def ported(run, tmp_path_factory):
    """Returns the folder with these architectures' ports, batches and losses on plain PyTorch."""

    @functools.cache
    def ported(names):
        folder = tmp_path_factory.mktemp("ports")
        environment = "STOCK" if names == GROUPS["other libraries"] else "TORCH"
        python = os.environ[f"POLYMP_PYTHON_{environment}"]
        run(SCRIPTS / "port_and_train.py", folder, *names, python=python, POLYMP_BACKEND="torch")
        return folder

    return ported


def plain_losses(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def engine_of(backend):
    return "graph" if backend == "oneflow" else "eager"


@pytest.mark.parametrize("backend", ["paddle", "oneflow"])
@pytest.mark.parametrize("names", [pytest.param(QUICK, id="quick"), *SLOW])
def test_five_steps_and_an_evaluation_follow_plain_pytorch(run_on, ported, names, backend):
    folder = ported(names)
    printed = run_on(backend, SCRIPTS / "follow.py", folder, *names).stdout
    results = json.loads(printed.splitlines()[-1])
    for name in names:
        expected = plain_losses(folder, name)
        assert abs(expected[0] - expected[4]) > 1e-3, f"{name} must learn for this to test much"
        assert results[name]["losses"] == pytest.approx(expected, abs=1e-4), name
        assert results[name]["engine"] == engine_of(backend)


@pytest.mark.parametrize(
    "features",
    [
        pytest.param(list(FEATURES)[:2], id="layouts"),
        pytest.param(list(FEATURES)[2:], id="precisions and resuming", marks=pytest.mark.slow),
    ],
)
def test_a_port_trains_under_the_trainers_features(run_on, ported, backend, features):
    folder, launch = ported(QUICK), ("-m", "polymp", "launch", "--nproc", 2)
    printed = run_on(backend, *launch, SCRIPTS / "features.py", folder, "llama", *features).stdout
    expected = plain_losses(folder, "llama")[:3]
    results = json.loads(printed.splitlines()[-1])
    for feature in features:
        losses, plan = results[feature]["losses"], results[feature]["plan"]
        assert losses == pytest.approx(expected, abs=FEATURES[feature]), feature
        assert plan["engine"] == engine_of(backend)
        assert plan["tp"] == (2 if feature == "tensor parallel" else 1)
        assert len(plan["recompute"]) == (2 if "recomputation" in feature else 0)
        assert plan["fp8_layers"] == (14 if feature == "fp8" else 0)
        if feature in ("bf16", "fp8"):
            assert losses != pytest.approx(expected, abs=2e-6), f"{feature} had no effect"
