"""Recurrent networks, whose products run in the precision in force and whose gates in float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError, check_choice, check_integer, check_number
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import downcast, upcast
from polymp.ops import random, tensors
from polymp.ops._checks import shape_of
from polymp.ops._replaceable import replaceable
from polymp.ops.activations import relu, sigmoid
from polymp.ops.elementwise import tanh
from polymp.ops.indexing import select
from polymp.ops.logic import where
from polymp.ops.products import linear

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@dataclass(frozen=True)
class Network:
    """A recurrent network's settings."""

    kind: str
    num_layers: int
    bidirectional: bool
    has_biases: bool
    dropout: float
    lengths: Tensor | None = None


def lstm(
    x: Tensor,
    state: Sequence[Tensor] | None,
    weights: Sequence[Tensor],
    *,
    num_layers: int | None = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    lengths: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Run what `torch.nn.LSTM` runs, and return the outputs and the last state `(h, c)`.

    Args:
        x: The input, of shape `[length, batch, features]`.
        state: The first `(h, c)`, each `[layers * directions, batch, width]`; None for zeros.
        weights: For each layer, and in it for each direction: `weight_ih` and `weight_hh`, then any
            `bias_ih` and `bias_hh`, then any `weight_hr`. PyTorch lists them in this order.
        num_layers: The number of layers. By default it is what `state` has, or else 1.
        bidirectional: Whether each layer also runs backwards.
        batch_first: Whether the input and the outputs are `[batch, length, ...]`.
        dropout: The probability of dropout between layers. Pass 0 for evaluation.
        lengths: How many positions of each row count. Past those, its outputs are zeros and its
            state stays, as with PyTorch's packed sequences.

    Raises:
        SetupError: The input, the state and the weights do not fit together.

    Example:
        >>> weights = [ops.ones([4 * 5, 3]), ops.ones([4 * 5, 5])]
        >>> y, (h, c) = ops.lstm(ops.ones([2, 7, 3]), None, weights, batch_first=True)
        >>> tuple(y.shape), tuple(h.shape)
        ((2, 7, 5), (1, 2, 5))
    """
    y, h, c = _run(
        "lstm", x, state, weights, num_layers, bidirectional, batch_first, dropout, lengths
    )
    return y, (h, c)


def gru(
    x: Tensor,
    state: Tensor | None,
    weights: Sequence[Tensor],
    *,
    num_layers: int | None = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run what `torch.nn.GRU` runs. It is like `lstm`, with `h` alone as the state."""
    given = None if state is None else [state]
    y, h = _run("gru", x, given, weights, num_layers, bidirectional, batch_first, dropout, lengths)
    return y, h


def rnn(
    x: Tensor,
    state: Tensor | None,
    weights: Sequence[Tensor],
    *,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
    num_layers: int | None = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run what `torch.nn.RNN` runs. It is like `lstm`, with `h` alone as the state."""
    check_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
    kind, given = f"rnn_{nonlinearity}", None if state is None else [state]
    y, h = _run(kind, x, given, weights, num_layers, bidirectional, batch_first, dropout, lengths)
    return y, h


def _run(
    kind: str,
    x: Tensor,
    state: Sequence[Tensor] | None,
    weights: Sequence[Tensor],
    num_layers: int | None,
    bidirectional: bool,
    batch_first: bool,
    dropout: float,
    lengths: Tensor | None,
) -> list[Tensor]:
    """Check the arguments, and return the outputs followed by the parts of the last state."""
    check_number("dropout", dropout, 0, 1, bounds="[]")
    if x.ndim != 3 or 0 in x.shape:
        raise SetupError(f"{kind} needs a batch of sequences of vectors, but got {shape_of(x)}.")
    directions, x = 1 + bidirectional, tensors.transpose(x, 0, 1) if batch_first else x
    given = [each for each in state or () if each is not None]
    if num_layers is None:
        num_layers = given[0].shape[0] // directions if given else 1
    check_integer("num_layers", num_layers)
    cells = num_layers * directions
    count, dims = len(weights) // cells, [each.ndim for each in weights]
    layouts = [[2, 2], [2, 2, 1, 1], *([[2, 2, 2], [2, 2, 1, 1, 2]] if kind == "lstm" else [])]
    if dims not in [layout * cells for layout in layouts] or weights[0].shape[1] != x.shape[2]:
        raise SetupError(
            f"The weights {[shape_of(each) for each in weights]} do not fit {x.shape[2]} features, "
            f"num_layers={num_layers} and bidirectional={bidirectional}."
        )
    widths = weights[1].shape[1], weights[1].shape[0] // _GATES[kind]
    shapes = [(cells, x.shape[1], width) for width in widths[: 2 if kind == "lstm" else 1]]
    given = given or [tensors.filled_like(x, shape, 0) for shape in shapes]
    if (found := [shape_of(each) for each in given]) != shapes:
        raise SetupError(f"{kind} needs a state of the shapes {shapes}, but got {found}.")
    dropout = dropout if current_mesh().random.drops else 0.0
    if lengths is not None and (
        "int" not in tensors.dtype(lengths) or shape_of(lengths) != shapes[0][1:2]
    ):
        raise SetupError(f"{kind} needs an integer length for each of its {x.shape[1]} rows.")
    network = Network(kind, num_layers, bidirectional, count > 3, dropout, lengths)
    y, *last = _recur(x, given, weights, network)
    return [tensors.transpose(y, 0, 1) if batch_first else y, *last]


@replaceable
def _recur(
    x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], network: Network
) -> Sequence[Tensor]:
    directions, last = 1 + network.bidirectional, []
    count = len(weights) // (network.num_layers * directions)
    for layer in range(network.num_layers):
        x, outputs = random.dropped(x, network.dropout, row_axis=1) if layer else x, []
        for direction in range(directions):
            cell = layer * directions + direction
            first = [upcast(select(each, 0, cell)) for each in state]
            own = weights[cell * count : (cell + 1) * count]
            output, final = _sweep(x, first, own, network, backwards=bool(direction))
            outputs.append(output)
            last.append(final)
        x = tensors.cat(outputs, 2)
    return [downcast(each) for each in (x, *map(tensors.stack, zip(*last, strict=True)))]


def _sweep(
    x: Tensor, state: list[Tensor], weights: Sequence[Tensor], network: Network, backwards: bool
) -> tuple[Tensor, list[Tensor]]:
    """Run one layer in one direction, and return its outputs and its last state."""
    input_bias, state_bias = weights[2:4] if network.has_biases else (None, None)
    from_inputs, outputs = upcast(linear(x, weights[0], input_bias)), []
    order = -1 if backwards else 1
    for at in range(x.shape[0])[::order]:
        from_state = upcast(linear(state[0], weights[1], state_bias))
        before, state = state, _step(network.kind, select(from_inputs, 0, at), from_state, state)
        if len(weights) % 2:  # an LSTM's projection
            state[0] = upcast(linear(state[0], weights[-1]))
        outputs.append(state[0])
        if network.lengths is not None:
            counts = tensors.unsqueeze(network.lengths, 1) > at
            outputs[-1] = where(counts, outputs[-1], 0.0)
            state = [where(counts, new, old) for new, old in zip(state, before, strict=True)]
    return tensors.stack(outputs[::order]), state


def _step(kind: str, from_input: Tensor, from_state: Tensor, state: list[Tensor]) -> list[Tensor]:
    if kind == "lstm":
        admit, forget, candidate, emit = tensors.chunk(from_input + from_state, 4, 1)
        memory = sigmoid(forget) * state[1] + sigmoid(admit) * tanh(candidate)
        return [sigmoid(emit) * tanh(memory), memory]
    if kind == "gru":
        new, old = tensors.chunk(from_input, 3, 1), tensors.chunk(from_state, 3, 1)
        reset, keep = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
        candidate = tanh(new[2] + reset * old[2])
        return [candidate + keep * (state[0] - candidate)]
    return [(tanh if kind == "rnn_tanh" else relu)(from_input + from_state)]
