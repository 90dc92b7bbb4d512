"""Running the body of a `forward`.

A body is turned into closures once, so that a call costs little more than the operators do.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias

from polymp import ops
from polymp.errors import SetupError
from polymp.interfaces.types import Module, Tensor
from polymp.porting.program import (
    ARITHMETIC,
    INCREMENT,
    OPERATORS,
    REQUIRE,
    Body,
    ByMode,
    Formula,
    Group,
    Name,
    Size,
    Step,
    Stored,
    Target,
    Value,
    described,
    names_assigned,
    names_read,
    substituted,
)
from polymp.porting.results import grouped
from polymp.registry import backend

Scope: TypeAlias = dict[str, Any]
"""The values of a running body by name, and its layer under `LAYER`."""
Getter: TypeAlias = Callable[[Scope], Any]

LAYER = "the layer"
AGAIN = "To call it so, port it again with such an example."


class NotCovered(SetupError):
    """The original takes another path for these sizes than it did in the capture."""


def runner(body: Body) -> Getter:
    """Return a function that runs the body in a scope, and returns its result."""
    result, needed, steps = getter(body.result), set(names_read(body.result)), []
    for step in reversed(body.steps):
        # Values are dropped after their last use, or evaluation would hold every activation.
        last_used = {*names_read(*step.operands), *names_assigned(step.target)} - needed
        steps.append((_call(step), step.target, tuple(last_used)))
        needed |= last_used
    steps.reverse()

    def run(scope: Scope) -> Any:
        for call, target, last_used in steps:
            assign(scope, target, call(scope))
            for name in last_used:
                del scope[name]
        return result(scope)

    return run


def getter(value: Value) -> Getter:
    match value:
        case Name(name):
            return operator.itemgetter(name)
        case Size(name, dim):
            return lambda scope: scope[name].shape[dim]
        case Stored(path):
            *keys, key = path.split(".")
            return lambda scope: _tensor_of(descendant(scope[LAYER], keys), key)
        case Formula(symbol, left, right):
            function, first, second = OPERATORS[symbol], getter(left), getter(right)
            return lambda scope: function(first(scope), second(scope))
        case ByMode(training, evaluation):
            first, second = getter(training), getter(evaluation)
            return lambda scope: first(scope) if scope[LAYER].training else second(scope)
        case Group(kind, items, names):
            getters = [*map(getter, items)]
            return lambda scope: grouped(kind, names, [get(scope) for get in getters])
    return lambda scope: value


def without(body: Body, inputs: Collection[str]) -> Body:
    """Return the body less whatever needs these inputs. Such a result is left out, or None."""
    absent, steps = set(inputs), []
    for step in body.steps:
        if absent.isdisjoint(names_read(*step.operands)):
            steps.append(step)
        else:
            absent.update(names_assigned(step.target))

    def pruned(value: Value) -> Value:
        if not isinstance(value, Group):
            return value
        kept = [not isinstance(item, Name) or item.name not in absent for item in value.items]
        if value.kind != "dict":
            pairs = zip(value.items, kept, strict=True)
            return replace(value, items=tuple(item if keep else None for item, keep in pairs))
        items, keys = itertools.compress(value.items, kept), itertools.compress(value.keys, kept)
        return Group("dict", tuple(items), tuple(keys))

    result = substituted(body.result, pruned)
    return Body(tuple(steps), result if absent.isdisjoint(names_read(result)) else None)


def descendant(layer: Module, keys: Iterable[str]) -> Any:
    """Look a layer up at each call, since `parallelize` or the user may have replaced it."""
    children = backend().modules.children
    for key in keys:
        layer = children(layer)[key]  # type: ignore[assignment]
    return layer


def _tensor_of(layer: Module, key: str) -> Tensor | None:
    modules = backend().modules
    parameters = modules.parameters(layer)
    return parameters[key] if key in parameters else modules.buffers(layer)[key]


def _call(step: Step) -> Getter:
    args = [*map(getter, step.args)]
    if step.variant is not None:
        keys, choice = step.function.split("."), {"variant": step.variant} if step.variant else {}
        return lambda scope: descendant(scope[LAYER], keys)(*[get(scope) for get in args], **choice)
    if step.function == REQUIRE:
        return lambda scope: args[0](scope) or _refuse(step.args[0], scope)
    function, options = _function(step.function), [(k, getter(v)) for k, v in step.options]
    if not options:
        return lambda scope: function(*[get(scope) for get in args])
    return lambda scope: function(
        *[get(scope) for get in args], **{key: get(scope) for key, get in options}
    )


def _function(name: str) -> Callable[..., Any]:
    if name == INCREMENT:
        return _increment
    function: Callable[..., Any] = OPERATORS[name] if name in ARITHMETIC else getattr(ops, name)
    return function


def _refuse(condition: Value, scope: Scope) -> NoReturn:
    raise NotCovered(
        f"The port holds only where {described(condition)} in a {type(scope.get(LAYER)).__name__}. "
        f"Other sizes fail or take another path in the original. {AGAIN}"
    )


def _increment(counter: Tensor | None) -> None:
    if counter is not None:  # a graph takes a norm's counter away, and counts the batches itself
        backend().tensors.copy_(counter, counter + 1)


def assign(scope: Scope, target: Target, value: Any) -> None:
    if isinstance(target, str):
        scope[target] = value
    elif target:
        for inner, item in zip(target, value, strict=True):
            assign(scope, inner, item)
