import os
import subprocess
import sys
import textwrap

import pytest

TIME_LIMIT = 900


@pytest.fixture(scope="session")
def run():
    """Runs Python in a process of its own, and checks the exit code."""

    def run(*arguments, python=sys.executable, code=0, **environment):
        done = subprocess.run(
            [python, *map(str, arguments)],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "my script.py"
        path.write_text(textwrap.dedent(source))
        return path

    return write
