"""Hand-written ports with other layer names: right ones pass, and planted faults are placed."""

import functools
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from polymp.comparing.comparison import compare
from polymp.comparing.trace import Trace

ROOT = Path(__file__).parents[2]
RIGHT = ["convnet", "convnet+dropout", "transformer", "transformer+dropout"]

# For each variant: the step, phase, layer in PyTorch and layer in the port; and words of the cause.
FAULTS = {
    "paddle": {
        "convnet+unloaded": ("0|initial weights|stem.0|entry.conv", "different starting weights"),
        "convnet+untransposed": ("0|initial weights|hidden|neck", "a transposition"),
        "convnet+epsilon": ("1|forward|block.bn2|second.norm", "1e-05 in torch and 0.001 in"),
        "convnet+gelu": ("1|forward|act|gelu", "none in torch and tanh in paddle"),
        "convnet+momentum": ("1|forward|block.bn1|first.norm", "other way round and needs 0.9"),
        "convnet+near": ("1|forward|stem.1|entry.norm", "0.89 in paddle"),
        "convnet+dropout+rate": ("1|forward|drop|dropout", "0.25 in torch and 0.2 in paddle"),
        "convnet+dropout+place": ("1|forward|drop|dropout", "follows act, and in paddle neck"),
        "convnet+dropout+unscaled": ("1|forward|drop|dropout", "0.75 times"),
        "convnet+dropout+elementwise": ("1|forward|stem.3|None", "a mask of another shape"),
        "convnet+detach": ("1|backward|stem.1|entry.norm", "a detach"),
        "convnet+uncleared": ("2|backward|fc|classifier", "paddle does not clear"),
        "convnet+beta2": ("1|optimizer|stem.0|entry.conv", "0.999 in torch and 0.95 in paddle"),
        "convnet+sgd+nesterov": ("1|optimizer|stem.0|entry.conv", "Nesterov"),
        "transformer+heads": ("1|forward|layers.0.self_attn|blocks.0.self_attn", "4 in paddle"),
        "transformer+mask": ("1|forward|layers.0.self_attn|blocks.0.self_attn", "a mask"),
        "transformer+epsilon": ("1|forward|layers.1.norm1|blocks.1.norm1", "1e-06 in paddle"),
        "transformer+gelu": ("1|forward|layers.1.dropout|blocks.1.dropout", "such as GELU's"),
        "transformer+dropout+attention_rate": (
            "1|forward|layers.1.self_attn|blocks.1.self_attn", "0.1 in torch and 0.2 in paddle",
        ),
        "transformer+ignored": ("1|forward||", "0.7857 times"),  # 22 of 28 labels count
        "transformer+beta1": ("1|optimizer|embed|words", "0.9 in torch and 0.85 in paddle"),
        "transformer+beta2": ("1|optimizer|embed|words", "0.999 in torch and 0.99 in paddle"),
        "transformer+adam_epsilon": ("1|optimizer|.*|.*", "a different epsilon"),
        "transformer+decay": ("1|optimizer|embed|words", "0.1 in torch and 0.01 in paddle"),
        "transformer+schedule": ("4|optimizer|embed|words", "0.0005 in torch and 0.001 in paddle"),
    },
    "oneflow": {
        "convnet+momentum": ("1|forward|block.bn1|4.branch.1", "0.1 in torch and 0.9 in oneflow"),
        "transformer+epsilon": ("1|forward|layers.1.norm2|body.1.after_mlp", "1e-12 in oneflow"),
        "transformer+gelu": ("1|forward|layers.1.dropout|body.1.mlp.2", "body.1.mlp.1 (GELU)"),
        "transformer+dropout+undropped": ("1|forward|layers.1.dropout|body.1.mlp.2", "does not"),
        "transformer+dropout+attention_rate": (
            "1|forward|layers.1.self_attn|body.1.attention", "0.1 in torch and 0.3 in oneflow",
        ),
        "transformer+beta2": ("1|optimizer|embed|tokens", "0.999 in torch and 0.95 in oneflow"),
    },
}  # fmt: skip
PASSING = {"torch": [*RIGHT, "convnet+sgd"], "paddle": [*RIGHT, "convnet+sgd"], "oneflow": RIGHT}


def cases(table):
    return [(name, variant) for name in ("paddle", "oneflow") for variant in table[name]]


@pytest.fixture(scope="module")
def stored(run_on, tmp_path_factory):
    """The path of a variant's trace. One process records all of a backend's."""
    folder = tmp_path_factory.mktemp("ports")

    @functools.cache
    def record(backend):
        script = Path(__file__).with_name("ports") / f"on_{backend}.py"
        run_on(backend, script, folder, *PASSING[backend], *FAULTS.get(backend, ()))

    def stored(backend, variant):
        record("torch")
        record(backend)
        return folder / f"{backend}-{variant}.jsonl"

    return stored


@pytest.fixture
def traces(stored):
    def traces(port, variant):
        original = "+".join(re.findall("convnet|transformer|dropout|sgd", variant))
        return Trace.read(stored("torch", original), "torch"), Trace.read(
            stored(port, variant), port
        )

    return traces


@pytest.mark.parametrize(("port", "variant"), cases(PASSING))
def test_a_right_port_passes(traces, port, variant):
    original, ported = traces(port, variant)
    for result in compare(original, ported), compare(ported, original):
        assert result.verdict.startswith("No difference")
        assert not [each for each in result.leftovers if re.match("parameter|buffer", each.what)]
        has_habit = port == "paddle" and variant.startswith("convnet")
        assert (
            any("paddle: batch norm keeps a biased" in each for each in result.notes) == has_habit
        )
    if "dropout" in variant:
        without = traces(port, variant.removesuffix("+dropout"))[1]
        assert abs(without.records[1].loss - ported.records[1].loss) > 1e-4


@pytest.mark.parametrize(("port", "variant"), cases(FAULTS))
def test_a_planted_fault_is_found_in_its_phase_and_layer(traces, port, variant):
    place, words = FAULTS[port][variant]
    result = compare(*traces(port, variant))
    first = result.first_difference
    found = "|".join(map(str, (first.step, first.phase, *first.modules)))
    assert re.fullmatch(place.replace("|", r"\|"), found), result.verdict
    assert words in result.cause


def test_packed_attention_pairs_with_each_projection(traces):
    pairs = {pair.modules for pair in compare(*traces("oneflow", "transformer")).pairs}
    parts = "", ".q_proj", ".k_proj", ".v_proj"
    assert {("layers.1.self_attn", f"body.1.attention{part}") for part in parts} <= pairs


@pytest.mark.slow
def test_a_right_mobilenet_passes_in_bf16(run, run_on, tmp_path):
    script, stock = Path(__file__).with_name("mobilenet.py"), os.environ["POLYMP_PYTHON_STOCK"]
    for precision in "fp32", "bf16":
        run(script, tmp_path, precision, python=stock, POLYMP_BACKEND="torch")
    run_on("paddle", script, tmp_path, "bf16")
    for original in "torch-fp32", "torch-bf16":
        result = compare(Trace.read(tmp_path / original), Trace.read(tmp_path / "paddle-bf16"))
        assert result.verdict.startswith("No difference"), result.verdict
        assert "evaluation" in {check.phase for check in result.checks}


def changed(trace, change):
    records = [replace(each, items=[change(each, i) for i in each.items]) for each in trace.records]
    return replace(trace, records=records)


def test_only_the_bias_of_the_running_variance_is_allowed(traces):
    def slightly_larger(record, item):
        is_chosen = record.step and item.key == ("buffer", "first.norm", "running_var")
        return item.scaled(1.0001) if is_chosen else item

    original, port = traces("paddle", "convnet")
    first = compare(original, changed(port, slightly_larger)).first_difference
    assert (first.step, first.module, first.tensor) == (1, "block.bn1", "running_var")
    # The same numbers are a fault in a framework without that habit.
    layers = {name: replace(x, framework="oneflow") for name, x in port.records[0].layers.items()}
    port.records[0] = replace(port.records[0], layers=layers)
    assert compare(original, port).first_difference.tensor == "running_var"


def test_a_version_2_trace_still_compares(traces):
    """Of on_paddle.py's transformer+dropout, over its first steps. Never regenerate the fixture."""
    old = Trace.read(ROOT / "tests" / "fixtures" / "trace-v2.jsonl")
    new = traces("oneflow", "transformer+dropout")[1]
    result = compare(old, replace(new, records=new.records[: len(old.records)]))
    assert result.verdict.startswith("No difference")
    assert "Not compared: all that follows the first dropout" in result.verdict
    assert ("words", "forward") in {(check.module, check.phase) for check in result.checks}


def test_a_version_3_trace_still_compares(traces):
    """Of on_paddle.py's convnet+dropout, with 2 steps in full. Never regenerate the fixture."""
    old = Trace.read(ROOT / "tests" / "fixtures" / "trace-v3.jsonl")
    result = compare(old, traces("oneflow", "convnet+dropout")[1])
    assert "evaluation" in {check.phase for check in result.checks}
    assert result.verdict.startswith("No difference")


def test_stored_traces_take_the_same_flags(run, stored):
    command = "-m", "polymp", "compare", stored("torch", "convnet"), stored("paddle", "convnet")
    done = run(*command, "--rename", "fc=classifier", "--ignore", "act")
    assert re.search(r"fc \(Linear\) +classifier \(Linear\) +--rename", done.stdout)
    assert "act (ignored)" in done.stdout
    assert "Try: fc" in run(*command, "--ignore", "fcc", code=2).stderr
    assert "recorded without it" in run(*command, "--dropout", code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["torch:a.py"], "Give one for each run"),
        (["torch:a.py", "padle:b.py"], "Did you mean 'paddle'"),
        (["torch:absent.py", "paddle:b.py"], "absent.py is not a file"),
        (["torch:", "paddle:b.py"], "must be BACKEND:SCRIPT"),
        (["torch:a.py", "paddle:b.py", "--backends", "torch,paddle"], "leave out --backends"),
    ],
)
def test_wrong_scripts_are_refused(run, arguments, words):
    assert words in run("-m", "polymp", "compare", *arguments, code=2).stderr


def test_the_manual_leads_from_a_failing_port_to_a_passing_one(run, tmp_path, monkeypatch):
    manual = (ROOT / "docs" / "comparing-ports.md").read_text()
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "port", tmp_path / "port"))
    draft, fixes = Path("first_draft.py"), re.findall(r"```diff\n-(.*)\n\+(.*)\n```", manual)
    verdicts = re.findall(r"^(?:First|No) difference.*", manual, re.MULTILINE)
    (command,) = re.findall(r"^polymp (compare torch:original.*)", manual, re.MULTILINE)
    for verdict, fix in zip(verdicts, [*fixes, None], strict=True):
        done = run("-m", "polymp", *command.split(), code=1 if fix else 0)
        without_errors = functools.partial(re.sub, r"error \S+ tolerance \S+", "")
        assert without_errors(verdict) in without_errors(done.stdout)
        draft.write_text(draft.read_text().replace(*fix or ("", "")))
    assert draft.read_text() == Path("port.py").read_text()
