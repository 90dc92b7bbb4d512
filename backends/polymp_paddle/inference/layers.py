"""Products, convolutions, norms and stock layers on a static graph. See `functions`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle.nn import functional

from polymp_paddle.capture.private import C_OPS
from polymp_paddle.inference import functions
from polymp_paddle.inference.functions import formula, size_of

_FORBIDDEN = -1e30  # as in `ops.attention`
_POOLS = [f"{kind}_pool{dims}d" for kind in ("max", "avg") for dims in (1, 2, 3)]
_where, _pad = functions.FUNCTIONS["where"], functions.FUNCTIONS["pad"]


def _each(setting: Any, dims: int) -> list[Any]:
    listed = list(setting) if isinstance(setting, (list, tuple)) else [setting]
    return listed * dims if len(listed) == 1 else listed


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    product = paddle.matmul(x, weight, transpose_y=True)
    return product if bias is None else product + bias


def _conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    dims = x.ndim - 2
    if padding == "same":  # Paddle's own would ignore the dilation
        totals = [d * (k - 1) for d, k in zip(_each(dilation, dims), weight.shape[2:], strict=True)]
        padding = [side for total in totals for side in (total // 2, total - total // 2)]
    geometry = (
        _each(each, dims) for each in (stride, 0 if padding == "valid" else padding, dilation)
    )
    return getattr(functional, f"conv{dims}d")(x, weight, bias, *geometry, groups)


def _conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    geometry = (_each(each, x.ndim - 2) for each in (stride, padding, output_padding))
    run = getattr(functional, f"conv{x.ndim - 2}d_transpose")
    return run(x, weight, bias, *geometry, groups=groups, dilation=_each(dilation, x.ndim - 2))


def _pool(
    name: str,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    **rest: Any,
) -> Any:
    if set(_each(rest.get("dilation", 1), 1)) != {1} or rest.get("divisor_override"):
        raise ValueError("its pooling has no dilation and no divisor")
    counts = {"exclusive": not rest.get("count_include_pad", True)} if "avg" in name else {}
    geometry = (_each(each, x.ndim - 2) for each in (kernel_size, stride or kernel_size, padding))
    return getattr(functional, name)(x, *geometry, ceil_mode=ceil_mode, **counts)


def _adaptive_pool(name: str, x: Any, output_size: Any) -> Any:
    sizes = _each(output_size, x.ndim - 2)
    return getattr(functional, name)(x, sizes if sizes[1:] else sizes[0])


def _interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
) -> Any:
    sizes, factors = (
        None if each is None else _each(each, x.ndim - 2) for each in (size, scale_factor)
    )
    return functional.interpolate(
        x,
        sizes,
        factors,
        mode,
        bool(align_corners),
        data_format=("NCW", "NCHW", "NCDHW")[x.ndim - 3],
    )


def _batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    correction: int = 1,
) -> Any:
    if training or running_mean is None:
        raise ValueError("it uses the batch's statistics")
    return functional.batch_norm(x, running_mean, running_var, weight, bias, epsilon=eps)


def _layer_norm(
    x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    flat = (
        each if each is None or each.ndim == 1 else paddle.flatten(each) for each in (weight, bias)
    )
    return C_OPS.layer_norm(x, *flat, eps, x.ndim - len(_each(normalized_shape, 1)))


def _rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: float = 2.0**-23) -> Any:
    dims = list(range(-len(_each(normalized_shape, 1)), 0))
    x = x * paddle.rsqrt(paddle.mean(x * x, dims, keepdim=True) + eps)
    return x if weight is None else x * weight


def _group_norm(
    x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return C_OPS.group_norm(x, weight, bias, eps, num_groups, "NCHW")


def _attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    causal: bool = False,
    dropout: float = 0.0,
    scale: Any = None,
) -> Any:
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = (paddle.repeat_interleave(each, groups, 1) for each in (key, value))
    scale = formula("pow", size_of(query, 3), -0.5) if scale is None else scale
    scores = functions.FUNCTIONS["*"](paddle.matmul(query, key, transpose_y=True), scale)
    if mask is not None:
        scores = _where(mask, scores, _FORBIDDEN) if mask.dtype == paddle.bool else scores + mask
    if causal:
        scores = _where(
            paddle.tril(paddle.ones([size_of(scores, dim) for dim in (2, 3)])), scores, _FORBIDDEN
        )
    attends = paddle.max(scores, -1, keepdim=True) > _FORBIDDEN  # a row without keys gives zeros
    return _where(attends, paddle.matmul(functional.softmax(scores, -1), value), 0.0)


def _recurrent(
    mode: str,
    x: Any,
    state: Any,
    weights: Sequence[Any],
    num_layers: int | None = None,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout: float = 0.0,
    lengths: Any = None,
    nonlinearity: str = "tanh",
) -> Any:
    states, order = (
        list(state) if mode == "LSTM" else [state],
        [1, 0, 2] if batch_first else [0, 1, 2],
    )
    layers, width = states[0].shape[0] // (1 + bidirectional), weights[1].shape[1]
    if len(weights) != 4 * states[0].shape[0]:
        raise ValueError("its recurrent layers need biases, and have no projection")
    ordered = sorted(weights, key=lambda each: -each.ndim)  # all weights before all biases
    settings = (
        0.0,
        bidirectional,
        weights[0].shape[1],
        width,
        layers,
        mode or f"RNN_{nonlinearity.upper()}",
    )
    lengths = None if lengths is None else lengths.astype("int32")
    scratch = paddle.zeros([1], "uint8")
    y, _, last = C_OPS.rnn(
        paddle.transpose(x, order), states, ordered, lengths, scratch, *settings, 0, True
    )
    return paddle.transpose(y, order), last if mode == "LSTM" else last[0]


def stock_layer(kind: str, options: Mapping[str, Any], stored: Callable[[str], Any], x: Any) -> Any:
    """Run one of the `polymp.nn` layers that a program may have."""
    weight, bias, eps = stored("weight"), stored("bias"), options.get("eps", 0.0)
    if kind.startswith("Conv"):
        geometry = {key: options[key] for key in ("stride", "padding", "dilation", "groups")}
        if "Transpose" in kind:
            return _conv_transpose(
                x, weight, bias, output_padding=options["output_padding"], **geometry
            )
        if options["padding_mode"] != "zeros":
            amounts = [
                n for n in _each(geometry.pop("padding"), x.ndim - 2)[::-1] for _ in range(2)
            ]
            x = _pad(x, amounts, options["padding_mode"])
        return _conv(x, weight, bias, **geometry)
    if kind.startswith("BatchNorm"):
        return _batch_norm(x, stored("running_mean"), stored("running_var"), weight, bias, eps=eps)
    return {
        "Linear": lambda: _linear(x, weight, bias),
        "TransposedLinear": lambda: functional.linear(x, weight, bias),
        "Embedding": lambda: functional.embedding(x, weight),
        "LayerNorm": lambda: _layer_norm(x, options["normalized_shape"], weight, bias, eps),
        "RMSNorm": lambda: _rms_norm(x, options["normalized_shape"], weight, eps),
        "GroupNorm": lambda: _group_norm(x, options["num_groups"], weight, bias, eps),
        "Dropout": lambda: x,
    }[kind]()


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **functions.FUNCTIONS,
    **{name: functools.partial(_pool, name) for name in _POOLS},
    **{
        f"adaptive_{name}": functools.partial(_adaptive_pool, f"adaptive_{name}") for name in _POOLS
    },
    **{f"conv{dims}d": _conv for dims in (1, 2, 3)},
    **{f"conv_transpose{dims}d": _conv_transpose for dims in (1, 2, 3)},
    "attention": _attention,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "gru": functools.partial(_recurrent, "GRU"),
    "interpolate": _interpolate,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "lstm": functools.partial(_recurrent, "LSTM"),
    "rms_norm": _rms_norm,
    "rnn": functools.partial(_recurrent, ""),
}
