"""The long tests that run inside each backend's own environment."""

import os
from pathlib import Path

import pytest

COMMON = Path(__file__).parents[1] / "common"


pytestmark = pytest.mark.slow


@pytest.mark.parametrize("transport", ["shared", "native"])
def test_conformance(run, backend, transport):
    python = os.environ[f"POLYMP_PYTHON_{backend.upper()}"]
    environment = {"POLYMP_BACKEND": backend, "POLYMP_TRANSPORT": transport}
    run("-m", "polymp", "conformance", python=python, **environment)


def test_faults_and_long_runs(run_on, backend):
    print(run_on(backend, "-m", "pytest", "-m", "slow", "-s", COMMON).stdout)
