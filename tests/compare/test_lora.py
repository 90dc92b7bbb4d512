"""`polymp train --lora` against peft, from the same base model and the same adapter."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).with_name("lora_in_peft.py")
FLAGS = "--steps 5 --batch 2 --seq-len 16 --lr 0.02"
# The conformance suite has LoRA in every layout on every backend.
LAYOUTS = [
    *((backend, "") for backend in ("torch", "paddle", "oneflow")),
    pytest.param("torch", "--tp 2", marks=pytest.mark.slow),
    pytest.param("paddle", "--nproc 2 --zero 3", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def in_peft(run):
    python = os.environ["POLYMP_PYTHON_STOCK"]
    return lambda *words: json.loads(run(SCRIPT, *words, python=python).stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def start(in_peft, tmp_path_factory):
    """A folder with a bf16 base model, an adapter and one sequence, and peft's five losses."""
    folder = tmp_path_factory.mktemp("lora")
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(0, 64, 17))
    return folder, in_peft("start", folder)


@pytest.mark.parametrize(("backend", "layout"), LAYOUTS)
def test_five_steps_follow_peft(train, start, backend, layout):
    folder, expected = start
    steps, _ = train(backend, f"--model {folder}/adapter {FLAGS} {layout}", folder / "ids.npy")
    assert [each["loss"] for each in steps] == pytest.approx(expected, abs=1e-4)
    assert expected[-1] < expected[0] - 0.5


def test_an_adapter_of_paddles_resumes_and_has_one_loss_everywhere(
    run_on, in_peft, start, tmp_path
):
    def polymp(backend, line):
        return run_on(backend, "-m", "polymp", *line.format(tmp_path).split())

    def loss_of(model):
        return json.loads(polymp("paddle", f"eval --model {model} --data {ids} --json").stdout)[
            "loss"
        ]

    base, ids = (
        shutil.copytree(start[0] / "base", tmp_path / "base"),
        shutil.copy(start[0] / "ids.npy", tmp_path),
    )
    polymp("torch", f"train --model {base} --data {ids} --lora 4 {FLAGS} --steps 2 --out {{}}/run")
    polymp("paddle", "train --resume {}/run --steps 5 --tp 2")
    manifest = json.loads((tmp_path / "run/step-00000005/manifest.json").read_text())
    assert all("lora" in name for name in manifest["weights"])
    for target in "peft", "hf":
        polymp("paddle", f"convert {{0}}/run {{0}}/{target} --to {target}")
    expected = loss_of("{0}/run")
    assert [loss_of("{0}/peft"), *in_peft("losses", tmp_path)] == pytest.approx(
        [expected] * 3, abs=1e-5
    )
    assert expected < start[1][0] - 0.5

    content = (base / "model.safetensors").read_bytes()
    (base / "model.safetensors").write_bytes(content[:-2] + b"\0\0")
    with pytest.raises(AssertionError, match=r"has another model\.norm\.weight than"):
        loss_of("{0}/run")
    config = json.loads((tmp_path / "peft/adapter_config.json").read_text())
    (tmp_path / "peft/adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(AssertionError, match="sets use_dora to True"):
        loss_of("{0}/peft")
