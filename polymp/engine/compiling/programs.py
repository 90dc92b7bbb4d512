"""Compiling a function of tensors once, and checking the result against the eager function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from polymp.distributed.mesh import Mesh
from polymp.distributed.messages import all_gather_json
from polymp.errors import PolympError
from polymp.interfaces.compiler import CompiledProgram, Compiler, NotCompilable, TensorFunction
from polymp.interfaces.types import Tensor
from polymp.native.arrays import is_floating, numel, to_numpy
from polymp.numerics.policy import Policy
from polymp.registry import backend

# The relative error allowed in values and in gradients. Fusing changes the order of sums and
# roundings, which can flip a ReLU or an FP8 rounding, and a card may convolve float32 in TF32.
_TOLERANCES = {"fp32": (2e-3, 3e-2), "half": (5e-2, 0.2), "fp8": (0.2, 0.5)}
# A gradient this far below the largest is mostly rounding, like that of a bias before a norm.
_FAINT = 1e-2


@dataclass(frozen=True)
class CheckedProgram:
    """A program, and what its function does to the tensor ranks' two random streams."""

    program: CompiledProgram
    draws_split: bool | None
    """Which stream it draws from, as for `RandomStreams.select`; None for neither."""
    ends_split: bool
    dependencies: list[set[int]]
    """For each output, the inputs that its gradient reaches."""


class Programs:
    """The compiled programs of one engine. Functions that run the same operators share one."""

    def __init__(self, compiler: Compiler, mesh: Mesh, policy: Policy) -> None:
        self.compiler, self._mesh = compiler, mesh
        self._tolerances = _TOLERANCES[
            "fp8" if policy.fp8 else "half" if policy.is_half else "fp32"
        ]
        self._by_operators: dict[tuple[object, ...], CompiledProgram] = {}

    def checked(
        self,
        function: TensorFunction,
        inputs: Sequence[Tensor],
        free_dims: Sequence[int | None],
        weights: int = 0,
        guard: AbstractContextManager[object] | None = None,
    ) -> CheckedProgram:
        """Compile `function`, and compare both forms on copies of `inputs`, forward and backward.

        It leaves the inputs and the random state alone, and is collective over the tensor ranks.
        `guard` is entered around the eager run, and the rest is as for `Compiler.new_program`.
        """
        compiler, random = self.compiler, self._mesh.random
        start = random.snapshot_of_both() if self._mesh.tp_size > 1 else random.snapshot()
        copies = list(map(compiler.duplicate, inputs))
        dependencies: list[set[int]] = []

        def eagerly() -> Sequence[Tensor]:
            outputs = function(*copies)
            dependencies.extend(compiler.dependencies(each, copies) for each in outputs)
            return outputs

        with random.rewound(start), compiler.listing_operators(copies) as operators:
            with guard or nullcontext():
                expected = self._run(eagerly, copies)
            ends_split, drawn = random.is_split, random.streams_drawn_since(start)
        if len(drawn) > 1:
            raise NotCompilable(
                "it has dropout both on activations that the tensor ranks split and on ones that "
                "they share"
            )
        draws_split = next(iter(drawn), None)
        key = weights, *map(compiler.describe, inputs, free_dims), *operators
        program = self._by_operators.get(key) or compiler.new_program(weights, free_dims)
        checked = CheckedProgram(program, draws_split, ends_split, dependencies)
        copies = list(map(compiler.duplicate, inputs))
        try:
            with random.rewound(start):
                actual = self._run(lambda: self.call(checked, function, copies), copies)
        except (PolympError, NotCompilable):
            raise
        except Exception as error:
            raise NotCompilable(_first_line(error)) from error
        differences = all_gather_json(self._difference(expected, actual), self._mesh.tp_group)
        if difference := next(filter(None, differences), None):
            raise NotCompilable(difference)
        self._by_operators[key] = program
        return checked

    def call(
        self, checked: CheckedProgram, function: TensorFunction, inputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Run a program. It cannot switch random streams midway, so that is done around it."""
        random = self._mesh.random
        if checked.draws_split is not None:
            random.select(checked.draws_split)
        outputs = checked.program(function, inputs)
        random.select(checked.ends_split)
        if len({frozenset(each) for each in checked.dependencies if each}) > 1:
            self.compiler.skip_unreached(outputs, inputs, checked.dependencies)
        return outputs

    def _run(
        self, forward: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """The outputs with the inputs as they are afterwards, and the inputs' gradients."""
        autograd = backend().autograd
        # Recomputation and ZeRO 3 must not take what this trial saves for the step's own.
        with autograd.saving_with(_keep):
            outputs = forward()
            ends = list(filter(autograd.requires_grad, outputs)) if autograd.is_recording() else []
            starts = list(filter(autograd.requires_grad, inputs))
            gradients = (
                self.compiler.gradients(ends, list(map(_probe, ends)), starts) if ends else []
            )
        return [*map(autograd.detach, (*outputs, *inputs))], list(gradients)

    def _difference(
        self, expected: Sequence[list[Tensor | None]], actual: Sequence[list[Tensor | None]]
    ) -> str | None:
        kinds = ("a compiled output", 0.0), ("a compiled gradient", _FAINT)
        for (what, faint), limit, *tensors in zip(
            kinds, self._tolerances, expected, actual, strict=True
        ):
            pairs = [pair for pair in zip(*tensors, strict=True) if pair[0] is not None]
            sizes = [_root_mean_square(eager) for eager, _ in pairs]
            floor = faint * max(filter(math.isfinite, sizes), default=0.0)
            for (eager, compiled), size in zip(pairs, sizes, strict=True):
                error = _root_mean_square(eager, minus=compiled)
                # A tensor that overflows in the eager function too proves nothing.
                if math.isfinite(size) and not error <= limit * max(size, floor):
                    return (
                        f"{what} is off by {error / (max(size, floor) or 1):.1e} of the eager one"
                    )
        return None


def _keep(saved: Tensor) -> Callable[[], Tensor]:
    detached = backend().autograd.detach(saved)
    return lambda: detached


def _probe(output: Tensor) -> Tensor:
    """A varied gradient for an output, made without a random generator."""
    tensors, kernels = backend().tensors, backend().kernels
    positions = tensors.cast(kernels.arange(numel(output), tensors.device(output)), "float32")
    values = kernels.reshape(kernels.elementwise("sin", positions * 1.7 + 1), output.shape)
    return tensors.cast(values, tensors.dtype(output))


def _root_mean_square(values: Tensor, minus: Tensor | None = None) -> float:
    tensors = backend().tensors
    if not numel(values):
        return 0.0
    dtype = "float32" if is_floating(values) else "float64"
    wide = tensors.cast(values, dtype)
    wide = wide if minus is None else wide - tensors.cast(minus, dtype)
    squares = backend().kernels.sum_of_squares([tensors.cast(wide, "float32")])
    return math.sqrt(to_numpy(squares).item() / numel(values))


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
