"""`polymp conformance` on a separately installed backend, with one fault at a time."""

import functools
import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

CONFORMANCE = "-m", "polymp", "conformance"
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
def on_broken(run, tmp_path_factory):
    site, python = tmp_path_factory.mktemp("site"), os.environ["POLYMP_PYTHON_TORCH"]
    package = Path(__file__).with_name("broken_backend")
    run("-m", "pip", "install", "--no-deps", "--target", site, package, python=python)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return functools.partial(run, python=python, PYTHONPATH=path, POLYMP_BACKEND="broken")


@pytest.fixture(scope="module")
def outcomes(on_broken):
    """The exit code and the report for each fault."""
    selections = FAULTS | dict.fromkeys(REFUSALS, FAULTS["recompute that does nothing"])
    selections["none"] = " or ".join(f"({each})" for each in FAULTS.values())
    return json.loads(on_broken("-m", "polymp_broken.in_turn", json.dumps(selections)).stdout)


def test_without_a_fault_the_tests_pass(outcomes):
    """They run last, so this also shows that no fault leaves anything behind in the rank."""
    code, report = outcomes["none"]
    assert code == 0, report


def test_the_command_prints_its_table_and_gaps_are_skips(on_broken, tmp_path):
    selection = "precision_rounds_values or (capability and graph)"
    done = on_broken(*CONFORMANCE, "-k", selection, "--junit", tmp_path / "junit.xml")
    assert re.search(r"conformance of broken.*\nprecision +[1-9]\d* +0 +0\n", done.stdout, re.S)
    (skip,) = ElementTree.parse(tmp_path / "junit.xml").iter("skipped")
    assert "It trains through the eager engine" in skip.get("message")


def test_a_failure_is_the_commands_exit_code(on_broken):
    fault = "a truncating cast"
    on_broken(*CONFORMANCE, "-x", "-k", FAULTS[fault], code=1, POLYMP_FAULT=fault)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_catches(outcomes, fault):
    code, report = outcomes[fault]
    assert code == 1, report
    assert re.search(r"^E +(AssertionError|assert|Failed)", report, re.M), report


@pytest.mark.parametrize("fault", REFUSALS)
def test_an_undeclared_gap_is_a_failure(outcomes, fault):
    code, report = outcomes[fault]
    assert code == 1, report
    assert "Recomputation is out of order" in report
    assert "The capability table declares no such gap" in report
