"""SmolLM2 against figures from transformers 5.27.1 on torch 2.13.0 (CPU, fp32, no BOS token)."""

import json

import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The quick brown fox jumps over the lazy dog. "
    "It was the best of times, it was the worst of times."
)
GRAD_NORM = 37.935
LOSSES = [1.605484, 1.382668, 1.216507, 1.043068, 0.866049]  # AdamW's defaults, at a rate of 1e-5


@pytest.mark.parametrize(
    ("backend", "tp"),
    [
        ("torch", 1),
        ("paddle", 1),
        ("oneflow", 1),
        pytest.param("paddle", 3, marks=pytest.mark.slow),
    ],
)
def test_loss(run_on, backend, tp):
    flags = "--model", MODEL, "--text", TEXT, "--tp", tp, "--json"
    result = json.loads(run_on(backend, "-m", "polymp", "eval", *flags).stdout)
    print(f"difference in loss: {abs(result['loss'] - LOSSES[0]):.1e}")
    assert result == {"loss": pytest.approx(LOSSES[0], abs=8e-5), "tokens": 23}


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "tp"), [("torch", 3), ("paddle", 1), ("oneflow", 1)])
def test_five_steps(train, tmp_path, backend, tp):
    (tmp_path / "text.txt").write_text(TEXT)
    flags = f"--model {MODEL} --tp {tp} --steps 5 --batch 1 --seq-len 23 --lr 1e-5"
    steps, _ = train(backend, flags, tmp_path / "text.txt")
    losses = [step["loss"] for step in steps]
    difference = max(abs(a - b) for a, b in zip(losses, LOSSES, strict=True))
    print(f"largest difference in loss: {difference:.1e}")
    assert difference < 8e-5
    assert steps[0]["grad_norm"] == pytest.approx(GRAD_NORM, rel=1e-3)
