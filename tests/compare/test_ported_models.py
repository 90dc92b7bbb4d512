"""Models that PyTorch ported, trained on every backend against plain PyTorch."""

import functools
import json
import os
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "porting"
QUICK = ("llama", "resnet", "mixture_of_experts")
OF_TRANSFORMERS = (
    "gpt2", "qwen2", "qwen3", "mistral", "gemma", "bert", "distilbert", "roberta",
    "transformer_encoder", "lstm", "t5", "bart", "whisper", "vit", "convnext", "segformer", "opt",
    "gpt_neox", "bloom", "gemma2", "phi3", "mixtral", "albert", "deberta_v2", "clip", "wav2vec2",
    "falcon", "gptj", "gemma3", "mamba", "mpnet", "modernbert", "pegasus", "dinov2", "beit",
    "swinv2", "regnet", "wavlm",
)  # fmt: skip
# With QUICK, these use every operator and stock layer that any of the above does.
COVERING = (
    "gpt2", "lstm", "convnext", "opt", "deberta_v2", "clip", "gptj", "mamba", "beit", "swinv2",
    "wavlm",
)  # fmt: skip
OF_OTHER_LIBRARIES = ("timm_vit", "timm_swin", "timm_efficientnet", "unet")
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
        environment = "STOCK" if names == OF_OTHER_LIBRARIES else "TORCH"
        python = os.environ[f"POLYMP_PYTHON_{environment}"]
        run(SCRIPTS / "port_and_train.py", folder, *names, python=python, POLYMP_BACKEND="torch")
        return folder

    return ported


def plain_losses(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def engine_of(backend):
    return "graph" if backend == "oneflow" else "eager"


def check_five_steps(run_on, backend, folder, names):
    printed = run_on(backend, SCRIPTS / "follow.py", folder, *names).stdout
    results = json.loads(printed.splitlines()[-1])
    for name in names:
        expected = plain_losses(folder, name)
        assert abs(expected[0] - expected[4]) > 1e-3, f"{name} must learn for this to test much"
        assert results[name]["losses"] == pytest.approx(expected, abs=1e-4), name
        assert results[name]["engine"] == engine_of(backend)


@pytest.mark.parametrize("backend", ["paddle", "oneflow"])
def test_five_steps_and_an_evaluation_follow_plain_pytorch(run_on, ported, backend):
    check_five_steps(run_on, backend, ported(QUICK), QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("names", [COVERING, OF_OTHER_LIBRARIES], ids=["hub", "others"])
def test_architectures_with_every_operator_follow_plain_pytorch(run_on, ported, names):
    for backend in "paddle", "oneflow":
        check_five_steps(run_on, backend, ported(names), names)


@pytest.mark.slow
@pytest.mark.zoo
def test_the_rest_follow_too_and_bring_no_other_operator(run_on, ported, operators):
    rest = tuple(name for name in OF_TRANSFORMERS if name not in COVERING)
    check_five_steps(run_on, "paddle", ported(rest), rest)
    assert operators(rest) <= operators(QUICK) | operators(COVERING)


@pytest.mark.parametrize(
    "features",
    [
        pytest.param(list(FEATURES)[:2], id="layouts"),
        pytest.param(list(FEATURES)[2:], id="precisions and resuming", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow_on("oneflow")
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
