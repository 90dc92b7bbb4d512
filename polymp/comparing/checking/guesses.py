"""Withdrawing pairs of activations that turn out to be different things.

Two right scripts may cut a model differently: one block includes the residual sum and the other
does not, or one model returns logits and the other their softmax. A true fault shows in what is
computed from the tensor as well, so a pair is withdrawn only if that agrees.
"""

from __future__ import annotations

from collections.abc import Iterable

from polymp.comparing.pairing.model import Match, Pairing
from polymp.comparing.pairing.outline import Call
from polymp.comparing.sketch import Sketch
from polymp.comparing.tolerances import GROSS
from polymp.comparing.trace import Key

_HEALED = 1e-3
"""No layer shrinks a true error to this share of itself."""


def wrong_guesses(pairing: Pairing) -> list[Match]:
    """List the first step's activations and gradients that differ widely, to no effect."""
    if pairing.is_one_model:
        return []
    expected, actual = (outline.first for outline in pairing.outlines)
    matches = [
        match
        for item in expected.items
        if item.kind in ("output", "output_grad", "input_grad")
        if (match := pairing.match(item, actual))
    ]
    outputs = [match for match in matches if match.expected.kind == "output"]
    loss = Sketch.scalar(expected.loss).error(Sketch.scalar(actual.loss))
    firm = {m.expected.key: m.error() for m in outputs if pairing.is_firm(Call.of(m.expected))}
    found = _without_effect([m.expected.key for m in outputs], matches, firm, loss)

    gradients = {
        first.key: first.sketch.error(second.sketch)
        for pair in pairing.weights
        if (first := pair.sides[0].gradient) and (second := pair.sides[1].gradient)
        # A bias before a norm has only rounding for a gradient.
        if pair.sides[0].role != "bias"
    }
    backward = [item.key for item in expected.items if item.kind.endswith("_grad")]
    return found + _without_effect(backward, matches, gradients, last=1.0)


def _without_effect(
    order: list[Key], matches: Iterable[Match], firm: dict[Key, float], last: float
) -> list[Match]:
    """Hold each guess against the error of the next firm pair, or against `last` at the end."""
    by_key = {match.expected.key: match for match in matches}
    found, following = [], last
    for key in reversed(order):
        if key in firm:
            following = firm[key]
        elif key in by_key and min(by_key[key].error(), 1) > max(GROSS, following / _HEALED):
            found.append(by_key[key])
    return found
