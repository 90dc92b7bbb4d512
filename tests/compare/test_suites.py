"""The long tests that run inside each backend's own environment."""

import os
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


@pytest.fixture
def run_on(run_fresh):
    """These runs start servers of their own, and some of their tests need a fresh process."""

    def run_on(backend, *arguments, **environment):
        python = os.environ[f"POLYMP_PYTHON_{backend.upper()}"]
        return run_fresh(*arguments, python=python, POLYMP_BACKEND=backend, **environment)

    return run_on


@pytest.fixture
def conformance(run_on):
    def conformance(backend, selection, **environment):
        run_on(backend, "-m", "polymp", "conformance", "-k", selection, **environment)

    return conformance


@pytest.mark.alone
@pytest.mark.parametrize(
    ("backend", "selection"),
    [
        ("torch", "slow_graph"),
        ("paddle", "slow_graph"),
        ("oneflow", "slow_graph and not 3ranks and not 4ranks"),
        # A third rank changes nothing of OneFlow's in the eager engine or in shared memory.
        ("oneflow", "(3ranks or 4ranks) and not (eager or shared or layout_of_a_small_model)"),
    ],
)
def test_the_conformance_tests_that_the_default_run_leaves_out(conformance, backend, selection):
    conformance(backend, selection)


def test_conformance_on_the_frameworks_own_transport(conformance, backend):
    """A transport is reached only through the collectives, which these tests use in every way."""
    parts = "test_collectives or test_all_reduce or zero_shards_what_it_should"
    selection = f"ranks and not 1ranks and not slow_graph and ({parts})"
    conformance(backend, selection, POLYMP_TRANSPORT="native")


def test_conformance_on_two_simulated_cards(run):
    command = "-m", "polymp", "conformance", "--device", "cuda", "-k", "2ranks"
    environment = {"POLYMP_BACKEND": "torch", "PYTHONPATH": str(TESTS / "card" / "simulation")}
    run(*command, python=os.environ["POLYMP_PYTHON_CARD"], **environment)


@pytest.mark.alone
def test_faults_and_long_runs(run_on, backend):
    flags = "-m", "slow" if backend == "paddle" else "slow and not once", "-n", 2, "-rP"
    print(run_on(backend, "-m", "pytest", *flags, TESTS / "common").stdout)


@pytest.mark.parametrize("backend", ["torch", "oneflow"])
def test_long_tests_of_one_backend(run_on, backend):
    run_on(backend, "-m", "pytest", "-m", "slow", TESTS / f"on_{backend}")
