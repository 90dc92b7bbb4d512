"""The long tests that run inside each backend's own environment."""

import os
from pathlib import Path

import pytest

COMMON = Path(__file__).parents[1] / "common"


@pytest.mark.parametrize(
    ("transport", "selection"),
    [
        ("native", "2ranks and (collectives or all_reduce) and not graph"),
        pytest.param("native", "", marks=pytest.mark.slow),
        pytest.param("shared", "", marks=pytest.mark.slow),
    ],
)
def test_conformance(run, backend, transport, selection):
    python = os.environ[f"POLYMP_PYTHON_{backend.upper()}"]
    environment = {"POLYMP_BACKEND": backend, "POLYMP_TRANSPORT": transport}
    run("-m", "polymp", "conformance", "-k", selection, python=python, **environment)


@pytest.mark.slow
def test_faults_and_long_runs(run_on, backend):
    print(run_on(backend, "-m", "pytest", "-m", "slow", "-s", COMMON).stdout)
