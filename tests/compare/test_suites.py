"""The long tests that run inside each backend's own environment."""

import os
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


@pytest.fixture
def conformance(run):
    def conformance(backend, transport, selection):
        python = os.environ[f"POLYMP_PYTHON_{backend.upper()}"]
        environment = {"POLYMP_BACKEND": backend, "POLYMP_TRANSPORT": transport}
        run("-m", "polymp", "conformance", "-k", selection, python=python, **environment)

    return conformance


@pytest.mark.alone
def test_graphs_that_compile_slowly(conformance):
    """The default run has every other conformance test on the shared transport.

    One transport is enough, because a graph does its own communication. polymp's transport carries
    only its batches and results, as it does for the quicker graphs that run on both.
    """
    conformance("oneflow", "shared", "slow_graph")


def test_conformance_on_the_frameworks_own_transport(conformance, backend):
    """A transport is reached only through the collectives, which these tests use in every way."""
    parts = "test_collectives or test_all_reduce or zero_shards_what_it_should"
    conformance(backend, "native", f"ranks and not 1ranks and not slow_graph and ({parts})")


def test_conformance_on_two_simulated_cards(run):
    python, selection = os.environ["POLYMP_PYTHON_CARD"], "2ranks and not slow_graph"
    environment = {"POLYMP_BACKEND": "torch", "PYTHONPATH": str(TESTS / "card" / "simulation")}
    run(
        "-m",
        "polymp",
        "conformance",
        "--device",
        "cuda",
        "-k",
        selection,
        python=python,
        **environment,
    )


@pytest.mark.alone
def test_faults_and_long_runs(run_on, backend):
    print(run_on(backend, "-m", "pytest", "-m", "slow", "-n", 2, "-rP", TESTS / "common").stdout)


@pytest.mark.parametrize("backend", ["torch", "oneflow"])
def test_long_tests_of_one_backend(run_on, backend):
    run_on(backend, "-m", "pytest", "-m", "slow", TESTS / f"on_{backend}")
