"""`polymp train` and `polymp eval`."""

import json
import math

import pytest

from polymp import registry

TINY = {
    "vocab_size": 256,
    "hidden_size": 18,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    return tmp_path


def test_train_learns_on_two_ranks_and_logs(run, tmp_path):
    log = tmp_path / "log.jsonl"
    flags = "--nproc 2 --precision fp16 --steps 15 --seq-len 16 --schedule cosine --warmup 2"
    done = run("-m", "polymp", "train", *flags.split(), "--log", log)
    first, plan, *rest = map(json.loads, log.read_text().splitlines())
    assert list(first) == ["step", "loss", "lr", "grad_norm", "loss_scale", "skipped", "seconds"]
    assert [each["step"] for each in rest] == list(range(2, 16))
    assert (first["lr"], first["loss_scale"]) == (5e-4, 65536)
    assert rest[-1]["loss"] < first["loss"] - 1
    name = registry.selected().name
    expected = {
        "backend": name,
        "engine": "graph" if name == "oneflow" else "eager",
        "precision": "fp16",
        "emulated": True,
        "dp": 2,
        "tp": 1,
        "pp": 1,
        "zero": 0,
        "optimizer_bytes": 8 * 459_392,
    }
    assert plan["plan"].items() >= expected.items()
    assert len(done.stdout.splitlines()) == 1
    assert all(word in done.stderr for word in ("sha256", "tokens/s", "left"))


def test_eval_counts_every_token_once_at_any_layout(run, folder):
    command = ("-m", "polymp", "eval", "--model", folder, "--json", "--seq-len", 4)
    alone, shared = (
        json.loads(run(*command, "--text", "ünïcode text", "--nproc", ranks).stdout)
        for ranks in (1, 2)
    )
    assert alone["tokens"] == shared["tokens"] == 13
    assert alone["loss"] == pytest.approx(shared["loss"], abs=1e-5)
    assert alone["loss"] == pytest.approx(math.log(256), abs=0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --precision bf61", "Did you mean 'bf16'"),
        ("train --nproc 3 --tp 2", "multiple of 2 ranks"),
        ("train --zero 4", "--zero is 4"),
        ("train --pp 3", "has 2 layers"),
        ("train --sp", "tp must be above 1"),
        ("train --tp 2 --sp --seq-len 7", "multiple of --tp"),
        ("train --nproc 4 --batch 3", "--batch is 3"),
        ("train --lr nan", "--lr is nan"),
        ("train --device tpu --nproc 2", "device is 'tpu'"),
        ("train --data {0}/absent.txt", "absent.txt"),
        ("train --data {0}/config.json --seq-len 999", "needs 1000"),
        ("train --data {0}/config.json --log {0}/config.json", "also an input"),
        ("train --log {0}/absent/log", "cannot be written"),
        ("train --model {0} --tp 2", "sizes that work: 1, 3."),
        ("train --model {0}/absent", "a folder"),
        ("train --save-every 2", "needs --out"),
        ("train --out {0}/config.json", "is a file"),
        ("train --resume {0}", "no finished checkpoint"),
        ("train --fp8-scaling current", "needs --precision fp8"),
        ("convert {0}/config.json {0}/a.pt", "holds no weights"),
        ("convert {0} a.txt", "Name the framework"),
        ("convert {0} a.pt --to paddle", "must end in .pdparams"),
        ("record {0}/absent.py", "not a file"),
        ("compare {0}/config.json {0}/config.json", "not a trace"),
        ("compare --backends torch", "at least two"),
        ("compare --backends torch,padle", "Did you mean 'paddle'"),
        ("eval", "either --text or --data"),
        ("eval --text a", "at least 2"),
        ("launch {0}/absent.py", "not a file"),
    ],
)
def test_wrong_input_gets_one_line_before_any_rank_starts(run, folder, arguments, message):
    done = run("-m", "polymp", *(each.format(folder) for each in arguments.split()), code=2)
    (line,) = done.stderr.splitlines()
    assert message in line
    assert json.loads((folder / "config.json").read_text()) == TINY
