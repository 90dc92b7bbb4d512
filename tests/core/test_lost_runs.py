"""The ways in which `polymp train` could lose a run, none of which depends on the backend."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time

import pytest
from chat_model import write_chat_model

TRAIN = ("-m", "polymp", "train", "--seq-len", 8, "--batch", 2)


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


@pytest.fixture(scope="module")
def finished(run, tmp_path_factory):
    """A model's folder, and a run of it with three checkpoints."""
    folder = tmp_path_factory.mktemp("finished")
    flags = "--model", write_chat_model(folder / "model"), "--steps", 3, "--save-every", 1
    run(*TRAIN, *flags, "--out", folder / "run", "--log", folder / "log")
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_whose_reader_has_gone_is_saved(tmp_path, ranks):
    command = [
        sys.executable,
        *map(str, [*TRAIN, "--steps", 30, "--nproc", ranks, "--out", tmp_path]),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            process.stdout.readline()
            process.stdout.close()
            assert process.wait(timeout=120) == 0
        finally:
            process.kill()
    assert names_in(tmp_path) == ["step-00000030"]


def test_a_run_whose_log_fills_the_disk_is_saved(run, tmp_path):
    done = run(*TRAIN, "--steps", 3, "--log", "/dev/full", "--out", tmp_path, code=1)
    assert done.stderr.endswith("but --log cannot be written: No space left on device.\n")
    assert names_in(tmp_path) == ["step-00000003"]


def test_a_second_run_is_refused_and_a_closed_terminal_saves_the_first(run, tmp_path):
    out, log = tmp_path / "run", tmp_path / "log"
    flags = [*TRAIN, "--steps", 10**6, "--nproc", 2, "--out", out]
    terminal, its_end = pty.openpty()
    command = [sys.executable, *map(str, [*flags, "--log", log])]
    with subprocess.Popen(command, stdout=its_end, stderr=its_end) as first:
        try:
            deadline = time.monotonic() + 120
            while not (log.exists() and log.stat().st_size) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert f"another run, process {first.pid}" in run(*flags, code=2).stderr
            os.close(terminal)
            first.send_signal(signal.SIGHUP)
            assert first.wait(timeout=60) == 128 + signal.SIGHUP
        finally:
            first.kill()
            os.close(its_end)
    last = max(json.loads(line).get("step", 0) for line in log.read_text().splitlines())
    assert names_in(out) == [f"step-{last:08d}"]


def test_damaged_checkpoints_are_set_aside_for_an_older_one(run, finished, tmp_path):
    out = shutil.copytree(finished / "run", tmp_path / "run")
    (out / "step-00000003" / "manifest.json").write_text("")
    (tensors,) = (out / "step-00000002").glob("*.safetensors")
    content = tensors.read_bytes()
    middle = len(content) // 2  # only reading the values shows this
    tensors.write_bytes(content[:middle] + b"rot" + content[middle + 3 :])
    named = run("-m", "polymp", "train", "--resume", out / "step-00000003", code=2)
    assert "no whole checkpoint" in named.stderr
    again = "--resume", out, "--out", out, "--nproc", 2, "--log", tmp_path / "log"
    errors = run("-m", "polymp", "train", *again).stderr
    assert errors.count("It is set aside") == 2
    assert "Resumed from step 1" in errors
    damaged = ["step-00000002", "step-00000002.damaged", "step-00000003", "step-00000003.damaged"]
    assert names_in(out) == ["step-00000001", *damaged]
    last, expected = ((f / "log").read_text().splitlines()[-1] for f in (tmp_path, finished))
    assert json.loads(last)["loss"] == pytest.approx(json.loads(expected)["loss"], abs=1e-5)


def test_a_checkpoint_of_a_newer_polymp_is_not_taken_for_damaged(run, finished, tmp_path):
    out = shutil.copytree(finished / "run", tmp_path / "run")
    (out / "step-00000003" / "manifest.json").write_text(
        '{"format": "polymp-checkpoint", "version": 99}'
    )
    assert "Upgrade polymp" in run(*TRAIN, "--resume", out, "--out", out, code=2).stderr
    assert names_in(out) == names_in(finished / "run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_attention_heads": 4}, "num_attention_heads 4, not 2"),
        ({"rope_theta": 500.0}, "rope_theta 500.0, not 10000.0"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "another rope_scaling"),
        ({"model_type": "mistral", "num_key_value_heads": 2}, "sliding_window 4096, not None"),
        ({}, "another tokenizer"),
    ],
)
def test_resuming_as_another_model_is_refused(run, finished, tmp_path, change, message):
    write_chat_model(tmp_path, **change)
    if not change:
        path = tmp_path / "tokenizer.json"
        path.write_text(path.read_text().replace('"!"', '"unseen"'))
    again = "--resume", finished / "run", "--model", tmp_path
    assert message in run(*TRAIN, *again, code=2).stderr


def test_pretrained_weights_without_their_tokenizer_take_no_text(run, finished, tmp_path):
    run("-m", "polymp", "convert", finished / "run", tmp_path, "--to", "hf")
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    errors = run(*TRAIN, "--model", tmp_path, "--steps", 1, code=2).stderr
    assert f"{tmp_path} has no tokenizer.json" in errors
