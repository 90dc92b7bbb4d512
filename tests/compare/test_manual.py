"""The manual's commands, as a user would type them."""

import itertools
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = "commands", "clusters", "checkpoints", "weights", "cross-framework-ci"
POLYMP = """
polymp() {
    local backend=${POLYMP_BACKEND:-torch}
    local python=POLYMP_PYTHON_${backend^^}
    exec "${!python}" -m polymp "$@"
}
python() { exec "$POLYMP_PYTHON_TORCH" "$@"; }
"""
NET = """
from torch import nn
def build():
    return nn.ModuleDict({"embedding": nn.Embedding(4, 3), "fc1": nn.Linear(3, 2)})
"""
SAVE_NET = "import net, torch; torch.save(net.build().state_dict(), 'net.pt')"


@pytest.mark.slow
def test_the_manuals_commands_run(text, tmp_path):
    shutil.copy(text, tmp_path / "book.txt")
    shutil.copy(ROOT / "examples" / "trainer.py", tmp_path / "train.py")
    (tmp_path / "net.py").write_text(NET)
    subprocess.run([os.environ["POLYMP_PYTHON_TORCH"], "-c", SAVE_NET], cwd=tmp_path, check=True)
    manual = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in PAGES)
    manual = "".join(re.findall(r"```sh\n(.*?)```", manual, re.S))
    # tox itself installs polymp and runs the conformance suite.
    commands = re.findall(r"^(?:POLYMP_BACKEND=\w+ )?polymp (?!conformance).*", manual, re.M)
    assert len(commands) > 10
    for command in commands:
        done = subprocess.run(
            ["bash", "-c", POLYMP + command], cwd=tmp_path, capture_output=True, timeout=600
        )
        assert done.returncode == 0, (command, done.stderr.decode())


@pytest.mark.slow
def test_the_fine_tuning_guide_runs_as_written(tmp_path):
    def start(command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(["bash", "-c", POLYMP + command], cwd=tmp_path, **pipes)

    def finish(command):
        with start(command) as process:
            try:
                printed, notices = process.communicate(timeout=1200)
            finally:
                process.kill()
        print(command, notices, printed, sep="")
        assert process.returncode == 0
        return printed, notices

    def val_losses(text):
        return [float(each) for each in re.findall(r"/20 .*val loss ([\d.]+)", text)]

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs" / "fine-tuning.md").read_text()
    ask, make_data, train, resume, ask_again, export = re.findall(r"```sh\n(.*?)```", page, re.S)
    before, *_, after = re.findall(r"```text\n(.*?)```", page, re.S)
    first_answer = finish(ask)[0]
    finish(make_data)
    with start(train) as process:
        lines = list(itertools.takewhile(lambda line: "Saved step" not in line, process.stderr))
        process.kill()
    print(train, *lines, sep="")
    assert process.returncode == -signal.SIGKILL
    _, notices = finish(resume)
    second_answer = finish(ask_again)[0]
    finish(export)
    assert (tmp_path / "tuned" / "tokenizer.json").is_file()
    for large in ("run", "tuned"):
        shutil.rmtree(tmp_path / large)
    assert "Resumed from step 10" in notices
    assert "Plan: paddle" in notices
    first, middle, last = curve = val_losses("".join(lines) + notices)
    assert last < middle < first / 10
    assert curve == pytest.approx(val_losses(page), abs=2e-3)
    assert (first_answer, second_answer) == (before, after)
