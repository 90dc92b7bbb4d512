"""Likely causes of a difference in the batch, an output, the loss or an activation's gradient.

Each function yields what fits, the most telling first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from polymp.comparing import views
from polymp.comparing.causes.scene import Scene, constant_factor, is_rearranged, is_transposed
from polymp.comparing.pairing.model import Match
from polymp.comparing.pairing.outline import Call, Outline
from polymp.comparing.result import shown
from polymp.comparing.tolerances import EXACT, GROSS
from polymp.support.listing import abridged


def of_batch(scene: Scene) -> Iterator[str]:
    counts = [sum(item.kind == "data" for item in record.items) for record in scene.records]
    if all(counts) and counts[0] != counts[1]:
        yield f"the number of arrays in the batch is {scene.contrast(*counts)}."
    yield (
        "different inputs. No two frameworks draw or shuffle alike, so make the batches with NumPy "
        "or read them from one file."
    )


def of_other_draws(scene: Scene) -> Iterator[str]:
    for run, record in zip(scene.runs, scene.records, strict=True):
        if record.setting.get("draws"):
            yield (
                f"random numbers: {run} draws from its framework's own generator, which no other "
                "shares. Use a dropout layer or function, or polymp.ops.rand."
            )


def of_output(scene: Scene, match: Match) -> Iterator[str]:
    yield from scene.plain_facts(match)
    yield from _model_inputs(scene)
    call, layers = Call.of(match.expected), scene.layers(match)
    given = _input(scene, call)
    # A layer passes an error on, so an input that is nearly as far off is where to look.
    if given and given.error() > max(match.error() / 10, 2 * EXACT) and call.module:
        yield from _masks(scene)
        yield from _wrong_input(scene, given)
    for setting, value in layers[0].settings.items():
        other = layers[1].settings.get(setting, value)
        if setting != "momentum" and other != value and (setting != "mode" or layers[0].kind):
            yield f"a different {setting}: {scene.contrast(value, other)}."
    yield from _masks(scene)
    if is_transposed(match):
        yield "a transposition: the output has its first two axes swapped."
    if (factor := constant_factor(match)) and "norm" not in layers[0].type.lower():
        yield f"a constant factor: the output is {scene.times(factor)}."
    yield from _square_weights(scene, match)
    if zeros := _zeros(scene, match):
        yield zeros
    if "norm" in layers[0].type.lower() and match.error() < 10 * GROSS:
        yield "a different epsilon, or a variance over n - 1 in place of n."
    if given and given.by_size and "dropout" in layers[0].type.lower():
        yield "masks that fall on other elements, since the axes differ. Pass --no-dropout."
    if not call.module and math.isclose(*(each.loss for each in scene.records), rel_tol=1e-4):
        yield (
            "the models return different things, though the losses agree. If that is meant, as "
            'with logits and their softmax, pass --ignore "(model)".'
        )
    if is_rearranged(match):
        yield "the same values in another order, as after a wrong transpose or reshape."
    if not all(map(Outline.is_leaf, scene.pairing.outlines, match.modules)):
        yield (
            "its own code, since the paired layers that ran before agree: a function, a mask or a "
            f"sum.{_unpaired_before(scene, match)}"
        )
    if layers[0].type.lower() != layers[1].type.lower() and all(each.type for each in layers):
        yield f"the layer is {scene.contrast(layers[0].type, layers[1].type)}, and they differ."


def of_loss(scene: Scene) -> Iterator[str]:
    expected, actual = scene.records
    if not (expected.items and actual.items) and not expected.evaluation:
        yield "something that changes after the steps recorded in full. Raise --steps to see what."
    losses = scene.contrast(expected.loss, actual.loss)
    gradients = (scene.pairing.match(i, actual) for i in expected.items if i.kind == "output_grad")
    first = next(filter(None, gradients), None)
    factor = constant_factor(first) if first else None
    if factor and math.isclose(actual.loss, factor * expected.loss, rel_tol=1e-3):
        yield (
            f"a constant factor: the loss and its gradient are {scene.times(factor)}. Look at the "
            "mean's divisor, which may count ignored labels, or at a sum in its place."
        )
    yield f"the loss function or its labels, since the outputs agree. The loss is {losses}."


def of_gradient(scene: Scene, match: Match) -> Iterator[str]:
    yield from scene.plain_facts(match)
    if factor := constant_factor(match):
        yield (
            f"a constant factor: the gradient is {scene.times(factor)}, as when backward() is "
            "called on a scaled loss."
        )
    yield (
        "a detach, or a backward rule that differs, in what reads this tensor; the forward pass "
        "agrees."
    )


def _input(scene: Scene, call: Call) -> Match | None:
    item = scene.records[0].find(("input", call.module, call.suffix))
    return scene.pairing.match(item, scene.records[1]) if item else None


def _model_inputs(scene: Scene) -> Iterator[str]:
    given = _input(scene, Call("", ""))
    if given and given.error() > EXACT and not scene.pairing.layouts_differ:
        factor = constant_factor(given)
        how = f"is {scene.times(factor)}" if factor else "differs"
        yield f"different inputs: the model's first argument {how}."


def _masks(scene: Scene) -> Iterator[str]:
    if not any(item.kind == "dropout" for record in scene.records for item in record.items):
        return
    masks = [record.setting.get("masks") for record in scene.records]
    states = [outline.has_dropout for outline in scene.pairing.outlines]
    if states[0] != states[1]:
        run = scene.runs[states.index(True)]
        yield f"only {run} was recorded with dropout on. Record it with --no-dropout."
    are_shared = masks == ["shared"] * 2 and not scene.pairing.layouts_differ
    if all(states) and not (are_shared or masks == ["keyed"] * 2):
        yield "different dropout masks, as in a trace of format 1 or 2. Record it again."


def _wrong_input(scene: Scene, given: Match) -> Iterator[str]:
    """Explain a layer's input that differs, although the paired layers before it agree."""
    lead = "its input differs already"
    where = f"{_last_agreeing(scene, given)}{_unpaired_before(scene, given)}"
    if is_transposed(given):
        yield f"a transposition: its input has the first two axes swapped. {where}"
    if is_rearranged(given):
        yield f"its input has the same values in another order, as after a transposition. {where}"
    if factor := constant_factor(given):
        yield f"a constant factor: its input is {scene.times(factor)}. {where}"
    if zeros := _zeros(scene, given):
        yield f"{lead}, and {zeros} {where}"
    if _is_out_of_order(scene, given):
        yield (
            f"{lead}. The layers with these weights run in another order; the starting weights may "
            "have been loaded crosswise."
        )
    if given.error() < GROSS:
        yield f"{lead}, but only slightly, as after an approximation such as GELU's. {where}"
    yield f"{lead}. {where}"


def _zeros(scene: Scene, match: Match) -> str:
    items = match.expected, match.actual
    shares = [item.sketch.zeros / max(item.sketch.count, 1) for item in items]
    if not all(item.shape for item in items) or abs(shares[0] - shares[1]) < 0.02:
        return ""
    return (
        f"its share of zeros is {scene.contrast(*(f'{each:.0%}' for each in shares))}. That points "
        "to another activation, or to dropout in only one run."
    )


def _is_out_of_order(scene: Scene, given: Match) -> bool:
    """Whether the other run calls a later layer of the reference before this one."""
    first, second = scene.pairing.outlines
    place = first.place(given.expected.module), second.place(given.actual.module)
    return any(
        first.place(pair.modules[0]) > place[0] and second.place(pair.modules[1]) < place[1]
        for pair in scene.pairing.weights
    )


def _before(scene: Scene, match: Match, side: int) -> list[Call]:
    """List the calls that finish before this tensor exists, the latest first."""
    key = (match.expected, match.actual)[side].key
    earlier = itertools.takewhile(lambda item: item.key != key, scene.records[side].items)
    return [Call.of(item) for item in earlier if item.kind == "output"][::-1]


def _last_agreeing(scene: Scene, given: Match) -> str:
    calls = scene.pairing.calls
    last = next((call for call in _before(scene, given, 0) if call in calls), None)
    if last is None:
        return "Look at the code before it."
    names = dict.fromkeys([str(last), str(calls[last][0])])
    return f"Look at the code between {' / '.join(names)} and this layer."


def _unpaired_before(scene: Scene, match: Match) -> str:
    """Name the layers that only one run calls since the last paired one."""
    calls, text = scene.pairing.calls, ""
    for side, paired in enumerate([set(calls), {partner for partner, _ in calls.values()}]):
        outline, names = scene.pairing.outlines[side], []
        weighted = {pair.modules[side] for pair in scene.pairing.weights}
        for call in _before(scene, match, side):
            if call in paired:
                break
            if call.suffix or call.module not in weighted:
                names.append(f"{call} ({outline.layer(call.module).type or 'a layer'})")
        text += f" Only {outline.name} runs {abridged(names[::-1], 4)} there." if names else ""
    return text


def _square_weights(scene: Scene, match: Match) -> Iterator[str]:
    """No rule says which way round a layer of the user's own means a square matrix."""
    for pair in scene.pairing.weights:
        shape = pair.sides[0].initial.shape or ()
        is_free = any(len(weight.arrangements()) > 1 for weight in pair.sides)
        if pair.modules == match.modules and is_free and len(shape) == 2 and shape[0] == shape[1]:
            is_turned = any(weight.view == views.TRANSPOSED for weight in pair.sides)
            stored = "transposed in one run" if is_turned else "alike in both runs"
            if match.error() > 10 * GROSS:
                yield (
                    f"a transposition: the square {pair.label} of {shown(pair.modules[0])} is "
                    f"stored {stored}. See which way round each layer multiplies by it."
                )
