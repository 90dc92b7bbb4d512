"""Finding the inputs that may be left out, and what the original then uses in their place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from polymp.errors import SetupError
from polymp.porting.calling import with_defaults
from polymp.porting.capture.assembling import without_defaults
from polymp.porting.capture.example import Inputs
from polymp.porting.capture.graph import Call, TracedCall, Variable
from polymp.porting.capture.splitting import flat_body
from polymp.porting.capture.trials import Trials
from polymp.porting.program import Body, Input, Name, Step, filled

Trace = Callable[[Inputs], TracedCall]


def with_optional_inputs(trials: Trials, inputs: Inputs, trace: Trace, whole: TracedCall) -> None:
    """Make an input optional if the original does without it what the port can do too.

    `trace` records evaluation mode, and `whole` is what it gave for all the inputs.
    """
    found = dict(trials.signature.inputs)

    def agree(absent: Mapping[str, Input]) -> bool | None:
        rest = _without(inputs, absent)
        return trials.agree(rest, with_defaults(absent, rest))

    def adopt(name: str, default: Body | None) -> bool | None:
        optional = replace(found[name], optional=True, default=default)
        if verdict := agree({name: optional}):
            found[name] = optional
        return verdict

    unsolved = []
    for name in trials.tracer.example.may_be_none:
        if any(name in each.needs for each in found.values()) or adopt(name, None) is not False:
            continue
        alike = (key for key, x in inputs.items() if tuple(x.shape) == tuple(inputs[name].shape))
        like = [key for key in alike if key != name and not found[key].optional][:1]
        constants = (filled(found[name], value, key) for key in like for value in (1, 0))
        if not any(adopt(name, each) for each in constants):
            unsolved.append(name)
    # The example cannot show that a constant is right for all values, as for ids without padding.
    guessed = [name for name, each in found.items() if each.default]
    if guessed and _reads_more(_traced(trace, inputs, guessed), whole):
        unsolved += [n for n in guessed if _reads_more(_traced(trace, inputs, [n]), whole)]
    for name in unsolved:
        found[name] = trials.signature.inputs[name]
        if (short := _traced(trace, inputs, [name])) and (body := _computed(name, whole, short)):
            adopt(name, body)
    needed = {name for each in found.values() for name in each.needs}
    chosen = {name: each for name, each in found.items() if each.optional and name not in needed}
    is_chain = any(found[name].default for name in needed)
    if not is_chain and (len(chosen) < 2 or agree(chosen)):
        trials.signature = replace(trials.signature, inputs=found)


def _without(inputs: Inputs, names: Collection[str]) -> Inputs:
    return {name: x for name, x in inputs.items() if name not in names}


def _traced(trace: Trace, inputs: Inputs, absent: Collection[str]) -> TracedCall | None:
    try:
        return trace(_without(inputs, absent))
    except SetupError:
        return None


def _reads_more(short: TracedCall | None, whole: TracedCall) -> bool:
    """Whether the model, when it lacks some inputs, may look at the others to make them up."""
    return short is None or bool(_reads(short) - _reads(whole))


def _reads(trace: TracedCall) -> Counter[str]:
    names = {variable: name for name, variable in trace.root.arguments}
    return Counter(names[x] for each in trace.root.operations() for x in each.reads if x in names)


def _computed(name: str, whole: TracedCall, short: TracedCall) -> Body | None:
    """Follow an input into a layer, and return what that layer gets when the input is absent."""
    given, instead = dict(whole.root.arguments)[name], dict(_arguments(short.root))
    places = (place for place, variable in _arguments(whole.root) if variable is given)
    result = next((instead[place] for place in places if place in instead), None)
    if result is None or (body := flat_body(short, result)) is None:
        return None
    cast = Step(f"{name}_cast", "astype", (body.result, given.dtype))
    is_same = result.dtype == given.dtype
    return without_defaults(body if is_same else Body((*body.steps, cast), Name(str(cast.target))))


def _arguments(call: Call) -> Iterator[tuple[tuple[int, str], Variable]]:
    for inner in call.items:
        if isinstance(inner, Call):
            yield from (((id(inner.layer), key), variable) for key, variable in inner.arguments)
            yield from _arguments(inner)
