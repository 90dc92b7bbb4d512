"""Sketches, their views, and the trace file."""

import json
from pathlib import Path

import numpy as np
import pytest

import polymp
from polymp.comparing import trace, views
from polymp.comparing.comparison import compare
from polymp.comparing.sketch import Sketch
from polymp.comparing.trace import Trace

FIXTURES = Path(__file__).parents[1] / "fixtures"
VIEWS = {
    "transposed": lambda x: x.swapaxes(0, 1),
    "squeezed": np.squeeze,
    "first third": lambda x: x[:2],
    "last third": lambda x: x[4:],
    "transposed, second third": lambda x: x.swapaxes(0, 1)[3:6],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("cut", [(1, 4), (3, 2), (5, 8)])
def test_the_views_of_boxes_add_up_to_the_sketch_of_the_rearranged_tensor(view, cut):
    whole = np.random.default_rng(0).standard_normal((6, 9, 1)).clip(0)
    boxes = [
        views.sketch_in(view, whole.shape, (top, left, 0), whole[top:bottom, left:right])
        for top, bottom in ((0, cut[0]), (cut[0], 6))
        for left, right in ((0, cut[1]), (cut[1], 9))
    ]
    actual, expected = sum(boxes[1:], boxes[0]), Sketch.of(VIEWS[view](whole))
    assert (actual.count, actual.zeros) == (expected.count, expected.zeros)
    np.testing.assert_allclose(actual.sums, expected.sums, atol=1e-12)
    np.testing.assert_array_equal(actual.samples, expected.samples)
    assert set(actual.samples) <= set(VIEWS[view](whole).flat)


@pytest.mark.parametrize("version", range(1, trace.VERSION + 1))
def test_a_trace_of_each_version_opens_and_equals_itself(version):
    stored = Trace.read(FIXTURES / f"trace-v{version}.jsonl")
    result = compare(stored, stored)
    assert result.verdict.startswith("No difference")
    assert {check.phase for check in result.checks} >= {"forward", "backward", "optimizer"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record["items"][0].pop(-2),
        lambda record: record["items"][0][-1].update(shape="wide"),
        lambda record: record["items"][0][-1].update(
            views={"upside down": record["items"][0][4:9]}
        ),
        lambda record: record["layers"][""].update(settings={"momentum": []}),
    ],
)
def test_a_damaged_trace_is_refused(damage, tmp_path):
    lines = [json.loads(line) for line in (FIXTURES / "trace-v2.jsonl").read_text().splitlines()]
    damage(lines[1])
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(polymp.SetupError, match="is damaged"):
        Trace.read(tmp_path / "trace")


def test_a_line_past_the_limit_is_refused_as_such(monkeypatch):
    monkeypatch.setattr(trace, "LINE_BYTES", 1000)
    with pytest.raises(polymp.SetupError, match=r"line 2 of .* longer than the limit"):
        Trace.read(FIXTURES / "trace-v1.jsonl")
