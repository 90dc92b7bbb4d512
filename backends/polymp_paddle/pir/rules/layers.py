"""Rules for products, norms, recurrent layers and losses."""

from __future__ import annotations

from typing import Any

from polymp.porting.capture.emitter import NoRule
from polymp.porting.capture.graph import Variable
from polymp.porting.capture.sizes import Number
from polymp_paddle.pir.emitter import Emitter, Ints, Reformed, Tensors
from polymp_paddle.pir.rules.images import channels_first
from polymp_paddle.pir.rules.table import rule

_Optional = Variable | None


@rule("matmul bmm")
def matmul(
    emit: Emitter, x: Variable, y: Any, *, transpose_x: bool = False, transpose_y: bool = False
) -> Any:
    x = emit.transpose(x, -2, -1) if transpose_x and x.ndim > 1 else x
    if isinstance(y, Reformed) and y.is_transposed and not transpose_y:
        return emit.linear(x, y.stored)
    y = emit.tensor(y)
    if transpose_y and y.ndim == 2:
        return emit.linear(x, y)
    return emit.matmul(x, emit.transpose(y, -2, -1) if transpose_y and y.ndim > 1 else y)


@rule("linear_v2")
def linear(
    emit: Emitter, x: Variable, weight: Any, bias: Variable, *, transpose_weight: bool = False
) -> Any:
    return emit.add(matmul(emit, x, weight, transpose_y=transpose_weight), bias)


@rule("addmm baddbmm")
def addmm(emit: Emitter, term: Variable, x: Variable, y: Any, *, beta: float, alpha: float) -> Any:
    return emit.add(emit.mul(term, beta), matmul(emit, x, y), alpha=alpha)


@rule("einsum")
def einsum(emit: Emitter, operands: Tensors, *, equation: str) -> Variable:
    return emit.einsum(equation, *operands)


@rule("embedding")
def embedding(emit: Emitter, ids: Variable, weight: Variable, *, padding_idx: int) -> Variable:
    rows = emit.embedding(ids, weight)
    if padding_idx == -1:
        return rows
    return emit.masked_fill(rows, emit.unsqueeze(emit.eq(ids, padding_idx), -1), 0.0)


@rule("dropout")
def dropout(
    emit: Emitter, x: Variable, seed: Any, rate: Number, *, is_test: bool, mode: str
) -> Any:
    x = emit.dropout(x, rate, not is_test) if rate else x
    return x if mode == "upscale_in_train" or not rate else emit.mul(x, 1 - rate)


@rule("batch_norm sync_batch_norm")
def batch_norm(
    emit: Emitter, x: Variable, mean: Variable, variance: Variable, weight: _Optional,
    bias: _Optional, *, is_test: bool, momentum: float, epsilon: float, data_format: str,
    use_global_stats: bool, trainable_statistics: bool,
) -> Variable:  # fmt: skip
    training = not use_global_stats and (trainable_statistics or not is_test)

    def run(x: Variable) -> Variable:
        settings = training, round(1 - momentum, 12), epsilon
        result = emit.batch_norm(x, mean, variance, weight, bias, *settings, correction=0)
        assert result.maker is not None
        result.maker.has_effect = training
        return result

    return channels_first(emit, x, data_format, run)


@rule("layer_norm")
def layer_norm(
    emit: Emitter,
    x: Variable,
    weight: _Optional,
    bias: _Optional,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> Variable:
    sizes = x.shape[begin_norm_axis:]
    affine = (emit.reshape(each, sizes) if each and sizes[1:] else each for each in (weight, bias))
    return emit.layer_norm(x, sizes, *affine, epsilon)


@rule("rms_norm")
def rms_norm(
    emit: Emitter, x: Variable, weight: _Optional, *, normalized_shape: Ints, epsilon: float
) -> Any:
    return emit.rms_norm(x, normalized_shape, weight, epsilon)


@rule("group_norm")
def group_norm(
    emit: Emitter,
    x: Variable,
    weight: _Optional,
    bias: _Optional,
    *,
    epsilon: float,
    groups: int,
    data_format: str,
) -> Variable:
    return channels_first(
        emit, x, data_format, lambda x: emit.group_norm(x, groups, weight, bias, epsilon)
    )


@rule("instance_norm")
def instance_norm(
    emit: Emitter, x: Variable, weight: _Optional, bias: _Optional, *, epsilon: float
) -> Any:
    return emit.group_norm(x, x.shape[1], weight, bias, epsilon)


@rule("prelu")
def prelu(emit: Emitter, x: Variable, slope: Variable, *, data_format: str, mode: str) -> Variable:
    if mode == "channel" and not data_format.endswith("C"):
        slope = emit.reshape(slope, [-1, *[1] * (x.ndim - 2)])
    return emit.where(emit.gt(x, 0), x, emit.mul(x, slope))


@rule("rnn")
def rnn(
    emit: Emitter, x: Variable, states: Tensors, weights: Tensors, lengths: _Optional, *, mode: str,
    dropout_prob: float, is_bidirec: bool, num_layers: int, is_test: bool,
) -> tuple[Variable, None, Tensors]:  # fmt: skip
    half = len(weights) // 2  # PIR has all weights before all biases
    cells = [
        each for at in range(0, half, 2) for each in weights[at : at + 2] + weights[half + at :][:2]
    ]
    y, last = Variable(), tuple(Variable() for _ in states)
    options: dict[str, Any] = {"num_layers": num_layers, "bidirectional": is_bidirec}
    options |= {"dropout": 0.0 if is_test else dropout_prob, "lengths": lengths}
    if mode == "LSTM":
        emit.lstm(x, states, cells, into=(y, last), **options)
    elif mode == "GRU":
        emit.gru(x, states[0], cells, into=(y, *last), **options)
    else:
        nonlinearity = mode.removeprefix("RNN_").lower()
        emit.rnn(x, states[0], cells, into=(y, *last), nonlinearity=nonlinearity, **options)
    return y, None, list(last)


@rule("warpctc")
def ctc(
    emit: Emitter,
    logits: Variable,
    labels: Variable,
    frames: Variable,
    lengths: Variable,
    *,
    blank: int,
    norm_by_times: bool,
) -> Variable:
    if norm_by_times:
        raise NoRule
    return emit.unsqueeze(
        emit.ctc_loss(logits, labels, frames, lengths, blank=blank, reduction="none"), 1
    )


@rule("cross_entropy_with_softmax")
def cross_entropy(
    emit: Emitter,
    x: Variable,
    labels: Variable,
    *,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
) -> tuple[Variable, Variable]:
    """The mean, which counts rows with a label of -100, is in the operators after this one."""
    logs = emit.log_softmax(x, axis) if use_softmax else emit.log(x)
    if soft_label:
        return emit.exp(logs), emit.neg(emit.sum(emit.mul(logs, labels), axis, True))
    counts = emit.ne(labels, ignore_index)
    chosen = emit.gather(logs, axis, emit.where(counts, labels, 0))
    return emit.exp(logs), emit.where(counts, emit.neg(chosen), 0.0)


@rule("label_smooth")
def label_smooth(emit: Emitter, labels: Variable, prior: _Optional, *, epsilon: float) -> Variable:
    spread = emit.mul(prior, epsilon) if prior else epsilon / labels.shape[-1]
    return emit.add(emit.mul(labels, 1 - epsilon), spread)


@rule("bce_loss")
def binary_cross_entropy(emit: Emitter, x: Variable, labels: Variable) -> Variable:
    def term(probability: Variable, weight: Variable) -> Variable:
        return emit.mul(weight, emit.clamp(emit.log(probability), min=-100.0))

    return emit.neg(emit.add(term(x, labels), term(emit.sub(1, x), emit.sub(1, labels))))


@rule("sigmoid_cross_entropy_with_logits")
def with_logits(
    emit: Emitter,
    x: Variable,
    labels: Variable,
    weight: _Optional,
    *,
    normalize: bool,
    ignore_index: int,
) -> Variable:
    if normalize or weight is not None:
        raise NoRule
    losses = emit.binary_cross_entropy_with_logits(x, labels, reduction="none")
    return emit.masked_fill(losses, emit.eq(labels, ignore_index), 0.0)


@rule("huber_loss")
def huber_loss(emit: Emitter, x: Variable, labels: Variable, *, delta: float) -> Variable:
    gap = emit.abs(emit.sub(x, labels))
    near = emit.clamp(gap, max=delta)
    return emit.mul(near, emit.sub(gap, emit.mul(near, 0.5)))
