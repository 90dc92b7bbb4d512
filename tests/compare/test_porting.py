"""Weights and runs on their way from one framework to the next."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

HERE = Path(__file__).parent
RESNET = "timm/resnet18.a1_in1k"
DOWNLOAD = f"""
import huggingface_hub
print(huggingface_hub.hf_hub_download("{RESNET}", "model.safetensors"))
"""
HEAD_FROM_THE_HUB = f"""
import paddle, polymp
head = paddle.nn.Linear(512, 1000)
polymp.load_weights(head, "{RESNET}", rename=lambda name: name[3:] if "fc." in name else None)
print(head(paddle.eye(1, 512))[0].tolist())
"""
TEXT = "It was the best of times, it was the worst of times, it was the age of wisdom."
LOSS_IN_TRANSFORMERS = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
ids = tokenizer(sys.argv[2], return_tensors="pt").input_ids
print(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])(ids, labels=ids).loss.item())
"""


def test_a_run_relayed_through_all_backends_equals_an_unbroken_one(train, tmp_path):
    flags = "--seq-len 16 --warmup 6 --clip 1"
    expected, _ = train("torch", f"{flags} --steps 16")
    relayed, _ = train("paddle", f"{flags} --steps 4 --nproc 3 --zero 3 --out {tmp_path}")
    for backend, layout in (
        ("oneflow", "--steps 8 --tp 2"),
        ("torch", "--steps 12 --nproc 4 --pp 2 --zero 2"),
        ("oneflow", "--steps 16 --nproc 2 --zero 1"),
    ):
        relayed = relayed + train(backend, f"{layout} --resume {tmp_path} --out {tmp_path}")[0]
    difference = max(abs(a["loss"] - b["loss"]) for a, b in zip(relayed, expected, strict=True))
    print(f"largest difference in loss: {difference:.1e}")
    assert difference < 3e-5


def test_resnet18_gives_pytorchs_logits_and_comes_back_bit_for_bit(run_on, tmp_path):
    weights = run_on("torch", "-c", DOWNLOAD).stdout.strip()
    for backend in ("torch", "paddle", "oneflow"):
        run_on(backend, HERE / "resnet.py", weights, tmp_path)
    original = {name: each.tobytes() for name, each in load_file(weights).items()}
    for backend in ("paddle", "oneflow"):
        difference = abs(
            np.load(tmp_path / f"{backend}.npy") - np.load(tmp_path / "torch.npy")
        ).max()
        print(f"{backend}: largest difference in logits: {difference:.1e}")
        assert difference < 8e-5
        back = load_file(tmp_path / f"{backend}.safetensors")
        assert {name: each.tobytes() for name, each in back.items()} == original


def test_a_hub_id_gives_the_weights_of_its_file(run_on, tmp_path):
    original = load_file(run_on("torch", "-c", DOWNLOAD).stdout.strip())
    assert json.loads(run_on("paddle", "-c", HEAD_FROM_THE_HUB).stdout) == pytest.approx(
        original["fc.weight"][:, 0] + original["fc.bias"], abs=1e-6
    )
    run_on("oneflow", "-m", "polymp", "convert", RESNET, tmp_path / "copy.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "copy.safetensors"), original)


def test_stock_layers_port_in_every_direction(run_on, tmp_path):
    # Each file has its writer's own layout, and every ordered pair of backends occurs.
    route = ["torch", "paddle", "oneflow", "torch", "oneflow", "paddle", "torch"]
    source, results = "-", []
    for number, backend in enumerate(route):
        path = tmp_path / (str(number) + {"torch": ".pt", "paddle": ".pdparams"}.get(backend, ""))
        results.append(
            json.loads(run_on(backend, HERE / "stock_layers.py", source, path, backend).stdout)
        )
        source = path
        for layer, expected in results[0].items():
            assert results[-1][layer] == pytest.approx(expected, abs=1e-5), (backend, layer)


def test_attention_and_recurrent_layers_give_equal_outputs_in_every_direction(run_on, tmp_path):
    for backend in ("torch", "oneflow", "paddle", "oneflow", "torch"):
        run_on(backend, HERE / "sequence_layers.py", tmp_path)
    gaps = {}
    for path in tmp_path.glob("*/*/*_weights/*.npy"):
        layer, source, way, _ = path.relative_to(tmp_path).parts
        expected = np.load(tmp_path / layer / source / "own" / f"{source}.npy")
        gaps[layer, source, way, path.stem] = abs(np.load(path) - expected).max()
    print(f"largest difference in outputs: {max(gaps.values()):.1e}")
    assert {case: gap for case, gap in gaps.items() if not gap < 5e-6} == {}
    # Six directions in two ways, but OneFlow has no attention or transformer layer of its own.
    recurrent, attention, transformer = 10 * 12, 3 * 10, 3 * 4
    assert len(gaps) == recurrent + attention + transformer


@pytest.mark.slow
def test_smollm2_tuned_on_paddle_has_the_same_loss_in_transformers(run_on, train, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    flags = "--model HuggingFaceTB/SmolLM2-135M-Instruct --steps 3 --batch 1 --seq-len 20"
    train("paddle", f"{flags} --out {tmp_path}/run", tmp_path / "text.txt")
    run_on("paddle", "-m", "polymp", "convert", tmp_path / "run", tmp_path / "hf", "--to", "hf")
    steps, _ = train("paddle", f"--resume {tmp_path}/run --steps 4", tmp_path / "text.txt")
    theirs = float(run_on("torch", "-c", LOSS_IN_TRANSFORMERS, tmp_path / "hf", TEXT).stdout)
    print(f"difference in loss: {abs(theirs - steps[0]['loss']):.1e}")
    assert theirs == pytest.approx(steps[0]["loss"], abs=4e-5)
