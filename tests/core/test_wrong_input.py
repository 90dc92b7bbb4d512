"""Wrong input ends a command with exit code 2 and one line, before any rank starts."""

import json
import subprocess
import sys

import numpy as np
import pytest

from polymp import cli, registry

CONFIG = {
    "vocab_size": 256,
    "hidden_size": 18,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "short.txt").write_text("A short text.")
    (tmp_path / "huge").mkdir()
    (tmp_path / "huge" / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": 10**13}))
    (tmp_path / "chats.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    np.save(tmp_path / "ids.npy", [3, 256])
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --precision bf61", "Did you mean 'bf16'"),
        ("train --nproc 3 --tp 2", "multiple of 2 ranks"),
        ("train --zero 4", "--zero is 4"),
        ("train --epochs 2 --steps 5", "either --epochs or --steps"),
        ("train --optimizer-bits 4", "--optimizer-bits is 4"),
        ("generate --model tiny --prompt a --top-p 0", "--top-p is 0"),
        ("train --pp 3", "has 2 layers"),
        ("train --sp", "tp must be above 1"),
        ("train --tp 2 --sp --seq-len 7", "multiple of --tp"),
        ("train --nproc 4 --batch 3", "--batch is 3"),
        ("train --lr nan", "--lr is nan"),
        ("train --device tpu --nproc 2", "device is 'tpu'"),
        ("train --data {0}/absent.txt", "absent.txt"),
        ("train --data {0}/short.txt --seq-len 999", "needs 1000"),
        ("train --data {0}/config.json --log {0}/config.json", "also an input"),
        ("train --log {0}/absent/log", "cannot be written"),
        ("train --model {0} --tp 2", "sizes that work: 1, 3."),
        ("train --model {0}/absent", "a folder"),
        ("train --save-every 2 --no-save", "neither --out nor --save-every"),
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
        ("train --eval-every 2", "needs --val-data"),
        ("train --val-data {0}/absent.txt --out {0}/new/run", "absent.txt"),
        ("train --data {0}/chats.jsonl", "tiny has no tokenizer.json"),
        ("generate --model tiny --prompt a --system b", "needs a model with a chat template"),
        ("generate --model tiny --prompt a --temperature -1", "--temperature is -1"),
        ("generate --model tiny --prompt a --precision fp8", "one of fp32, bf16, fp16"),
        ("eval", "either --text or --data"),
        ("eval --text a", "at least 2"),
        ("launch {0}/absent.py", "not a file"),
        ("launch --nnodes 2 {0}/config.json", "--master-addr"),
        ("launch --node-rank 1 {0}/config.json", "--node-rank is 1"),
        ("launch --master-port 70000 {0}/config.json", "from 1 to 65535"),
        ("train --data {0}/ids.npy", "token id 256"),
        ("train --model {0}/huge --device cpu --nproc 2", "needs at least"),
        ("train --batch 999999999999 --device cpu", "needs at least"),
        ("eval --model {0}/huge --device cpu --text ab", "has no weights"),
        ("train --tensorboard {0}/config.json/board", "cannot be written"),
    ],
)
def test_wrong_input(folder, arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["polymp", *(x.format(folder) for x in arguments.split())])
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("A process started."))
    monkeypatch.setattr(registry, "_bind", lambda _: pytest.fail("A framework was loaded."))
    with pytest.raises(SystemExit) as end:
        cli.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert end.value.code == 2
    assert message in line
    assert json.loads((folder / "config.json").read_text()) == CONFIG
    assert not (folder / "new").exists()


@pytest.mark.parametrize("variable", ["POLYMP_TRANSPORT", "WORLD_SIZE"])
def test_a_wrong_variable(run, variable):
    done = run("-m", "polymp", "train", "--nproc", 2, code=2, **{variable: "shm"})
    assert done.stderr.startswith(f"polymp: {variable} is 'shm'")
