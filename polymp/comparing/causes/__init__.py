"""Naming the likely cause of the first difference, where the numbers show one.

A cause is text that continues "Likely cause: ". It never decides whether a comparison passes.
"""

from __future__ import annotations

import itertools

from polymp.comparing.causes import forward_backward, weights
from polymp.comparing.causes.scene import Scene
from polymp.comparing.checking.model import Finding
from polymp.comparing.pairing.model import Pairing
from polymp.comparing.trace import Record


def likely_cause(finding: Finding, pairing: Pairing, records: tuple[Record, Record]) -> str:
    """Explain a failed check of the step that has these records, or return an empty text."""
    scene, match, phase = Scene(pairing, records), finding.match, finding.check.phase
    if phase == "data":
        causes = forward_backward.of_batch(scene)
    elif phase == "optimizer" and not all(record.items for record in records):
        causes = weights.of_later_update(scene)
    elif match is None:
        causes = forward_backward.of_loss(scene)
    elif match.expected.kind == "output":
        causes = forward_backward.of_output(scene, match)
    elif match.weights is None:
        causes = forward_backward.of_gradient(scene, match) if phase == "backward" else iter(())
    elif phase == "initial weights":
        causes = weights.of_initial_weight(scene, match, match.weights)
    elif phase == "forward":
        causes = weights.of_buffer(scene, match)
    elif phase == "backward":
        causes = weights.of_gradient(scene, match, match.weights)
    else:
        causes = weights.of_update(scene, match.weights)
    if phase in ("forward", "evaluation"):
        causes = itertools.chain(forward_backward.of_other_draws(scene), causes)
    return next(causes, "")
