"""Calls of the operators, as data. An array among the arguments stands for a tensor.

Most first operands have two rows, so that two data ranks can split them.
"""

import dataclasses

import numpy as np

from polymp.support.tree import tree_leaves, with_leaves


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    args: tuple
    kwargs: dict
    is_smooth: bool = True
    """Whether finite differences give the gradient for every floating array."""

    def arrays(self):
        return [each for each in tree_leaves(self.args) if isinstance(each, np.ndarray)]

    def run(self, function, operands):
        """Call `function` with `operands` in the place of the arrays, and list its results."""
        args = with_leaves(self.args, lambda x: isinstance(x, np.ndarray), operands)
        return list(tree_leaves(function(*args, **self.kwargs)))


def call(name, *args, **kwargs):
    return Case(name, args, kwargs)


def edge(name, *args, **kwargs):
    return Case(name, args, kwargs, is_smooth=False)


def real(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def recurrent_weights(gates, layers=1, directions=1, biases=True, projection=0):
    """For 3 features and a width of 2."""
    width, shapes = projection or 2, []
    for layer in range(layers):
        own = [(2 * gates, directions * width if layer else 3), (2 * gates, width)]
        shapes += (own + [(2 * gates,)] * 2 * biases + [(width, 2)] * bool(projection)) * directions
    return [real(*shape, seed=seed) for seed, shape in enumerate(shapes)]


X, ROW, CUBE = real(2, 5), real(5), real(2, 3, 4)
LINE, IMAGE, VOLUME = real(2, 2, 7), real(2, 2, 5, 6), real(2, 2, 4, 3, 3)
UNIT, ABOVE_ONE = np.tanh(X) * 0.9, np.abs(X) + 1.2
WHOLE, DIVISORS = np.array([[-7, 7, 0, -6, 5], [9, -1, 3, 3, -8]]), np.array([2, -2, 3, -3, 5])
HUGE = np.array([[2**62 + 1, -(2**62) - 3, 2**53 + 1, 2**63 - 1, -(2**63) + 1]] * 2)
FLAGS = WHOLE > 0
ODD = np.float32([[np.nan, np.inf, -np.inf, 0, 2.5], [-0.5, 1.5, 1.5, np.nan, -2.5]])
TIED = np.float32([[1, 2, 2, 0, 0], [-np.inf] * 5])
ZEROS = np.float32([[2, 0, 3, -1, 0.5], [0, 4, 0, 1, 2]])
DISTINCT, REPEATED = np.array([[4, 0, 2], [1, 3, 0]]), np.array([[4, 0, 4], [1, 1, 1]])
PICKS, SCALAR, EMPTY = np.array([2, -1, 0]), real(), real(2, 0)

SMOOTH = "neg square reciprocal erf expm1 sinh cosh asinh atan"
ROUNDING = "floor ceil round trunc sign"
ACTIVATIONS = "elu hardtanh hardsigmoid hardswish softplus logsigmoid mish"
COMPARISONS = "eq ne lt le gt ge logical_and logical_or logical_xor"

ELEMENTWISE = [
    *(call(name, X * 3) for name in f"{ROUNDING} {ACTIVATIONS}".split()),
    *(call(name, X) for name in SMOOTH.split()),
    *(call(name, UNIT) for name in ("tan", "asin", "acos", "atanh")),
    *(call(name, ABOVE_ONE) for name in ("log1p", "log2", "log10", "acosh")),
    *(edge(name, ODD) for name in f"{ROUNDING} isinf isnan logical_not".split()),
    *(call(name, WHOLE) for name in ("neg", "abs", "sign", "square", "floor", "relu")),
    call("softplus", X * 50, 2.0, 15.0),
    call("glu", CUBE),
    *(call(name, X, ROW) for name in ("add", "mul", "div", "remainder", "fmod", "atan2")),
    call("sub", 1, X, alpha=3),
    call("add", WHOLE, ROW, alpha=2),
    call("mul", FLAGS, X),
    call("div", WHOLE, 4),
    call("pow", ABOVE_ONE, ROW),
    call("pow", ZEROS, 3),
    call("pow", 2, X),
    call("pow", WHOLE, np.array([0, 1, 5, 23, 3])),
    *(call(name, x, DIVISORS) for name in ("remainder", "fmod") for x in (WHOLE, HUGE)),
    *(
        call("div", x, DIVISORS, rounding_mode=mode)
        for x in (X * 9, WHOLE, HUGE)
        for mode in ("floor", "trunc")
    ),
    edge("atan2", ZEROS, -ZEROS[::-1]),
    *(call(name, ZEROS, ZEROS[0]) for name in ("minimum", "maximum")),
    *(edge(name, ODD, ODD[::-1]) for name in ("minimum", "maximum")),
    call("maximum", HUGE, DIVISORS),
    *(edge(name, ODD, WHOLE) for name in COMPARISONS.split()),
    call("gt", WHOLE, 2.5),
    *(call(f"bitwise_{name}", WHOLE, HUGE) for name in ("and", "or", "xor")),
    call("bitwise_xor", FLAGS, FLAGS[0]),
    *(call("bitwise_not", x) for x in (WHOLE, FLAGS)),
    call("where", FLAGS, WHOLE, ROW),
    call("where", FLAGS, FLAGS[::-1], True),
    call("masked_fill", X, FLAGS[0], -9.5),
    call("clamp", X, ROW, ABOVE_ONE),
    call("clamp", HUGE, -3, 2**62),
]

REDUCTIONS = [
    *(call(name, x, 1) for name in ("any", "all") for x in (FLAGS, WHOLE)),
    call("any", WHOLE),
    call("prod", ZEROS, 1, True),
    call("prod", CUBE),
    call("prod", WHOLE, 0),
    call("prod", EMPTY, 1),
    call("var", CUBE, (0, 2), correction=0, keepdim=True),
    call("std", X, 1),
    *(call("vector_norm", X, order, 1) for order in (2, 1, 3, np.inf)),
    call("logsumexp", CUBE * 100, (1, 2)),
    edge("logsumexp", TIED, 1),
    *(edge(name, x, 1) for name in ("amax", "amin", "max", "min") for x in (ODD, TIED)),
    call("amax", FLAGS, 0),
    call("max", X, 0, True),
    call("min", X, 1),
    call("argmax", WHOLE, 1, True),
    call("argmin", HUGE, 1),
    *(call("cumsum", x, dim) for x, dim in ((X, 0), (CUBE, 1), (FLAGS, 1))),
    call("cumprod", ZEROS, 1),
    call("sort", CUBE, 1),
    *(edge("sort", ODD, 1, descending) for descending in (False, True)),
    call("argsort", np.arange(80).reshape(2, 40) % 3, 1, True),
    call("topk", X, 2),
    call("topk", X, 1, 0, False),
]

INDEXING = [
    call("slice", CUBE, 2, -3, 2**63 - 1, 2),
    call("slice", CUBE, 0, 1),
    edge("slice", X, 1, 4, 2),
    call("select", CUBE, 1, -1),
    call("select", ROW, 0, 3),
    call("gather", FLAGS, 1, REPEATED),
    call("gather", X, 0, np.array([[1, 1, 0]])),
    call("index_select", X, 1, REPEATED[0]),
    call("index_select", X, 0, np.array([1, 1, 0])),
    call("index", CUBE, [None, PICKS]),
    call("index", CUBE, [np.array([[1], [0]]), None, PICKS]),
    call("index", IMAGE, [None, None, REPEATED, PICKS]),
    call("index", FLAGS, [np.array([[1], [0]]), PICKS]),
    call("one_hot", REPEATED, 5),
    call("slice_scatter", X, real(2, 2), 1, 1, -2),
    call("slice_scatter", X, real(2, 2), 1, 1, None, 3),
    call("select_scatter", X, ROW, 0, -1),
    call("scatter", X, 1, DISTINCT, real(2, 3)),
    call("scatter", FLAGS, 1, REPEATED, True),
    call("scatter_add", X, 1, REPEATED, real(2, 3)),
    call("scatter_add", X, 0, REPEATED % 2, real(2, 3)),
    *(
        call("scatter_reduce", X, 1, REPEATED, real(2, 3), reduce, include_self=counts_own)
        for reduce, counts_own in (("mean", False), ("amax", False), ("prod", True))
    ),
    call("index_add", X, 1, REPEATED[0], real(2, 3)),
    call("index_put", CUBE, [np.array([[1], [0]]), None, PICKS], real(3)),
    call("index_put", X, [None, REPEATED], real(2, 2, 3), True),
    call("index_put", X, [FLAGS], SCALAR),
    call("cat", [WHOLE, EMPTY, X], 1),
    call("pad", CUBE, (1, -2, 0, 2, 1, 0), value=0.5),
    call("pad", FLAGS, (1, 0), value=True),
    *(call("pad", IMAGE, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
    call("flip", CUBE, (0, 2)),
    call("roll", CUBE, (1, -5), (0, 2)),
    call("roll", X, 3),
    call("repeat", X, (2, 1, 3)),
    call("repeat_interleave", CUBE, 2, 1),
    call("repeat_interleave", FLAGS, 3),
    call("tril", CUBE, 1),
    call("triu", FLAGS, -1),
    call("diagonal", CUBE, 1, 1, 2),
    call("unfold", IMAGE, 2, 3, 2),
]

NETWORKS = [
    call("einsum", "bqd,bkd->bqk", CUBE, real(2, 2, 4)),
    call("einsum", "...ii,j,bj->j...", real(2, 3, 3), ROW, X),
    call("conv1d", LINE, real(2, 1, 2), real(2), padding="same", dilation=3, groups=2),
    call("conv3d", VOLUME, real(2, 1, 2, 2, 1), real(2), (2, 1, 1), (1, 0, 1), (2, 1, 1), 2),
    call("conv_transpose1d", LINE, real(2, 3, 3), real(3), 2, 1, 1),
    call("conv_transpose2d", IMAGE, real(2, 2, 2, 3), real(4), (2, 1), (0, 2), (1, 0), 2, (1, 2)),
    call("conv_transpose3d", VOLUME, real(2, 1, 2, 1, 2), None, (1, 2, 1), 0, (1, 0, 0), 1, 2),
    call("max_pool1d", LINE, 2, 2, 1, 2),
    call("max_pool2d", IMAGE, 3, 2, ceil_mode=True),
    call("max_pool3d", VOLUME, (3, 2, 2), (2, 1, 1), (1, 0, 1)),
    call("avg_pool1d", LINE, 3, 2, 1, False, False),
    call("avg_pool2d", IMAGE, 3, 2, 1, ceil_mode=True),
    call("avg_pool3d", VOLUME, 2, divisor_override=3),
    *(
        call(f"adaptive_{kind}_pool{x.ndim - 2}d", x, size)
        for kind in ("avg", "max")
        for x, size in ((LINE, 3), (IMAGE, (2, 4)), (VOLUME, (3, 1, 2)))
    ),
    call("interpolate", IMAGE, scale_factor=(2, 1.5)),
    call("interpolate", LINE, 3, mode="nearest-exact"),
    call("interpolate", IMAGE, (7, 4), mode="bilinear"),
    call("interpolate", VOLUME, (3, 5, 1), mode="trilinear", align_corners=True),
    call("interpolate", IMAGE, (8, 4), mode="bicubic"),
    call("interpolate", IMAGE, (2, 7), mode="bicubic", antialias=True),
    call("grid_sample", IMAGE, real(2, 2, 3, 2)),
    call("grid_sample", IMAGE, real(2, 2, 3, 2), "bilinear", "border", True),
    call("group_norm", real(2, 4, 3), 2, real(4), real(4, seed=1)),
    call("batch_norm", CUBE, None, None, None, None, True),
    call("lstm", real(2, 3, 3), None, recurrent_weights(4), batch_first=True),
    call(
        "lstm",
        real(2, 2, 3),
        (real(4, 2, 1), real(4, 2, 2)),
        recurrent_weights(4, 2, 2, biases=False, projection=1),
        bidirectional=True,
    ),
    call("gru", real(2, 3, 3), real(1, 2, 2), recurrent_weights(3), batch_first=True),
    call("rnn", real(2, 2, 3), None, recurrent_weights(1, 2), num_layers=2),
]

CASES = {
    f"{case.name}-{sum(earlier.name == case.name for earlier in cases[:at])}": case
    for cases in [[*ELEMENTWISE, *REDUCTIONS, *INDEXING, *NETWORKS]]
    for at, case in enumerate(cases)
}
