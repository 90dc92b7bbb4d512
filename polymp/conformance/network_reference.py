"""Convolution, pooling, resizing and recurrence in NumPy, written from their definitions."""

import math

import numpy as np

from polymp.conformance.reference import normalize, sigmoid


def _each(x, *settings):
    return [np.broadcast_to(setting, x.ndim - 2) for setting in settings]


def _biased(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def _taps(kernel, counts, stride, dilation):
    """Each element of a kernel, with the slices of the larger image that it meets."""
    for tap in np.ndindex(*kernel):
        each = zip(tap * dilation, counts, stride, strict=True)
        yield tap, [slice(first, first + (n - 1) * step + 1, step) for first, n, step in each]


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    stride, dilation = _each(x, stride, dilation)
    reach = dilation * (np.array(weight.shape[2:]) - 1)
    sides = [reach // 2, reach - reach // 2] if padding == "same" else _each(x, padding, padding)
    x = np.pad(x, [(0, 0), (0, 0), *zip(*sides, strict=True)])
    x = x.reshape(len(x), groups, -1, *x.shape[2:])
    weight = weight.reshape(groups, -1, *weight.shape[1:])
    y = sum(
        np.einsum("bgi...,goi->bgo...", x[(..., *where)], weight[(..., *tap)])
        for tap, where in _taps(
            weight.shape[3:], (x.shape[3:] - reach - 1) // stride + 1, stride, dilation
        )
    )
    return _biased(y.reshape(len(y), -1, *y.shape[3:]), bias)


def conv_transpose(x, weight, bias, stride, padding, output_padding, groups=1, dilation=1):
    stride, padding, extra, dilation = _each(x, stride, padding, output_padding, dilation)
    sizes, kernel = np.array(x.shape[2:]), np.array(weight.shape[2:])
    whole = (sizes - 1) * stride + dilation * (kernel - 1) + 1 + extra
    y = np.zeros((len(x), groups, weight.shape[1], *whole))
    x, weight = x.reshape(len(x), groups, -1, *sizes), weight.reshape(groups, -1, *weight.shape[1:])
    for tap, where in _taps(kernel, sizes, stride, dilation):
        y[(..., *where)] += np.einsum("bgi...,gio->bgo...", x, weight[(..., *tap)])
    y = y[(..., *map(slice, padding, whole - padding))]
    return _biased(y.reshape(len(y), -1, *y.shape[3:]), bias)


def _windows(x, kernel, stride, padding, dilation, ceil_mode):
    """For each dimension and window, its indices up to the end of the padding."""
    settings = _each(x, kernel, stride or kernel, padding, dilation)
    for size, width, step, pad, gap in zip(x.shape[2:], *settings, strict=True):
        room = (size + 2 * pad - gap * (width - 1) - 1) / step
        starts = np.arange((math.ceil if ceil_mode else math.floor)(room) + 1) * step - pad
        yield [range(at, min(at + gap * width, size + pad), gap) for at in starts if at < size]


def _pooled(x, windows, reduce):
    """`reduce` gets a window's elements inside `x`, the dimension, and the window's whole size."""
    for dim, own in enumerate(windows, 2):
        inside = ([at for at in window if 0 <= at < x.shape[dim]] for window in own)
        parts = [reduce(x.take(at, dim), dim, len(w)) for at, w in zip(inside, own, strict=True)]
        x = np.stack(parts, dim)
    return x


def max_pool(x, kernel, stride=None, padding=0, dilation=1, ceil_mode=False):
    windows = _windows(x, kernel, stride, padding, dilation, ceil_mode)
    return _pooled(x, windows, lambda part, dim, _: part.max(dim))


def avg_pool(x, kernel, stride=None, padding=0, ceil_mode=False, padded=True, divisor_override=0):
    def reduce(part, dim, size):
        return part.sum(dim) / (1 if divisor_override else size if padded else part.shape[dim])

    windows = _windows(x, kernel, stride, padding, 1, ceil_mode)
    return _pooled(x, windows, reduce) / (divisor_override or 1)


def _adaptive(reduce):
    def pool(x, counts):
        windows = [
            [range(n * size // count, math.ceil((n + 1) * size / count)) for n in range(count)]
            for size, count in zip(x.shape[2:], *_each(x, counts), strict=True)
        ]
        return _pooled(x, windows, lambda part, dim, _: reduce(part, dim))

    return pool


def _tent(distance):
    return np.maximum(1 - abs(distance), 0)


def _cubic(distance, a):
    d = abs(distance)
    return np.select(
        [d < 1, d < 2], [np.polyval([a + 2, -a - 3, 0, 1], d), a * (d - 1) * (d - 2) ** 2]
    )


def interpolate(
    x, size=None, scale_factor=None, mode="nearest", align_corners=False, antialias=False
):
    (sizes,) = _each(x, size or np.int64(np.multiply(x.shape[2:], scale_factor)))
    for dim, new in enumerate(sizes, 2):
        old, places = x.shape[dim], np.arange(new)
        if mode.startswith("nearest"):
            x = x.take(np.int64((places + 0.5 * (mode != "nearest")) * old / new), dim)
            continue
        centres = (
            np.linspace(0, old - 1, new) if align_corners else (places + 0.5) * old / new - 0.5
        )
        pixels = np.arange(old) if antialias else np.arange(-2, old + 2)
        distance = (pixels - centres[:, None]) / (max(old / new, 1) if antialias else 1)
        weights = (
            _cubic(distance, -0.5 if antialias else -0.75) if "cubic" in mode else _tent(distance)
        )
        x = np.tensordot(
            weights / weights.sum(1)[:, None], x.take(pixels, dim, mode="clip"), (1, dim)
        )
        x = np.moveaxis(x, 0, dim)
    return x


def grid_sample(x, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    weights = []
    for at, size in enumerate(x.shape[:1:-1]):
        point = grid[..., at, None] * (size - align_corners) / 2 + (size - 1) / 2
        point = point.clip(0, size - 1) if padding_mode == "border" else point
        weights.append(_tent(point - np.arange(size)))
    return np.einsum("bchw,bijw,bijh->bcij", x, *weights)


def group_norm(x, groups, weight, bias):
    normalized = normalize(x.reshape(len(x), groups, -1), 2).reshape(x.shape)
    return normalized * weight[:, None] + bias[:, None]


def _lstm_cell(new, old, h, c):
    i, f, g, o = np.split(new + old, 4, 1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def _gru_cell(new, old, h, _):
    (r, z, _), n = np.split(sigmoid(new + old), 3, 1), np.s_[:, -h.shape[1] :]
    return (1 - z) * np.tanh(new[n] + r * old[n]) + z * h, h


def _recurrent(cell, parts):
    def run(x, state, weights, num_layers=1, bidirectional=False, batch_first=False):
        x, directions = x.swapaxes(0, 1) if batch_first else x, 1 + bidirectional
        if state is None:
            state = np.zeros((2, num_layers * directions, x.shape[1], weights[1].shape[1]))
        elif parts == 1:
            state = state, state
        count, finals = len(weights) // len(state[0]), []
        for layer in range(0, len(state[0]), directions):
            outputs = []
            for at, order in enumerate((1, -1)[:directions], layer):
                own, h, c, steps = weights[at * count :][:count], state[0][at], state[1][at], []
                biases = own[2:4] if count > 3 else (0, 0)
                for row in x[::order]:
                    h, c = cell(row @ own[0].T + biases[0], h @ own[1].T + biases[1], h, c)
                    h = h @ own[-1].T if count % 2 else h
                    steps.append(h)
                outputs.append(np.stack(steps[::order]))
                finals.append((h, c)[:parts])
            x = np.concatenate(outputs, 2)
        return [x.swapaxes(0, 1) if batch_first else x, *map(np.stack, zip(*finals, strict=True))]

    return run


_FOR_ANY_DIMS = {
    "conv": conv,
    "conv_transpose": conv_transpose,
    "max_pool": max_pool,
    "avg_pool": avg_pool,
    "adaptive_max_pool": _adaptive(np.max),
    "adaptive_avg_pool": _adaptive(np.mean),
}
REFERENCES = {
    **{f"{name}{dims}d": each for name, each in _FOR_ANY_DIMS.items() for dims in (1, 2, 3)},
    "interpolate": interpolate,
    "grid_sample": grid_sample,
    "group_norm": group_norm,
    "batch_norm": lambda x, *_: normalize(x, (0, 2)),
    "lstm": _recurrent(_lstm_cell, 2),
    "gru": _recurrent(_gru_cell, 1),
    "rnn": _recurrent(lambda new, old, h, c: (np.tanh(new + old), c), 1),
}
