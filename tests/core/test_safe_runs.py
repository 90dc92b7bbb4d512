"""By default a run is saved, is complete in itself, and loses nothing that it did not write."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
from chat_model import CHATS, TEMPLATE, write_chat_model, write_lines

from polymp.support import storage

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-0.2.0"


@pytest.fixture
def polymp(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line, **options: run("-m", "polymp", *line.split(), **options)


def steps_in(run):
    return [int(each.name[5:]) for each in sorted(Path(run).glob("step-*"))]


def test_a_run_is_saved_unasked_and_only_its_periodic_checkpoints_rotate(polymp):
    small = "--seq-len 8 --batch 2"
    polymp(f"train {small} --steps 1 --no-save")
    assert not os.listdir()
    said = polymp(f"train {small} --steps 4 --save-every 1 --keep 2 --nproc 2 --log log").stderr
    (run,) = Path("runs").iterdir()
    assert f"The run is saved in {run}" in said
    assert steps_in(run) == [3, 4]
    (run / "step-00000003" / "scores.txt").touch()
    said = polymp(f"train --resume {run} --steps 8").stderr
    assert "dp 2" in said
    assert steps_in(run) == [3, 4, 7, 8]
    assert json.loads(Path("log").read_text().splitlines()[-1])["step"] == 8
    # A branch gets a folder of its own, and keeps the checkpoint that it names.
    said = polymp(f"train --resume {run}/step-00000007 --steps 9 --nproc 1").stderr
    assert "dp 1" in said
    assert sorted(map(steps_in, Path("runs").iterdir())) == [[3, 4, 7, 8], [8, 9]]
    polymp(f"train --resume {run} --steps 10 --nproc 1")
    assert steps_in(run) == [3, 4, 7, 8, 9, 10]


def test_a_run_needs_nothing_else_and_its_export_stops_at_the_end_of_a_turn(polymp, tmp_path):
    base, data = write_chat_model(tmp_path / "base"), write_lines(tmp_path / "chats.jsonl", CHATS)
    assert "has no weights" in polymp("eval --model base --text Hello", code=2).stderr
    polymp("train --model base --data chats.jsonl --epochs 1 --batch 2 --out run")
    assert steps_in("run") == [2]
    before = polymp("eval --model run --data chats.jsonl").stdout
    write_chat_model(base, TEMPLATE.replace("<turn>", "<begin>"))
    assert "another tokenizer or chat" in polymp("train --resume run --model base", code=2).stderr
    shutil.rmtree(base)
    assert polymp("eval --model run --data chats.jsonl").stdout == before
    write_lines(data, CHATS[:2])
    assert "chats.jsonl has changed" in polymp("train --resume run --steps 3", code=2).stderr
    polymp("train --resume run --steps 3 --data chats.jsonl")

    polymp("convert run tuned --to hf")
    assert transformers.AutoTokenizer.from_pretrained("tuned").chat_template == TEMPLATE
    assert transformers.GenerationConfig.from_pretrained("tuned").eos_token_id == [1, 3]
    polymp("convert run tuned --to hf --overwrite")
    Path("tuned/.git").mkdir()
    assert "such as .git" in polymp("convert run tuned --to hf --overwrite", code=2).stderr
    assert "a model's folder" in polymp("train --model tuned --out tuned", code=2).stderr
    shutil.copytree("run", "tuned", dirs_exist_ok=True)
    assert (
        "both a model's weights and a run" in polymp("eval --model tuned --text a", code=2).stderr
    )
    Path("notes").write_text("Mine.")
    assert "holds something else" in polymp("train --log notes", code=2).stderr


def test_a_run_of_0_2_0_resumes_and_exports_and_checks_its_tokenizer(polymp, tmp_path):
    """Two steps on `CHATS`, of the model "example/chat" that `write_chat_model` makes."""
    expected = json.loads((FIXTURE / "expected.json").read_text())
    shutil.copytree(FIXTURE / "run", "run")
    (tmp_path / "example").mkdir()
    base = write_chat_model(tmp_path / "example" / "chat", **expected["config"])
    write_lines(tmp_path / "chats.jsonl", CHATS)
    polymp("convert run tuned --to hf")
    found = json.loads(polymp("eval --model tuned --data chats.jsonl --json").stdout)
    assert found == pytest.approx(expected["eval"], abs=1e-5)
    said = polymp("train --resume run --data chats.jsonl --steps 4 --log log").stderr
    assert "another text" not in said
    lines = map(json.loads, Path("log").read_text().splitlines())
    assert [e["loss"] for e in lines if "step" in e] == pytest.approx(expected["losses"], abs=1e-5)

    (base / "tokenizer.json").write_text(
        (base / "tokenizer.json").read_text().replace('"!"', '"??"')
    )
    for command in "eval --text a --model", "train --resume", "convert --to hf":
        target = " other" * command.startswith("convert")
        assert "has changed" in polymp(f"{command} run/step-00000002{target}", code=2).stderr
    polymp("eval --text ab --model run")


def test_generated_text_cannot_control_a_terminal_or_break_its_encoding(polymp):
    text = "a\x1b[2J€"
    np.save("ids.npy", list(text.encode()) * 99)
    polymp("train --data ids.npy --steps 30 --seq-len 16 --batch 4 --lr 3e-3 --out run")
    command = [
        sys.executable,
        *["-m", "polymp", "generate", "--model", "run", "--prompt", "a", "--max-tokens", "7"],
    ]
    terminal, its_end = pty.openpty()
    latin = os.environ | {"PYTHONIOENCODING": "latin-1"}
    subprocess.run(command, stdout=its_end, env=latin, check=True, timeout=120)
    assert os.read(terminal, 99) == rb"\x1b[2J\u20ac" + b"\r\n"
    os.close(terminal), os.close(its_end)


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("killed_at", range(1, 4))
def test_a_kill_while_a_folder_is_replaced_loses_nothing(
    run, script, tmp_path, can_swap, killed_at
):
    source = """
        import itertools, os, pathlib, sys
        from polymp.support import storage
        calls = itertools.count(1)
        def kill(event, _):
            if event in ("os.rename", "shutil.rmtree") and next(calls) == int(sys.argv[2]):
                os._exit(0)
        if sys.argv[3] == "False":
            storage._exchange = lambda *_: False
        sys.addaudithook(kill)
        with storage.atomic_output(pathlib.Path(sys.argv[1]), True, ["file"]) as draft:
            storage.write_files(draft, {"file": b"new"})
    """
    storage.write_files(folder := tmp_path / "outputs" / "port", {"file": b"old"})
    run(script(source), folder, killed_at, can_swap)
    assert folder.exists() or not can_swap
    with pytest.raises(ValueError, match="exists"), storage.atomic_output(folder, False, ["file"]):
        pass
    assert os.listdir(folder.parent) == ["port"]
    assert (folder / "file").read_bytes() in (b"old", b"new")
