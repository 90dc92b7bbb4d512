"""`assert_same`: running a case on each backend, and explaining the first difference."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from polymp import registry
from polymp.comparing import tolerances, views
from polymp.comparing.comparison import compare
from polymp.comparing.pairing.hints import Hints
from polymp.comparing.pairing.model import Pairing
from polymp.comparing.pairing.outline import Outline
from polymp.comparing.result import Check, Comparison, Phase, contrast, shown
from polymp.comparing.trace import Trace
from polymp.errors import SetupError, check_choice, check_number
from polymp.interfaces.types import Array
from polymp.numerics.policy import PRECISIONS
from polymp.support.listing import abridged
from polymp.testing import messages, workers
from polymp.testing.messages import MODES, Case, Report, Run, Weights

Builder = Callable[[], Any]


def assert_same(
    build: Builder | Mapping[str, Builder],
    *inputs: Array,
    backends: Sequence[str] | None = None,
    precision: str = "fp32",
    tolerance: float | None = None,
) -> None:
    """Assert that a module computes the same on several backends, each in its own environment.

    All get the first backend's weights, and the same dropout masks. Every layer's outputs, the
    gradients of the inputs and the weights, and the buffers are compared, in training mode and then
    in evaluation mode.

    Args:
        build: Returns the module. It is a function or a class at the top level of a module or of
            the test file, or a `functools.partial` of one. For a hand-written port, pass a dict
            that has one for each backend.
        inputs: The module's arguments, as NumPy arrays.
        backends: The first is the reference. By default the dict's keys, or else all backends.
        precision: "fp32", "bf16", "fp16" or "fp8".
        tolerance: One relative tolerance for every tensor, in place of the precision's.

    Raises:
        AssertionError: A backend differs from the first, is missing, raises, crashes or hangs.
        SetupError: An argument is wrong.
    """
    __tracebackhide__ = True
    builders = _builders(build, backends)
    check_choice("precision", precision, PRECISIONS)
    check_number("tolerance", 1 if tolerance is None else tolerance, bounds="()")
    for number, each in enumerate(inputs):
        if not isinstance(each, np.ndarray) or each.dtype.kind not in "biuf":
            raise SetupError(
                f"Input {number} is {each!r:.40}; it must be a NumPy array of numbers. Give "
                "settings to the builder, with functools.partial."
            )
    cases = {name: Case(each, inputs, precision) for name, each in builders.items()}
    if problems := _problems(cases, tolerance):
        raise AssertionError("\n\n".join(problems))


def _builders(build: Any, backends: Sequence[str] | None) -> dict[str, Builder]:
    if os.environ.get(workers.IN_WORKER):
        raise SetupError(
            "The builder's file calls assert_same when it is imported. Call it in a test function."
        )
    if isinstance(build, Mapping):
        given = {registry.find(name, "A key of build").name: each for name, each in build.items()}
    else:
        given = dict.fromkeys(registry.specs(), build)
    if isinstance(backends, str):
        raise SetupError(f'backends is {backends!r}; it must be a list, as ["torch", "paddle"].')
    names = given if backends is None else [registry.find(x, "backends").name for x in backends]
    if len(set(names)) < 2:
        raise SetupError(f"It takes two backends to compare, but there is only {list(names)}.")
    for name in names:
        if not callable(given.get(name)) or hasattr(given[name], "training"):
            kind = type(given.get(name)).__name__
            raise SetupError(
                f"build has a {kind} for {name}, not a function that makes the module."
            )
        messages.dumps(given[name])  # refuse it before any worker starts
    return {name: given[name] for name in names}


def _problems(cases: dict[str, Case], tolerance: float | None) -> list[str]:
    team = {name: workers.Worker(registry.find(name)) for name in cases}
    first, *others = cases
    try:
        for name in cases:
            team[name].start()
        reference = team[name := first].run(cases[first])
    except workers.WorkerFailure as failure:
        return [f"{name} {failure}"]

    def problem(name: str) -> str:
        try:
            return _difference((first, name), reference, team[name], cases[name], tolerance)
        except workers.WorkerFailure as failure:
            return f"{name} {failure}"

    with ThreadPool(len(others)) as pool:  # whose threads, unlike an executor's, delay no Ctrl-C
        return list(filter(None, pool.map(problem, others)))


def _difference(
    names: tuple[str, str],
    reference: Report,
    worker: workers.Worker,
    case: Case,
    limit: float | None,
) -> str:
    """Run a case with the reference's weights. A port first has to show which are which."""
    weights, pairs = {mode: run.weights for mode, run in reference.runs.items()}, ""
    report = worker.run(replace(case, weights=weights))
    own = report.runs["training"]
    if _shapes(own.weights) != _shapes(weights["training"]):
        pairing = _pairing(names, reference.runs["training"], own)
        renamed = {mode: _for_port(pairing, weights[mode], own.weights) for mode in MODES}
        report, pairs = worker.run(replace(case, weights=renamed)), _guessed_pairs(pairing)
    for mode in MODES:
        result = _compared(names, reference.runs[mode], report.runs[mode], limit)
        if result.first_difference:
            return _explained(result, mode, (reference, report)) + pairs
    return ""


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in weights.items()}


def _traces(names: tuple[str, str], *runs: Run) -> Iterator[Trace]:
    for name, run in zip(names, runs, strict=True):
        with messages.file_in_memory(run.trace) as path:
            yield Trace.read(path, name)


def _pairing(names: tuple[str, str], *runs: Run) -> Pairing:
    first, second = (Outline(trace, 0) for trace in _traces(names, *runs))
    return Pairing(first, second, Hints())


def _for_port(pairing: Pairing, weights: Weights, own: Weights) -> Weights:
    """Give the reference's weights the names and the arrangements of their partners."""
    result = {name: array.copy() for name, array in own.items()}
    for source, target in (pair.sides for pair in pairing.weights):
        given = views.array_in(source.view, weights[source.name])
        place = views.array_in(target.view, result[target.name])
        if given.shape == place.shape:  # or the comparison reports the two shapes
            place[...] = given
    return result


def _guessed_pairs(pairing: Pairing) -> str:
    pairs = [pair.modules for pair in pairing.weights if pair.basis != "name"]
    listed = abridged([" = ".join(map(shown, each)) for each in dict.fromkeys(pairs)], 8)
    return f"\nWeights were paired by their shapes and the order of calls: {listed}" * bool(pairs)


def _compared(names: tuple[str, str], first: Run, second: Run, limit: float | None) -> Comparison:
    """Compare the layers by their traces, and the module's own results element by element."""
    reference, other = _traces(names, first, second)
    result = compare(reference, other, limit)
    limits = tolerances.for_precisions(reference.records[-1].setting["precision"])
    outputs = [{f"output {n}": x for n, x in enumerate(each.outputs)} for each in (first, second)]
    inputs = [
        {f"gradient of input {n}": x for n, x in each.gradients.items()} for each in (first, second)
    ]
    phases: list[tuple[Phase, float, list[dict[str, Array]]]] = [
        ("forward", limits.forward, outputs),
        ("backward", limits.backward, inputs),
    ]
    for phase, floor, (expected, actual) in phases:
        upstream = [c for c in result.checks if c.phase in ("initial weights", "forward", phase)]
        if any(check.failed for check in upstream):
            break
        worst = max((check.error for check in upstream), default=0.0)
        allowed = limit or limits.after(floor, worst, tolerances.JUMP)
        for what in expected | actual:
            error, cause = _error(names, expected.get(what), actual.get(what))
            if (check := Check(1, phase, ("", ""), what, error, allowed)).failed:
                return replace(result, checks=[check], cause=cause)
    return result


def _error(names: tuple[str, str], first: Array | None, second: Array | None) -> tuple[float, str]:
    """Return the relative error of two arrays, and its likely cause."""
    if first is None or second is None:
        return math.inf, f"only {names[first is None]} returns it."
    forms = [
        (list(x.shape), "floats" if x.dtype.kind == "f" else "integers") for x in (first, second)
    ]
    if forms[0] != forms[1]:
        return math.inf, f"it has {contrast(names, *(f'{n} {kind}' for n, kind in forms))}."
    exact = ~(np.isfinite(first) & np.isfinite(second)) | (first.dtype.kind != "f")
    if not np.array_equal(first[exact], second[exact], equal_nan=first.dtype.kind == "f"):
        return math.inf, "other integers, or infinities or NaNs in other places."
    ours, theirs = (x[~exact].astype(np.float64) for x in (first, second))
    size = max(np.linalg.norm(ours), np.linalg.norm(theirs))
    error = float(np.linalg.norm(ours - theirs) / (size or 1.0))
    return error, "the module's own code, or a detach in it, since the layers inside it agree."


def _explained(result: Comparison, mode: str, reports: tuple[Report, Report]) -> str:
    check = result.first_difference
    assert check is not None
    phase = {"evaluation": "forward without gradients"}.get(check.phase, check.phase)
    lines = [
        f"{result.runs[1]} differs from {result.runs[0]} in {mode} mode: {phase}, layer "
        f"{check.place(result.runs)}, {check.tensor}: error {check.error:.2e}, tolerance "
        f"{check.tolerance:.2e}"
    ]
    for trace, report, names in zip(
        (result.reference, result.other), reports, check.modules, strict=True
    ):
        for name in filter(report.sources.__contains__, [] if names is None else names.split(", ")):
            source = report.sources[name].removeprefix(os.getcwd() + os.sep)
            lines.append(f"  {trace.name}: {trace.records[0].layers[name].type}.forward, {source}")
    if result.cause:
        lines.append(f"Likely cause: {result.cause}")
    return "\n".join(lines)
