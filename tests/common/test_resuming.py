"""`polymp train --out` and `--resume`, and the checkpoints of earlier releases."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import polymp
from polymp import models

TRAIN = ("-m", "polymp", "train", "--engine", "eager", "--seq-len", 8, "--batch", 2)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"


def losses(log):
    return {
        e["step"]: e["loss"] for e in map(json.loads, log.read_text().splitlines()) if "step" in e
    }


@pytest.mark.parametrize(
    ("number", "ranks"),
    [pytest.param(signal.SIGINT, 2, marks=pytest.mark.once), (signal.SIGTERM, 1)],
)
def test_a_signal_saves_and_the_run_resumes_with_its_flags(run, tmp_path, number, ranks):
    out, log, unbroken = tmp_path / "my run", tmp_path / "log", tmp_path / "unbroken"
    flags = [*TRAIN, "--lr", 0.01, "--seed", 3, "--nproc", ranks]
    command = [sys.executable, *map(str, [*flags, "--steps", 9999, "--out", out, "--log", log])]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if line.startswith("Plan"))
            process.send_signal(number)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    step = max(losses(log))
    assert process.returncode == 128 + number, errors
    assert f"Saved step {step}" in errors
    assert "Traceback" not in errors
    assert "--resume" in run(*flags, "--out", out, code=2).stderr
    again = "--resume", out, "--out", out, "--log", log, "--nproc", ranks, "--engine", "eager"
    done = run("-m", "polymp", "train", *again, "--steps", step + 1)
    assert f"Resumed from step {step}" in done.stderr
    run(*flags, "--steps", step + 1, "--log", unbroken)
    assert losses(log) == losses(unbroken)


@pytest.mark.once
def test_a_kill_during_a_save_leaves_the_checkpoint_before(run, script, tmp_path):
    out = tmp_path / "run"
    run(*TRAIN, "--steps", 10, "--out", out)
    killed_on_writing = """
        import resource, signal
        from polymp.cli import main
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        main()
    """
    again = "--steps", 20, "--out", out, "--resume", out
    run(script(killed_on_writing), *TRAIN[2:], *again, code=-signal.SIGXFSZ)
    assert [each.stat().st_size for each in out.glob(".step-00000020*/*")] == [2**20]
    assert "Resumed from step 10" in run(*TRAIN, *again).stderr
    assert sorted(each.name for each in out.iterdir()) == ["step-00000010", "step-00000020"]


def test_a_version_1_checkpoint_opens_whole():
    """Three FP8 steps on PyTorch, at TP 2 x DP 2 with ZeRO 1. Never regenerate the fixture."""
    polymp.init(seed=0)
    expected = json.loads((FIXTURE / "expected.json").read_text())
    trainer = polymp.Trainer(
        models.Llama(models.LlamaConfig.from_dict(expected["config"])),
        models.next_token_loss,
        optimizer=polymp.AdamW(0.01),
        schedule=polymp.Schedule(warmup_steps=8),
        precision="fp8",
        fp8=polymp.FP8(window=2, layers="up_proj"),
        loss_scale=True,
        engine="eager",
    )
    checkpoint = trainer.load(FIXTURE)
    assert (checkpoint.step, checkpoint.extra) == (3, {"epoch": 1})
    for name, total in expected["weight_sums"].items():
        assert polymp.to_numpy(trainer.state_dict()[name]).sum(dtype=float) == pytest.approx(
            total, 1e-9
        )
    assert {k: v.tolist() for k, v in trainer.scaling_state.state_dict().items()} == expected["fp8"]
    rows = np.array(expected["rows"])
    results = [trainer.step({"tokens": rows[:, :-1], "targets": rows[:, 1:]}) for _ in range(3)]
    assert (results[0].lr, results[0].loss_scale) == (0.005, 1024)
    assert [each.loss for each in results] == pytest.approx(expected["next_losses"], abs=2e-3)
