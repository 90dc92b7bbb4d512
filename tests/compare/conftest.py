import functools
import json
import os
import re

import pytest

from polymp.data.text import default_text


@pytest.fixture(params=["torch", "paddle", "oneflow"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def run_on(run):
    def run_on(backend, *arguments, code=0):
        python = os.environ[f"POLYMP_PYTHON_{backend.upper()}"]
        return run(*arguments, python=python, code=code, POLYMP_BACKEND=backend)

    return run_on


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """One file for all, since the default text differs between Python versions."""
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(default_text(), "utf-8")
    return path


@pytest.fixture(scope="session")
def train(run_on, text, tmp_path_factory):
    """The log of `polymp train`: its steps, and its plan."""

    @functools.cache
    def train(backend, flags, data=text):
        log = tmp_path_factory.mktemp("run") / "log.jsonl"
        run_on(backend, "-m", "polymp", "train", "--data", data, "--log", log, *flags.split())
        first, plan, *rest = map(json.loads, log.read_text().splitlines())
        compiles = backend == "oneflow" and "--fp8-reduce" not in flags
        assert plan["plan"]["engine"] == ("graph" if compiles else "eager")
        return [first, *rest], plan["plan"]

    return train


@pytest.fixture
def operators(ported):
    """The operators and stock layers that the ports of these architectures use."""

    def operators(names):
        programs = ((ported(names) / name / "program.json").read_text() for name in names)
        found = set(re.findall(r'"(?:function|kind)": ?"([^"]+)"', "".join(programs)))
        assert found
        return found

    return operators
