"""Matching a call of a ported model to its signature, and refusing what the capture excludes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.porting.interpreter import AGAIN, NotCovered, getter, runner
from polymp.porting.program import Group, Input, Name, Signature, Value, described, names_read
from polymp.registry import backend


class Binder:
    """Turns a call's arguments into the model's inputs by name."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._conditions = [(c, getter(c), set(names_read(c))) for c in signature.conditions]

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs: dict[str, Tensor] = {}
        for key, given in self._by_name(args, kwargs).items():
            if key in self._signature.parameters:
                self._match(key, self._signature.parameters[key], given, inputs)
            elif given is not None:
                raise SetupError(f"The model was ported without {key}: {self._usage()} {AGAIN}")
        for name, expected in self._signature.inputs.items():
            if name not in inputs and not expected.optional:
                raise SetupError(f"The input {name} is missing: {self._usage()}")
        inputs = with_defaults(self._signature.inputs, inputs)
        for condition, holds, names in self._conditions:
            if names <= inputs.keys() and not holds(inputs):
                shapes = " and ".join(
                    f"{n} has shape {tuple(inputs[n].shape)}" for n in sorted(names)
                )
                raise NotCovered(
                    f"The port holds only where {described(condition)}, but {shapes}. Other sizes "
                    f"fail or take another path in the original. {AGAIN}"
                )
        return inputs

    def _usage(self) -> str:
        return f"it takes {', '.join(self._signature.parameters) or 'no arguments'}."

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > self._signature.positional:
            raise SetupError(
                f"The model got {len(args)} arguments by position, but only "
                f"{self._signature.positional} may be; name the others: {self._usage()}"
            )
        named = dict(zip(self._signature.parameters, args, strict=False))
        if twice := named.keys() & kwargs.keys():
            raise SetupError(f"The model got {min(twice)} both by position and by name.")
        return {**named, **kwargs}

    def _match(self, where: str, pattern: Value, given: Any, inputs: dict[str, Tensor]) -> None:
        if isinstance(pattern, Name):
            if given is not None:
                inputs[pattern.name] = self._checked(pattern.name, given)
        elif isinstance(pattern, Group):
            for key, item, part in _paired(where, pattern, given):
                self._match(f"{where}[{key!r}]", item, part, inputs)
        elif backend().tensors.is_tensor(given) or given != pattern:
            got = "a tensor" if backend().tensors.is_tensor(given) else repr(given)
            raise SetupError(f"{where} is {got}, but the port fixed it at {pattern!r}. {AGAIN}")

    def _checked(self, name: str, given: Any) -> Tensor:
        expected, tensors = self._signature.inputs[name], backend().tensors
        if not tensors.is_tensor(given):
            raise SetupError(
                f"{name} is a {type(given).__name__}, not a tensor of the {backend().name} "
                "backend. Convert it with polymp.tensor."
            )
        dtype, shape = tensors.dtype(given), tuple(given.shape)
        if _family(dtype) != _family(expected.dtype):
            raise SetupError(f"{name} is {dtype}, but the port needs {expected.dtype}. Cast it.")
        pairs = zip(expected.shape, shape, strict=False)
        if len(shape) != len(expected.shape) or any(size not in (None, n) for size, n in pairs):
            raise SetupError(
                f"{name} has shape {shape}, but the port needs {described_shape(expected.shape)}. "
                f"{AGAIN}"
            )
        return tensors.cast(given, expected.dtype) if _family(dtype) == "int" else given


def with_defaults(inputs: Mapping[str, Input], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    found = dict(given)
    for name, each in inputs.items():
        if name not in given and each.default:
            if missing := [key for key in each.needs if key not in given]:
                raise SetupError(f"The input {name} is missing. Give it, or {missing[0]}.")
            found[name] = runner(each.default)(dict(given))
    return found


def described_shape(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"


def _family(dtype: str) -> str:
    return "float" if "float" in dtype else "int" if "int" in dtype else dtype


def _paired(where: str, pattern: Group, given: Any) -> list[tuple[str | int, Value, Any]]:
    """Pair the items of a container in the signature with those of the one that was passed."""
    if pattern.kind == "dict":
        if not isinstance(given, Mapping) or given.keys() != set(pattern.keys):
            raise SetupError(f"{where} must be a dict of {', '.join(pattern.keys)}. {AGAIN}")
        return [
            (key, item, given[key]) for key, item in zip(pattern.keys, pattern.items, strict=True)
        ]
    if not isinstance(given, (list, tuple)) or len(given) != len(pattern.items):
        raise SetupError(f"{where} must be a {pattern.kind} of {len(pattern.items)}. {AGAIN}")
    return [(index, item, given[index]) for index, item in enumerate(pattern.items)]
