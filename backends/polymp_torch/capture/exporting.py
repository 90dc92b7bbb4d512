"""Recording one mode of a model with `torch.export`."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.traceback import preserve_node_meta

from polymp.errors import SetupError
from polymp.porting.capture import refusals
from polymp.porting.capture.example import Example, Inputs, pattern_of, unused_name
from polymp.porting.program import Name, Value
from polymp_torch.capture.marks import Mark, Marks
from polymp_torch.capture.substitutes import Substitutes

_NOT_EXPORTED = (
    "torch.export must be able to run the model on tensors without values. Keep to PyTorch's "
    "operators there, with no .numpy(), .tolist() or float()."
)
_USUAL_CAUSES = " For layer drop, set its rate to 0. For a loss, leave the labels out."


@dataclass(frozen=True)
class Exported:
    module: torch.fx.GraphModule
    marks: list[Mark]
    stored: dict[str, tuple[str, torch.Tensor]]
    """The dotted name and the tensor behind each placeholder that is not an input."""
    outputs: list[str]
    """The names under which `result` refers to the graph's outputs."""
    result: Value


class _Flat(torch.nn.Module):
    """Takes and returns plain lists of tensors, so that export meets no other container."""

    def __init__(self, model: torch.nn.Module, run: Any) -> None:
        super().__init__()
        self.model, self._run = model, run

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return self._run(tensors)


def export(example: Example, inputs: Inputs) -> Exported:
    """Record the model in its present mode, leaving free every size that can be."""
    marks, results = Marks(example.model), []
    outputs: dict[str, torch.Tensor] = {}

    def add_output(where: str, tensor: torch.Tensor) -> Name:
        outputs[name := unused_name(where, outputs)] = tensor
        return Name(name)

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with marks.hooked(), Substitutes():
            result = example.call(dict(zip(inputs, tensors, strict=True)))
        results.append(pattern_of(result, "result", add_output))
        return list(outputs.values())

    tensors: list[Any] = [*map(torch.clone, inputs.values())]
    shapes = [x.shape[: {"all": None, "rows": 1, "none": 0}[example.frees]] for x in tensors]
    free = [{dim: Dim.AUTO for dim, size in enumerate(shape) if size > 1} for shape in shapes]
    try:
        with _quiet(), torch.enable_grad(), preserve_node_meta():
            flat = _Flat(example.model, run)
            program = torch.export.export(flat, (tensors,), dynamic_shapes=(free,), strict=False)
    except SetupError:
        raise
    except Exception as error:  # the model's own code runs, and may raise anything
        what, way_out = refusals.first_line(error), _NOT_EXPORTED
        if isinstance(error, GuardOnDataDependentSymNode):
            what, way_out = "A choice by a tensor's value", refusals.ON_VALUES + _USUAL_CAUSES
        problem = refusals.Problem(what, way_out, marks.running, refusals.line_of_error(error))
        raise refusals.refusal([problem]) from error
    return Exported(
        program.graph_module, marks.placed, _stored(flat, program), [*outputs], results[0]
    )


def _stored(flat: torch.nn.Module, program: Any) -> dict[str, tuple[str, torch.Tensor]]:
    known = {
        **program.constants,
        **dict(flat.named_parameters(remove_duplicate=False)),
        **dict(flat.named_buffers(remove_duplicate=False)),
    }
    return {
        spec.arg.name: (spec.target.removeprefix("model."), known[spec.target])
        for spec in program.graph_signature.input_specs
        if spec.kind is not InputKind.USER_INPUT
    }


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Export prints its whole partial graph when it fails, which would bury the message."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
