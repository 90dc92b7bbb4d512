"""Finding the paired activations that are different things, because a block ends elsewhere.

One script's block may include the residual sum and the other's not. Such a pair is withdrawn if the
next layer with weights agrees, and the verdict says so. The model's own result is always compared.
"""

from __future__ import annotations

from collections.abc import Iterable

from polymp.comparing.pairing.model import Match, Pairing
from polymp.comparing.pairing.outline import Call
from polymp.comparing.tolerances import GROSS, JUMP
from polymp.comparing.trace import Key

_HEALED = 1e-3
"""No layer shrinks a true error to this share of itself. Half precision cannot show so little."""


def other_borders(pairing: Pairing) -> list[Match]:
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
    firm = {
        match.expected.key: match.error()
        for match in outputs
        if not match.expected.module or pairing.is_firm(Call.of(match.expected))
    }
    healed = min(max(_HEALED, JUMP * pairing.limits.forward), 1 / JUMP)
    found = _without_effect([m.expected.key for m in outputs], matches, firm, healed)

    gradients = {
        first.key: first.sketch.error(second.sketch)
        for pair in pairing.weights
        if (first := pair.sides[0].gradient) and (second := pair.sides[1].gradient)
        # A bias before a norm has only rounding for a gradient.
        if pair.sides[0].role != "bias"
    }
    backward = [item.key for item in expected.items if item.kind.endswith("_grad")]
    return found + _without_effect(backward, matches, gradients, healed)


def _without_effect(
    order: list[Key], matches: Iterable[Match], firm: dict[Key, float], healed: float
) -> list[Match]:
    """Hold each guess against the error of the next firm pair."""
    by_key = {match.expected.key: match for match in matches}
    found, following = [], 1.0
    for key in reversed(order):
        if key in firm:
            following = firm[key]
        elif key in by_key and min(by_key[key].error(), 1) > max(GROSS, following / healed):
            found.append(by_key[key])
    return found
