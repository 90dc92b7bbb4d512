"""`polymp record` and `polymp compare`."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from polymp.comparing.comparison import compare
from polymp.comparing.trace import Trace

SCRIPT = Path(__file__).with_name("faulty.py")
COMPARE = ("-m", "polymp", "compare")
FAULTS = {
    "transposed": "step 0, initial weights, module square, weight",
    "epsilon": "step 1, forward, module norm, output",
    "gelu": "step 1, forward, module act, output",
    "output": "step 1, forward, module gate, output",
    "gradient": "step 1, backward, module gate, gradient of the input",
    "decay": "step 1, optimizer, module up, norm of weight",
    "order": "step 3, data, module (model), the batch's rows in another order",
    "rate": "step 12, optimizer, module up, update of",
    "evaluation": "step 12, evaluation, module gate, output",
    "prediction": "step 12, evaluation, module (model), output",
}
RECORD_EACH = """
import os, runpy, sys
from polymp.comparing.recording import recorder
_, script, folder, backend, *faults = sys.argv
for fault in faults:
    os.environ[recorder.PATH], sys.argv[1:] = f"{folder}/{fault}", [backend, fault]
    recorder.requested.cache_clear()
    runpy.run_path(script)
"""


def verdict(done):
    (line,) = (each for each in done.stdout.splitlines() if each.startswith("First difference: "))
    assert re.search(r": error \d\S+, tolerance \d", line)
    return line.removeprefix("First difference: ")


@pytest.fixture(scope="module")
def record(run_on, tmp_path_factory):
    def record(backend, *command):
        path = tmp_path_factory.mktemp("trace") / "trace.jsonl"
        run_on(backend, "-m", "polymp", "record", "--out", path, *command)
        return path

    return record


@pytest.fixture(scope="module")
def reference(record):
    return record("torch", SCRIPT)


@pytest.mark.slow
def test_the_built_in_run_agrees_on_all_backends(run):
    done = run(*COMPARE)
    assert done.stdout.count("No difference") == 2
    assert "oneflow: losses and weights come from the compiled graph" in done.stdout


def test_a_script_without_a_fault_agrees(run, record, reference):
    printed = run(*COMPARE, reference, record("paddle", SCRIPT), record("oneflow", SCRIPT)).stdout
    assert printed.count("Not compared: activations and gradients after step 10.") == 2
    assert printed.count("losses and weights come from the compiled graph") == 1


@pytest.mark.parametrize("backend", ["paddle", pytest.param("oneflow", marks=pytest.mark.slow)])
def test_each_planted_fault_is_placed(run_on, reference, backend, tmp_path):
    run_on(backend, "-c", RECORD_EACH, SCRIPT, tmp_path, backend, *FAULTS)
    for fault, place in FAULTS.items():
        result = compare(Trace.read(reference), Trace.read(tmp_path / fault))
        assert result.verdict.startswith(f"First difference: {place}"), result.verdict


def test_the_reports_hold_the_verdict_and_keep_names_as_text(run, tmp_path):
    reports = "--junit", tmp_path / "junit.xml", "--html", tmp_path / "page.html"
    done = run(
        *COMPARE,
        "--backends",
        "torch,oneflow",
        *reports,
        SCRIPT,
        "--",
        "oneflow",
        "gradient",
        "--help",
        code=1,
    )
    assert verdict(done).startswith(FAULTS["gradient"] + " (from an eager replay)")
    cases = {
        each.get("name"): [c.tag for c in each]
        for each in ElementTree.parse(reports[1]).iter("testcase")
    }
    assert cases == {
        "data": [],
        "initial weights": [],
        "forward": [],
        "backward": ["failure"],
        "optimizer": ["skipped"],
        "evaluation": ["skipped"],
    }
    page = reports[3].read_text()
    assert "&lt;b&gt;head&lt;/b&gt;" in page
    assert not re.search(r'<b>|src=|href=(?!"#)|url\(', page)


def test_a_missing_backend_or_a_script_that_does_not_train_is_no_pass(
    run, run_on, script, tmp_path
):
    done = run(*COMPARE, "--backends", "torch,paddle", code=2, POLYMP_PYTHON_PADDLE="")
    assert "paddle is not installed" in done.stderr
    assert "no step" in run(*COMPARE, "--backends", "torch,torch", script("pass"), code=2).stderr
    assert (
        "on torch failed"
        in run(*COMPARE, "--backends", "torch,torch", script("1/0"), code=1).stderr
    )


@pytest.mark.slow
def test_two_layouts_and_two_precisions(run, record, text):
    train = "--", "-m", "polymp", "train", "--data", text, "--steps", 4, "--seq-len", 16
    plain, half = record("torch", *train), record("paddle", *train, "--precision", "bf16")
    split = record(
        "torch", *train, "--nproc", 4, "--tp", 2, "--sp", "--zero", 3, "--micro-batch", 4
    )
    assert "the elements of activations" in run(*COMPARE, plain, split, half).stdout
    strictly = run(*COMPARE, plain, half, "--tolerance", 1e-4, code=1)
    assert verdict(strictly).startswith("step 1, forward, module model.embed_tokens, output")


def test_a_version_1_trace_still_compares(run, record):
    """Of faulty.py without a fault, on PyTorch. Never regenerate the fixture."""
    run(
        *COMPARE,
        Path(__file__).parents[1] / "fixtures" / "trace-v1.jsonl",
        record("paddle", "--no-dropout", SCRIPT),
    )


@pytest.mark.slow
def test_smollm2_agrees_and_its_trace_is_small(run, record, text):
    flags = "--model HuggingFaceTB/SmolLM2-135M-Instruct --steps 3 --batch 1 --seq-len 64"
    traces = [
        record(each, "--", "-m", "polymp", "train", "--data", text, *flags.split())
        for each in ("torch", "paddle")
    ]
    print(run(*COMPARE, *traces).stdout, f"{traces[0].stat().st_size / 2**20:.1f} MiB")
    assert traces[0].stat().st_size < 3 * 2**20
