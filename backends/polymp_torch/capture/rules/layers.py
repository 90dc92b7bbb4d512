"""Rules for the operators behind layers and losses."""

from __future__ import annotations

import functools
from typing import Any

from polymp.porting.capture.emitter import NoRule
from polymp.porting.capture.graph import Variable
from polymp.porting.capture.refusals import NotPortable
from polymp_torch.capture.emitter import Emitter
from polymp_torch.capture.rules.shapes import expanded
from polymp_torch.capture.rules.table import RULES, rename, rule

_REDUCTIONS = ("none", "mean", "sum")
_LOWEST_ALLOWING = -1e29  # `ops.attention` forbids a key from -1e30 down

rename(
    _adaptive_avg_pool2d="adaptive_avg_pool2d",
    _adaptive_avg_pool3d="adaptive_avg_pool3d",
)


@rule("embedding")
def embedding(
    emit: Emitter, weight: Any, ids: Any, padding: int, scaled: bool, _: bool
) -> Variable:
    if scaled:
        raise NotPortable("An embedding with scale_grad_by_freq", "Turn that option off.")
    return emit.embedding(ids, weight, None if padding < 0 else padding)


@rule("dropout")
def dropout(emit: Emitter, x: Variable, p: float, training: bool) -> Variable:
    return emit.dropout(x, p, training) if p else x


@rule("batch_norm")
def batch_norm(
    emit: Emitter, x: Any, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any
) -> Any:
    training, momentum, eps, _ = rest
    result = emit.batch_norm(x, mean, var, weight, bias, training, momentum, eps)
    assert result.maker is not None
    result.maker.has_effect = training and mean is not None
    return result


@rule("instance_norm")
def instance_norm(emit: Emitter, x: Any, weight: Any, bias: Any, mean: Any, *_: Any) -> Variable:
    if mean is not None:
        raise NotPortable("An instance norm with running statistics", "Turn that option off.")
    return emit.group_norm(x, x.shape[1], weight, bias, emit.arguments["eps"])


@rule("convolution")
def convolution(emit: Emitter, x: Variable, weight: Variable, bias: Any, *rest: Any) -> Variable:
    stride, padding, dilation, transposed, extra, groups = rest
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        name, options = f"conv_transpose{x.ndim - 2}d", options | {"output_padding": extra}
        return emit.function(name, x, weight, bias, **options)
    return emit.function(f"conv{x.ndim - 2}d", x, weight, bias, **options)


def _values_only(name: str, emit: Emitter, *_: Any) -> tuple[Variable, Variable]:
    """ATen returns indices too. Nothing makes them, so a model that reads them is refused."""
    values, indices = emit.result
    emit.result = values
    return emit.alike(name), indices


def _upsample(mode: str, antialias: bool, emit: Emitter, x: Variable, size: Any, *_: Any) -> Any:
    scales = [value for key, value in emit.arguments.items() if key.startswith("scales")]
    if size is not None and any(scale is not None for scale in scales):
        raise NoRule
    factors, corners = emit.arguments.get("scale_factors"), emit.arguments.get("align_corners")
    return emit.interpolate(x, size, factors, mode, corners, antialias=antialias)


for _dims, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    for _operator, _rule in {
        "adaptive_max_pool": functools.partial(_values_only, f"adaptive_max_pool{_dims}d"),
        "upsample_nearest": functools.partial(_upsample, "nearest", False),
        "_upsample_nearest_exact": functools.partial(_upsample, "nearest-exact", False),
        f"upsample_{_linear}": functools.partial(_upsample, _linear, False),
    }.items():
        RULES[f"{_operator}{_dims}d"] = _rule
    RULES[f"max_pool{_dims}d_with_indices"] = functools.partial(_values_only, f"max_pool{_dims}d")
RULES["upsample_bicubic2d"] = functools.partial(_upsample, "bicubic", False)
RULES["_upsample_bicubic2d_aa"] = functools.partial(_upsample, "bicubic", True)
RULES["_upsample_bilinear2d_aa"] = functools.partial(_upsample, "bilinear", True)


@rule("grid_sampler grid_sampler_2d")
def grid_sample(emit: Emitter, x: Any, grid: Any, mode: int, padding: int, corners: bool) -> Any:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return emit.grid_sample(x, grid, modes[mode], paddings[padding], corners)


@rule("scaled_dot_product_attention")
def attention(emit: Emitter, query: Any, key: Any, value: Any, mask: Any, *rest: Any) -> Variable:
    rate, causal, scale, _ = rest
    options = {"causal": causal, "dropout": rate, "scale": scale}
    if mask is not None and mask.dtype != "bool":
        # In PyTorch only -inf forbids a key, so a row of `finfo.min` attends to all keys alike.
        mask = emit.where(emit.isinf(mask), mask, emit.clamp(mask, min=_LOWEST_ALLOWING))
    if query.ndim == key.ndim == value.ndim == 3:
        query, key, value = (emit.unsqueeze(x, 0) for x in (query, key, value))
        return emit.squeeze(emit.attention(query, key, value, mask, **options), 0)
    if not query.ndim == key.ndim == value.ndim == 4 or query.shape[1] == 1 != key.shape[1]:
        raise NoRule
    few_keys, few_values = _before_repeating(key), _before_repeating(value)
    if few_keys and few_values and few_keys.shape[1] == few_values.shape[1]:
        key, value = few_keys, few_values
    return emit.attention(query, key, value, mask, **options)


def _before_repeating(x: Variable) -> Variable | None:
    """Undo the repetition of grouped heads, which would fix their number under tensor parallel."""
    steps = [x]
    for function in ("reshape", "expand", "unsqueeze"):
        if (maker := steps[-1].made_by(function)) is None:
            return None
        steps.append(maker.args[0])
    _, repeated, widened, source = steps
    is_of_heads = source.ndim == 4 and widened.shape == (*source.shape[:2], 1, *source.shape[2:])
    if not is_of_heads or (*repeated.shape[:2], *repeated.shape[3:]) != source.shape:
        return None
    return source if (x.shape[0], *x.shape[2:]) == (source.shape[0], *source.shape[2:]) else None


@rule("recurrent")
def recurrent(emit: Emitter, kind: str, x: Any, states: Any, weights: Any, *rest: Any) -> Any:
    options = dict(zip(("dropout", "bidirectional", "batch_first"), rest, strict=True))
    y, *last = emit.result
    if kind == "lstm":
        emit.lstm(x, states, weights, into=(y, tuple(last)), **options)
    elif kind == "gru":
        emit.gru(x, states[0], weights, into=emit.result, **options)
    else:
        emit.rnn(x, states[0], weights, into=emit.result, nonlinearity=kind, **options)
    return emit.result


@rule("cross_entropy_loss")
def cross_entropy(emit: Emitter, logits: Any, labels: Any, weight: Any, *rest: Any) -> Variable:
    if weight is not None or "int" not in labels.dtype or logits.ndim < 2:
        raise NoRule
    reduction, ignored, smoothing = rest
    options = {"reduction": _REDUCTIONS[reduction], "label_smoothing": smoothing}
    return emit.cross_entropy(logits, labels, ignore_index=ignored, **options)


def _elementwise_loss(name: str, emit: Emitter, x: Variable, target: Variable, *rest: Any) -> Any:
    *weights, reduction = rest
    if any(weight is not None for weight in weights):
        raise NoRule
    return emit.function(name, x, expanded(emit, target, x.shape), reduction=_REDUCTIONS[reduction])


for _name in ("mse_loss", "l1_loss", "binary_cross_entropy_with_logits"):
    RULES[_name] = functools.partial(_elementwise_loss, _name)


@rule("_grouped_mm grouped_mm_fallback")
def grouped_product(emit: Emitter, *_: Any) -> Variable:
    raise NotPortable(
        "A product over groups of rows, as in a sparse mixture of experts",
        'In transformers, load the model with experts_implementation="batched_mm".',
    )
