"""Paddle's part of a capture."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, Literal

import paddle
from paddle import nn

from polymp.errors import SetupError
from polymp.native import walking
from polymp.native.arrays import is_floating
from polymp.porting.capture.example import Inputs
from polymp.porting.capture.graph import TracedCall
from polymp.porting.capture.observing import observe_original
from polymp.porting.capture.refusals import layer_label, refusal
from polymp.porting.capture.tensors import ModelTensors
from polymp.porting.capture.tracer import NeedsFixedSizes, Tracer
from polymp.porting.capture.trials import variable_dims
from polymp_paddle.autograd import AUTOGRAD
from polymp_paddle.capture import private
from polymp_paddle.capture.comparing import same_draws, widening
from polymp_paddle.capture.recording import Recording
from polymp_paddle.capture.stock import stock_form
from polymp_paddle.modules import Module
from polymp_paddle.private_optimizers import settings_of


class PaddleTracer(Tracer):
    lost_values = (
        "A static graph records neither a write through a view, nor Python's own state and random "
        "numbers, nor a choice by in_dynamic_mode() or isinstance(x, paddle.Tensor). Compute the "
        "layer from its inputs and tensors alone."
    )
    lost_gradients = (
        "A static graph records neither the backward of a PyLayer nor a hook on a tensor. Write "
        "the layer with plain operators and detach(), as in x + (x.round() - x).detach()."
    )
    stock_form = staticmethod(stock_form)
    settings_of = staticmethod(settings_of)
    _variable: tuple[Inputs, set[tuple[str, int]]] | None = None

    def trace(self, inputs: Inputs, tensors: ModelTensors, stock: Collection[Any]) -> TracedCall:
        for name, layer in walking.walk(self.example.model):
            if isinstance(layer, Module):
                raise SetupError(
                    f"{layer_label(name, layer)} is written on polymp.nn, which a static graph "
                    "cannot run. It runs on every backend as it is; for a folder, port it with "
                    "POLYMP_BACKEND=torch."
                )
        example, training = self.example, self.example.model.training
        recording, free = Recording(example, tensors, stock), self._free_dims(inputs)
        with private.patched(*recording.shapes.eager_changes()):
            observe_original(self, inputs, training)
        # The flag of a frozen weight would spread, and could not be told from that of no_grad.
        for parameter in walking.distinct_parameters(example.model):
            AUTOGRAD.set_requires_grad(parameter, is_floating(parameter))
        with paddle.enable_grad():
            trace = recording.trace(inputs, free)
        if trace.problems and free:
            raise NeedsFixedSizes(str(refusal(trace.problems)))
        return trace

    def _free_dims(self, inputs: Inputs) -> set[tuple[str, int]]:
        """Paddle's own layers refuse -1 where they need a size, so only those that vary get it."""
        if not self._variable or self._variable[0] is not inputs:
            self._variable = inputs, variable_dims(self, inputs)
        count = {"all": 32, "rows": 1, "none": 0}[self.example.frees]
        return {(name, dim) for name, dim in self._variable[1] if dim < count}

    def container(self, layer: Any) -> Literal["list", "dict"] | None:
        if isinstance(layer, (nn.LayerList, nn.Sequential)):
            return "list"
        return "dict" if isinstance(layer, nn.LayerDict) else None

    @contextlib.contextmanager
    def comparing(self, training: bool, in_float64: bool) -> Iterator[None]:
        with same_draws(), widening() if in_float64 else contextlib.nullcontext():
            yield

    def gradients(self, ends: Any, weights: Any, sources: Any) -> list[paddle.Tensor | None]:
        total = sum((end * weight).sum() for end, weight in zip(ends, weights, strict=True))
        return list(paddle.grad([total], sources, allow_unused=True))

    def has_backward(self, training: bool) -> bool:
        layers = walking.distinct_layers(self.example.model)
        return training or not any(isinstance(each, nn.layer.rnn.RNNBase) for each in layers)
