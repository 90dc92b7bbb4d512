"""`polymp conformance` on a separately installed backend, with one fault at a time."""

import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

# Each with the tests that are run for it, which pass without the fault.
FAULTS = {
    "a sum for a mean": "all_reduce_trains and 2ranks",
    "a row bias added once per rank": "parallel_linear_matches_the_unsplit and row and 2ranks",
    "a truncating cast": "precision_rounds",
    "a cast that does nothing": "precision_rounds",
    "a scaler that never skips": "precision_scaler and not 2ranks",
    "a record that is a copy": "scaling_records",
    "a cast that spares the gradient": "precision_rounds_operands",
    "the tanh GELU": "operator and gelu",
    "Adam without bias correction": "trainer_takes_a_native_model",
    "recompute that does nothing": "trainer_recompute_replays",
    "a random state that is not restored": "checkpoint_resumes and fp16",
    "a broadcast from the wrong rank": "collectives_of_strided and 2ranks and float32",
    "an input gradient that is not summed": "matches_the_unsplit and column and 2ranks",
    "an amax that hides inf": "scaling_never_hides",
    "a stale gap": "capability_works and pipeline",
}
# Recomputation that breaks by refusing, although the capability table says that it works.
REFUSALS = [
    "a refusal of a feature that is declared to work",
    "a refusal that names no feature",
    "a bare skip",
]


@pytest.fixture(scope="module")
def conformance(run, tmp_path_factory):
    site, python = tmp_path_factory.mktemp("site"), os.environ["POLYMP_PYTHON_TORCH"]
    package = Path(__file__).with_name("broken_backend")
    run("-m", "pip", "install", "--no-deps", "--target", site, package, python=python)

    def conformance(fault, *flags, code):
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        environment = {"PYTHONPATH": path, "POLYMP_BACKEND": "broken", "POLYMP_FAULT": fault}
        return run("-m", "polymp", "conformance", *flags, python=python, code=code, **environment)

    return conformance


def test_without_a_fault_the_tests_pass_and_gaps_are_skips(conformance, tmp_path):
    selection = " or ".join(f"({each})" for each in [*FAULTS.values(), "capability and graph"])
    done = conformance("", "-k", selection, "--junit", tmp_path / "junit.xml", code=0)
    assert re.search(r"conformance of broken.*\nprecision +[1-9]\d* +0 +0\n", done.stdout, re.S)
    (skip,) = ElementTree.parse(tmp_path / "junit.xml").iter("skipped")
    assert "It trains through the eager engine" in skip.get("message")


@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_catches(conformance, fault):
    done = conformance(fault, "-x", "-k", FAULTS[fault], code=1)
    assert re.search(r"^E +(AssertionError|assert|Failed)", done.stdout, re.M), done.stdout


@pytest.mark.parametrize("fault", REFUSALS)
def test_an_undeclared_gap_is_a_failure(conformance, fault):
    done = conformance(fault, "-x", "-k", FAULTS["recompute that does nothing"], code=1)
    assert "Recomputation is out of order" in done.stdout
    assert "The capability table declares no such gap" in done.stdout
