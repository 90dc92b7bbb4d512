"""Holding a port to its original, and finding by trial what export does not record."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from polymp.errors import SetupError
from polymp.porting.models.interpreter import getter
from polymp.porting.models.program import Formula, Signature, Size
from polymp_torch.capture import comparing
from polymp_torch.capture.comparing import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, observe
from polymp_torch.capture.example import Example, Inputs, resized
from polymp_torch.capture.refusals import first_line, layer_label, line_of_definition, line_of_error

_MODES = {False: "evaluation", True: "training"}
_TRIED_SIZES = 4
_WRONG_OUTPUT = (
    "Export records neither Python's own state and random numbers, nor a choice that the code "
    "makes because it is being exported. Compute the layer from its inputs and tensors alone."
)
_WRONG_GRADIENT = (
    "Export records neither the backward of a torch.autograd.Function nor a hook on a tensor. "
    "Write the layer with plain operators and detach(), as in x + (x.round() - x).detach()."
)


class OriginalFails(SetupError):
    """The original itself raises for these inputs, so there is nothing to compare with."""


@dataclass
class Verifier:
    """`signature` starts as export found it, and ends as the trials allow."""

    model: torch.nn.Module
    port: torch.nn.Module
    example: Example
    signature: Signature

    def check(self, inputs: Inputs, label: str) -> str:
        """Compare outputs, buffers and gradients in both modes, and return a line of the report."""
        gaps = [self._compare(inputs, training, label) for training in _MODES]
        outputs, gradients = (max(each) for each in zip(*gaps, strict=True))
        return (
            f"At {label} ({_shapes(inputs)}), in both modes: outputs differ by {outputs:.1e} of "
            f"their size, and gradients by {gradients:.1e}."
        )

    def other_size(self, inputs: Inputs) -> Inputs | None:
        """Change every free size that can be changed. One that the original needs becomes fixed."""
        current = inputs
        for size, dims in self._free_dims(inputs).items():
            trials = (resized(current, dict.fromkeys(dims, other)) for other in _other_sizes(size))
            allowed = [x for x, _ in zip(filter(self.allows, trials), range(_TRIED_SIZES), strict=False)]
            if (working := next(filter(self._original_runs, allowed), None)) is not None:
                current = working
            elif allowed:
                self._fix(dims, size)
        return None if current is inputs else current

    def try_size_one(self, inputs: Inputs) -> None:
        """Export assumes that a free size is not 1, and records no branch on that."""
        for size, dims in self._free_dims(inputs).items():
            by_axis = [[d for d in dims if d[1] == axis] for axis in sorted({d[1] for d in dims})]
            for chosen in by_axis + [dims] * (len(by_axis) > 1):
                trial = resized(inputs, dict.fromkeys(chosen, 1))
                if size > 1 and self.allows(trial) and self._agree(trial, trial) is False:
                    added = [Formula(">=", Size(*dim), 2) for dim in chosen]
                    conditions = (*self.signature.conditions, *added)
                    self.signature = replace(self.signature, conditions=conditions)

    def try_leaving_out(self, inputs: Inputs) -> None:
        """Make an input optional if the original does without it what the port can do too."""
        found, filled = dict(self.signature.inputs), dict(inputs)
        for name in self.example.may_be_none:
            rest = {key: x for key, x in inputs.items() if key != name}
            required = [key for key in rest if not found[key].optional]
            like = [key for key in required if inputs[key].shape == inputs[name].shape][:1]
            for fill in [None, *((value, key) for key in like for value in (1, 0))]:
                given = {name: torch.full_like(inputs[name], fill[0])} if fill else {}
                if name not in {each.fill[1] for each in found.values() if each.fill} and self._agree(rest, rest | given):
                    found[name] = replace(found[name], optional=True, fill=fill)
                    filled = {key: x for key, x in filled.items() if key != name} | given
                    break
        fewest = {name: x for name, x in inputs.items() if not found[name].optional}
        if len(inputs) - len(fewest) < 2 or self._agree(fewest, filled):
            self.signature = replace(self.signature, inputs=found)

    def allows(self, inputs: Inputs) -> bool:
        fixed = all(
            size in (None, actual)
            for name, each in self.signature.inputs.items()
            for size, actual in zip(each.shape, inputs[name].shape, strict=True)
        )
        try:
            return fixed and all(getter(each)(dict(inputs)) for each in self.signature.conditions)
        except ZeroDivisionError:
            return False

    def _free_dims(self, inputs: Inputs) -> dict[int, list[tuple[str, int]]]:
        """Group the free dimensions by size. Equal ones change together, in case they must."""
        groups: dict[int, list[tuple[str, int]]] = {}
        for name, each in self.signature.inputs.items():
            for dim in (dim for dim, size in enumerate(each.shape) if size is None):
                groups.setdefault(inputs[name].shape[dim], []).append((name, dim))
        return groups

    def _fix(self, dims: list[tuple[str, int]], size: int) -> None:
        inputs = dict(self.signature.inputs)
        for name, dim in dims:
            shape = inputs[name].shape
            inputs[name] = replace(inputs[name], shape=(*shape[:dim], size, *shape[dim + 1 :]))
        self.signature = replace(self.signature, inputs=inputs)

    def _original_runs(self, inputs: Inputs) -> bool:
        try:
            for training in _MODES:
                run_original(self.model, self.example, inputs, training, gradients=False)
        except OriginalFails:
            return False
        return True

    def _agree(self, for_original: Inputs, for_port: Inputs) -> bool | None:
        """Whether the outputs agree in each mode that the original runs in. None if there is none."""
        verdict = None
        for training in _MODES:
            options = {"training": training, "gradients": False}
            try:
                expected = run_original(self.model, self.example, for_original, **options).outputs
            except OriginalFails:
                continue
            try:
                found = observe(self.port, self.example, for_port, **options).outputs
            except Exception:  # a size or an input that the capture does not cover after all
                return False
            gaps = comparing.value_gaps(found, expected).values()
            if len(found) != len(expected) or max(gaps, default=0) > OUTPUT_TOLERANCE:
                return False
            verdict = True
        return verdict

    def _compare(self, inputs: Inputs, training: bool, label: str) -> tuple[float, float]:
        where = f"in {_MODES[training]} mode at {label} ({_shapes(inputs)})"
        run = functools.partial(observe, example=self.example, inputs=inputs, training=training)
        expected = run_original(self.model, self.example, inputs, training)
        try:
            found = run(self.port)
        except Exception as error:
            raise SetupError(
                f"The model cannot be ported: its port fails {where}, with {first_line(error)} "
                "The model uses an operator in a way that polymp does not cover."
            ) from error
        values = comparing.value_gaps(found.outputs | found.buffers, expected.outputs | expected.buffers)
        gradients = comparing.gradient_gaps(found.gradients, expected.gradients)
        for gaps, tolerance, what, first_layer, advice in (
            (values, OUTPUT_TOLERANCE, "", comparing.first_differing_output, _WRONG_OUTPUT),
            (gradients, GRADIENT_TOLERANCE, "the gradient of ", comparing.first_differing_gradient, _WRONG_GRADIENT),
        ):
            if (gap := max(gaps.values(), default=0.0)) > tolerance:
                name = first_layer(run(self.port, layers=True), run(self.model, layers=True))
                layer = self.model.get_submodule(name)
                raise SetupError(
                    f"The model cannot be ported: {where}, {what}{max(gaps, key=gaps.get)} differs "
                    f"from the original's by {gap:.1e} of its size. The first layer that differs is "
                    f"{layer_label(name, layer)}{line_of_definition(layer)}. {advice}"
                )
        return max(values.values(), default=0.0), max(gradients.values(), default=0.0)


def run_original(
    model: torch.nn.Module, example: Example, inputs: Inputs, training: bool, gradients: bool = True
) -> comparing.Observation:
    try:
        return observe(model, example, inputs, training, gradients=gradients)
    except SetupError:
        raise
    except Exception as error:  # the model's own code may raise anything
        line = line_of_error(error)
        raise OriginalFails(
            f"The model itself fails on the example in {_MODES[training]} mode"
            f"{line and ', at '}{line}, with {first_line(error)}"
        ) from error


def _other_sizes(size: int) -> Iterator[int]:
    """Larger sizes first, since repeating an input loses none of it, and far ones before near."""
    middle = size + (size + 1) // 2
    for larger, smaller in zip(range(middle, 2 * size + 1), range(size - 1, -size, -1), strict=False):
        yield from (larger, smaller) if smaller > 1 else (larger,)
    yield from (*range(size + 1, middle), *range(size // 2, 1, -1))


def _shapes(inputs: Inputs) -> str:
    return ", ".join(f"{name} {list(x.shape)}" for name, x in inputs.items())
