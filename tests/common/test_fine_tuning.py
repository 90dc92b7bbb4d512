"""The whole job on a small chat model: train with validation, resume, evaluate and generate."""

import json

import pytest
from chat_model import CHATS, write_chat_model, write_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from polymp.conformance import samples


def steps_in(log):
    return [each for each in map(json.loads, log.read_text().splitlines()) if "step" in each]


def test_a_model_learns_chats_and_then_answers(run, tmp_path):
    def polymp(*arguments):
        return run("-m", "polymp", *arguments)

    model, out = write_chat_model(tmp_path / "model", attention_dropout=0.1), tmp_path / "run"
    (data := tmp_path / "data").mkdir()
    write_lines(data / "train.jsonl", CHATS)
    held_out = write_lines(data / "val.jsonl", [*CHATS[:2], {**CHATS[3], "prompt": "Coal?"}])
    log, plain_log, board = data / "log.jsonl", tmp_path / "plain.jsonl", tmp_path / "board"
    flags = "--model", model, "--lr", 0.01, "--batch", 4, "--nproc", 2, "--zero", 1
    logs = "--log", log, "--tensorboard", board, "--out", out
    validation = "--val-data", held_out, "--eval-every", 15
    done = polymp("train", *flags, "--data", data, "--steps", 20, *validation, *logs)
    assert "so they are fresh" in done.stderr
    assert f"Text: {data}, 4 chats" in done.stderr
    assert "15/20  loss" in done.stderr
    assert "val loss" in done.stdout
    polymp("train", *flags, "--data", data / "train.jsonl", "--steps", 20, "--log", plain_log)
    assert [each["loss"] for each in steps_in(log)] == [e["loss"] for e in steps_in(plain_log)]

    # At a constant rate the loss has spikes, and dropout's masks would decide the last answer.
    polymp("train", "--resume", out, "--steps", 60, "--schedule", "cosine", *logs)
    curve = {0: steps_in(log)[0]["initial_val_loss"]}
    curve |= {each["step"]: each["val_loss"] for each in steps_in(log) if "val_loss" in each}
    assert list(curve) == [0, 15, 20, 30, 45, 60]
    assert curve[20] < curve[15] < curve[0] / 2
    shown = EventAccumulator(str(board)).Reload().Scalars("val_loss")
    assert {each.step: each.value for each in shown} == pytest.approx(curve)
    done = polymp("eval", "--model", out / "step-00000020", "--data", held_out, "--json")
    assert json.loads(done.stdout)["loss"] == pytest.approx(curve[20], abs=1e-5)

    done = polymp("generate", "--model", out, "--prompt", CHATS[3]["prompt"])
    assert (done.stdout, done.stderr) == (CHATS[3]["completion"] + "\n", "")


@pytest.mark.slow_on("torch", "oneflow")
def test_packed_chats_give_the_losses_of_a_recorded_run_whose_traces_compare(run, tmp_path):
    model, data = write_chat_model(tmp_path / "model"), write_lines(tmp_path / "c.jsonl", CHATS)
    train = "-m", "polymp", "train", "--model", model, "--data", data, "--steps", 4, "--batch", 3
    logs, traces = ([tmp_path / f"{kind}{n}.jsonl" for n in (0, 1)] for kind in ("log", "trace"))
    for trace, flags in zip(traces, (["--log", logs[0]], ["--nproc", 2]), strict=True):
        run("-m", "polymp", "record", "--out", trace, "--", *train, *flags)
    run("-m", "polymp", "compare", *traces)

    run(*train, "--log", logs[1], "--micro-batch", 2, "--engine", samples.engines()[-1])
    padded, packed = ([each["loss"] for each in steps_in(log)] for log in logs)
    assert packed == pytest.approx(padded, abs=1e-5)
