"""Likely causes of a difference in a weight, a buffer, a weight's gradient or its update.

Each function yields what fits, the most telling first.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from polymp.comparing import framework_differences
from polymp.comparing.causes.scene import (
    Scene,
    constant_factor,
    is_rearranged,
    is_transposed,
    multiple,
)
from polymp.comparing.pairing.model import Match
from polymp.comparing.pairing.weights import WeightPair
from polymp.comparing.tolerances import EXACT, GROSS


def of_initial_weight(scene: Scene, match: Match, pair: WeightPair) -> Iterator[str]:
    if is_transposed(match):
        yield (
            "a transposition: one run has the other's weight transposed. The frameworks store it "
            "differently, which polymp.load_weights allows for and a plain copy does not."
        )
    yield from scene.plain_facts(match)
    if is_rearranged(match):
        yield "the same values in another order."
    starts = [[weight.initial.sketch for weight in each.sides] for each in scene.pairing.weights]
    differing = sum(first.error(second) > EXACT for first, second in starts)
    if differing == 1 and (factor := constant_factor(match)):
        yield f"a constant factor: it is {scene.times(factor)}."
    is_guess = pair.basis == "order"
    yield (
        f"different starting weights, in {differing} of {len(starts)} tensors. Save one model's "
        "with polymp.save_weights, and give them to the other with polymp.load_weights."
        + " If these two layers do not belong together, pair them with --rename."
        * is_guess
    )


def of_buffer(scene: Scene, match: Match) -> Iterator[str]:
    yield from scene.plain_facts(match)
    layers = scene.layers(match)
    first, second = map(framework_differences.momentum, layers)
    if first is None or second is None or math.isclose(first, second, rel_tol=EXACT):
        return
    cause = (
        f"a different momentum: {scene.contrast(*(each.settings['momentum'] for each in layers))}"
    )
    counts_old = [
        framework_differences.has(layer, framework_differences.OLD_MOMENTUM) for layer in layers
    ]
    if counts_old[0] != counts_old[1]:
        needed = 1 - first if counts_old[1] else first
        cause += f", which counts it the other way round and needs {needed:.4g}"
    yield f"{cause}."


def of_gradient(scene: Scene, match: Match, pair: WeightPair) -> Iterator[str]:
    yield from scene.plain_facts(match)
    sketches = match.expected.sketch, match.actual.sketch
    for side, weight in enumerate(pair.sides):
        if not sketches[side].squares:
            yield f"it gets no gradient in {scene.runs[side]}: it is frozen, detached or unused."
        earlier = [r for r in weight.outline.records if r.step == scene.records[side].step - 1]
        if earlier and (last := weight.at(earlier[0], "weight_grad")):
            share = multiple(sketches[side].sums - sketches[1 - side].sums, last.sketch.sums)
            if share and abs(share - 1) < 0.01:
                yield f"{scene.runs[side]} does not clear its gradients between steps."
    if factor := constant_factor(match):
        yield (
            f"a constant factor: it is {scene.times(factor)}. If one script clips or scales its "
            "gradients, call recording.step before that."
        )
    if match.error() < GROSS / 10:
        yield (
            "rounding in a long sum whose terms largely cancel, since the difference is small and "
            "all before it agrees. If so, it shrinks with a smaller batch."
        )


def of_later_update(scene: Scene) -> Iterator[str]:
    yield (
        "the rate, clipping or a gradient, or code that changes the weights. To see which, pass "
        f"--steps {scene.records[0].step}."
    )


def of_update(scene: Scene, pair: WeightPair) -> Iterator[str]:
    histories = []
    for weight, record in zip(pair.sides, scene.records, strict=True):
        earlier = (weight.at(each) for each in weight.outline.records if each.step <= record.step)
        histories.append([item.sketch.samples for item in earlier if item])
    number = len(histories[0]) - 1
    first, second = (values[-1] - values[-2] for values in histories)
    for run, update, other in zip(scene.runs, (first, second), (second, first), strict=True):
        if other.any() and not update.any():
            yield f"{run} does not update it: its optimizer lacks it, or the learning rate is 0."
    if excess := multiple(second - first, first):
        suspect = "the learning rate" if number == 1 else "the schedule"
        factor = scene.times(1 + excess)
        yield f"a constant factor: the update is {factor}. Check {suspect} and any clipping."
    if shrinking := multiple(first - second, histories[0][-2]):
        run = scene.runs[shrinking > 0]
        yield f"a different weight decay: {run} shrinks it by {abs(shrinking):.2g} more in a step."
    if number == 1:
        yield "a different epsilon, decay, clipping or optimizer, since the gradients agree."
    yield "a different beta or momentum, since the gradients and the first update agree."
