"""Giving the model converted copies of its weights, without losing what it writes to them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from polymp.errors import SetupError
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.arrays import numel
from polymp.native.changes import Converter
from polymp.native.patching import Patches
from polymp.numerics.fusion import is_inside_compiled_layer
from polymp.numerics.policy import upcast
from polymp.precision.readers import Reader, find_reader
from polymp.registry import backend

# The latest copies of each parameter. Those of stand-ins count as one parameter's, since under
# ZeRO 3 each of them keeps a whole weight alive.
_COPIES_WATCHED = 4
_STAND_INS = 0
_WAY_OUT = "Change it in the function that reads it, or take it from parameters()."


@dataclass(eq=False)
class _Copy:
    """A converted weight, in the hands of code that might change it."""

    layer: Module
    reader: Reader
    convert: Converter
    weight: Tensor
    tensor: Tensor
    writes: int | None
    first_values: Tensor | None
    """Kept where counting writes is not enough, since that misses a write through `.data`."""
    is_of_stand_in: bool
    """Whether `weight` is not the parameter itself, as under ZeRO 3 or in a compiled layer."""


class WeightCopies:
    """Converts weights as they are read, except for code that needs the parameter itself.

    `find_reader` recognises most such code. For the rest, such as `self.weight[0] = 0`, the copy is
    watched, and a change in it is carried back.
    """

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._watched: dict[int, list[_Copy]] = {}
        self._seen: set[tuple[Reader, int]] = set()
        self._writers: set[Reader] = set()
        patches.hold(self._settling)

    def declare(self, layer: Module, convert: Converter, keys: Collection[str]) -> None:
        """Have the layer give `convert(parameter)` for its parameters of these names."""
        if keys:
            read = functools.partial(self._read, layer, convert, keys)
            self._patches.convert_parameters(layer, read, keys=keys)

    def settle(self) -> None:
        """Carry back what has been written to the copies so far, and let go of them."""
        watched, self._watched = self._watched, {}
        for copy in itertools.chain(*watched.values()):
            self._seen.add((copy.reader, id(copy.layer)))
            self._carry_back(copy)

    @contextlib.contextmanager
    def _settling(self) -> Iterator[None]:
        yield
        self.settle()

    def _read(
        self, layer: Module, convert: Converter, keys: Collection[str], weight: Tensor
    ) -> Tensor:
        for earlier in self._watched.get(id(weight), ()):
            self._carry_back(earlier)
        reader = find_reader(sys._getframe(1))
        needs_parameter = (
            reader.needs_parameters
            or reader in self._writers
            or not reader.assigned.isdisjoint(keys)
        )
        # Every precision can compute with a float32 weight, but not with one of another dtype.
        if needs_parameter and backend().tensors.dtype(weight) == "float32":
            return weight
        copy = convert(weight)
        if copy is not weight and (needs_parameter or not reader.is_known):
            self._watch(layer, reader, convert, weight, copy, needs_parameter)
        return copy

    def _watch(
        self,
        layer: Module,
        reader: Reader,
        convert: Converter,
        weight: Tensor,
        copy: Tensor,
        is_likely: bool,
    ) -> None:
        autograd, tensors = backend().autograd, backend().tensors
        if backend().runtime.is_tracing() or not (tensors.is_dense(copy) and numel(copy)):
            return
        writes, is_compiled = autograd.write_count(copy), is_inside_compiled_layer()
        # Comparing values takes time, so it is kept for where a write could go uncounted.
        is_first = not is_compiled and (reader, id(layer)) not in self._seen
        is_suspect = not reader.is_known and (is_likely or is_first)
        is_uncounted = writes is None and (is_likely or not autograd.requires_grad(copy))
        first_values = tensors.clone(copy) if is_suspect or is_uncounted else None
        own = walking.real_parameter_table(layer).values()
        is_stand_in = is_compiled or not any(weight is each for each in own)
        copies = self._watched.setdefault(_STAND_INS if is_stand_in else id(weight), [])
        copies.append(
            _Copy(layer, reader, convert, weight, copy, writes, first_values, is_stand_in)
        )
        if len(copies) > _COPIES_WATCHED:
            self._carry_back(copies.pop(0))

    def _carry_back(self, copy: _Copy) -> None:
        autograd, tensors = backend().autograd, backend().tensors
        is_written = autograd.write_count(copy.tensor) != copy.writes
        if not is_written and copy.first_values is None:
            return
        # A frozen weight's copy that took part in autograd was used as scratch space.
        if autograd.requires_grad(copy.tensor) and not autograd.requires_grad(copy.weight):
            return
        with autograd.no_grad():
            before = copy.convert(copy.weight) if copy.first_values is None else copy.first_values
            before, now = upcast(before), upcast(copy.tensor)
            changed = (now != before) & (before == before)
            if not (is_written or _any(changed)):
                return
            self._note_writer(copy)
            weight = upcast(copy.weight)
            now = tensors.cast(now, tensors.dtype(weight))
            tensors.copy_(copy.weight, backend().kernels.where(changed, now, weight))
        copy.writes = autograd.write_count(copy.tensor)
        copy.first_values = tensors.clone(copy.tensor)

    def _note_writer(self, copy: _Copy) -> None:
        code = copy.reader.code
        what = (
            f"{code.co_name} ({code.co_filename}, line {code.co_firstlineno}) changed a rounded "
            f"copy of a weight of {type(copy.layer).__name__} in place"
        )
        if copy.is_of_stand_in:
            raise SetupError(f"{what}, which is lost under ZeRO 3 or compile=. {_WAY_OUT}")
        if backend().tensors.dtype(copy.weight) == "float32":
            warnings.warn(
                f"{what}. The weight takes the changed values as rounded; from now on, that "
                "function gets the float32 weights.",
                stacklevel=1,
            )
        self._writers.add(copy.reader)


def _any(flags: Tensor) -> bool:
    flat = backend().kernels.reshape(backend().tensors.cast(flags, "float32"), [-1])
    return bool(backend().kernels.reduce("amax", flat, [0], True) > 0)
