"""The manual's commands, as a user would type them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = "commands", "clusters", "checkpoints", "weights", "cross-framework-ci"
POLYMP = """
polymp() {
    local backend=${POLYMP_BACKEND:-torch}
    local python=POLYMP_PYTHON_${backend^^}
    "${!python}" -m polymp "$@"
}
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
