"""The manual's commands, as a user would type them."""

import itertools
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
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
EXPORT_RECOGNIZER = """
import numpy as np, paddle
from paddle_architectures import build, integers, normal
model, images = build("ocr_recognizer"), normal(8, 3, 48, 64)
for _ in range(30):  # for the norms' statistics
    model(paddle.to_tensor(images[:2, :, :, :32]))
model.eval()
paddle.jit.save(model, "exported/inference", [paddle.static.InputSpec([None, 3, 48, None])])
np.savez("lines.npz", images=images, labels=integers(37, 8, 3), lengths=integers(4, 8))
np.save("exported.npy", model(paddle.to_tensor(images[:3, :, :, :40])).numpy())
"""
RUN_PORTS = """
import importlib.util, numpy as np, polymp
assert importlib.util.find_spec("paddle") is None
images = polymp.tensor(np.load("lines.npz")["images"][:3, :, :, :40])
for name in "recognizer", "tuned":
    np.save(name, polymp.to_numpy(polymp.load_model(name)(images)))
"""
RUN_DEPLOYED = """
import sys, numpy as np, paddle
images = paddle.to_tensor(np.load("lines.npz")["images"][:3, :, :, :40])
np.save("deployed", paddle.jit.load("deployed/inference")(images).numpy())
assert "polymp" not in sys.modules
"""


@pytest.mark.slow
def test_the_recognizer_goes_to_pytorch_and_back_as_written(
    run_on, run_fresh, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    models = f"import sys; sys.path.append({str(ROOT / 'tests' / 'porting')!r})"
    run_on("paddle", "-c", models + EXPORT_RECOGNIZER)
    (block,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "from-paddle.md").read_text(), re.S)
    printed = "".join(
        subprocess.check_output(["bash", "-c", POLYMP + command], text=True, timeout=600)
        for command in block.splitlines()
    )
    print(printed)
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", printed)]
    assert sum(losses[-2:]) < 0.8 * sum(losses[:2])
    run_on("torch", "-c", RUN_PORTS)
    run_fresh("-c", RUN_DEPLOYED, python=os.environ["POLYMP_PYTHON_PADDLE"])
    exported, ported, tuned, deployed = (
        np.load(f"{x}.npy") for x in ("exported", "recognizer", "tuned", "deployed")
    )
    np.testing.assert_allclose(ported, exported, atol=1e-4)
    np.testing.assert_allclose(deployed, tuned, atol=1e-4)
    assert np.abs(tuned - ported).max() > 0.05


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
