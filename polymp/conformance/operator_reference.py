"""What the operators of `operator_cases` mean, in NumPy and for the arguments used there."""

import math

import numpy as np

from polymp.conformance import network_reference, reference


def _at(dim, index):
    return (*[slice(None)] * dim, index)


def _key(indices):
    return tuple(slice(None) if each is None else each for each in indices)


def _div(x, y, rounding_mode=None):
    if rounding_mode == "trunc":
        return abs(x) // abs(y) * np.sign(x) * np.sign(y)
    return x // y if rounding_mode else x / y


def _reduction(function):
    return lambda x, dim=None, keepdim=False: function(x, axis=dim, keepdims=keepdim)


def _with_indices(find):
    def choose(x, dim, keepdim=False):
        index = find(x, dim, keepdims=True)
        both = np.take_along_axis(x, index, dim), index
        return both if keepdim else [each.squeeze(dim) for each in both]

    return choose


def _sort(x, dim=-1, descending=False):
    ranks = np.searchsorted(np.unique(x), x)
    index = np.argsort(-ranks if descending else ranks, dim, kind="stable")
    return np.take_along_axis(x, index, dim), index


def _topk(x, k, dim=-1, largest=True):
    return [each.take(range(k), dim) for each in _sort(x, dim, largest)]


def _assigned(x, key, values, accumulate=False):
    x = x.copy()
    if accumulate:
        np.add.at(x, key, values)
    else:
        x[key] = values
    return x


def _scatter_reduce(x, dim, index, src, reduce, include_self=True):
    arrivals, x = {}, x.copy()
    for at in np.ndindex(index.shape):
        place = (*at[:dim], index[at], *at[dim + 1 :])
        arrivals.setdefault(place, [x[place]] * include_self)
        arrivals[place].append(src[at] if np.ndim(src) else src)
    for place, values in arrivals.items():
        x[place] = getattr(np, reduce)(values) if reduce else values[-1]
    return x


def _pad(x, pad, mode="constant", value=0):
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(np.reshape(pad, (-1, 2))[::-1])
    x = x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in pairs)]
    if mode == "constant":
        return np.pad(x, np.maximum(pairs, 0), constant_values=value)
    return np.pad(x, pairs, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


def _unfold(x, dim, size, step):
    return np.lib.stride_tricks.sliding_window_view(x, size, dim)[_at(dim, slice(0, None, step))]


_SAME = """abs ceil round trunc square reciprocal expm1 log1p log2 log10 tan sinh cosh isinf
isnan minimum maximum fmod remainder where einsum cumsum cumprod flip roll tril triu diagonal
logical_not logical_and logical_or logical_xor bitwise_not bitwise_and bitwise_or bitwise_xor"""
_RENAMED = """neg:negative mul:multiply pow:power eq:equal ne:not_equal lt:less le:less_equal
gt:greater ge:greater_equal asin:arcsin acos:arccos atan:arctan asinh:arcsinh acosh:arccosh
atanh:arctanh atan2:arctan2 clamp:clip cat:concatenate repeat:tile repeat_interleave:repeat"""

REFERENCES = {
    **{name: getattr(np, name) for name in _SAME.split()},
    **{name: getattr(np, theirs) for name, theirs in (n.split(":") for n in _RENAMED.split())},
    **{n: _reduction(getattr(np, n)) for n in ("any", "all", "prod", "amax", "amin")},
    **{n: _reduction(getattr(np, n)) for n in ("argmax", "argmin")},
    **network_reference.REFERENCES,
    "floor": lambda x: np.floor(x).astype(x.dtype),  # NumPy 1 makes floats of integers
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0),
    "erf": np.vectorize(math.erf),
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "hardtanh": lambda x: np.clip(x, -1, 1),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "softplus": lambda x, beta=1, threshold=20: np.logaddexp(0, x * beta) / beta,
    "logsigmoid": lambda x: -np.logaddexp(0, -x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "glu": lambda x: x[..., :2] * reference.sigmoid(x[..., 2:]),
    "add": lambda x, y, alpha=1: x + alpha * y,
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "div": _div,
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "var": lambda x, dim, correction, keepdim: x.var(dim, ddof=correction, keepdims=keepdim),
    "std": lambda x, dim: x.std(dim, ddof=1),
    "vector_norm": np.linalg.norm,
    "logsumexp": np.logaddexp.reduce,
    "max": _with_indices(np.argmax),
    "min": _with_indices(np.argmin),
    "sort": _sort,
    "argsort": lambda *args: _sort(*args)[1],
    "topk": _topk,
    "slice": lambda x, dim, start, end=None, step=1: x[_at(dim, slice(start, end, step))],
    "select": lambda x, dim, index: x.take(index, dim),
    "index_select": lambda x, dim, index: x.take(index, dim),
    "gather": lambda x, dim, index: x[
        tuple(index if at == dim else own for at, own in enumerate(np.indices(index.shape)))
    ],
    "index": lambda x, indices: x[_key(indices)],
    "one_hot": lambda x, count: np.eye(count, dtype=np.int64)[x],
    "slice_scatter": lambda x, src, dim, *ends: _assigned(x, _at(dim, slice(*ends)), src),
    "select_scatter": lambda x, src, dim, index: _assigned(x, _at(dim, index), src),
    "scatter": lambda *args: _scatter_reduce(*args, None),
    "scatter_add": lambda *args: _scatter_reduce(*args, "sum"),
    "scatter_reduce": _scatter_reduce,
    "index_add": lambda x, dim, index, source: _assigned(x, _at(dim, index), source, True),
    "index_put": lambda x, indices, *rest: _assigned(x, _key(indices), *rest),
    "pad": _pad,
    "unfold": _unfold,
}
