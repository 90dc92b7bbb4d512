"""The weights that a seed gives, bit for bit, against plain NumPy."""

import math

import numpy as np
import pytest

import polymp
from polymp import nn, ops, to_numpy
from polymp.conformance.samples import assert_equal

SEED = 11


def generator(number):
    """Of the n-th random tensor since `polymp.init`, counted from 1."""
    return np.random.default_rng([SEED, 0, number])


def uniform(number, shape, fan_in):
    return (generator(number).random(shape, np.float32) - 0.5) * (2 / math.sqrt(fan_in))


def normal(number, shape, std):
    return generator(number).standard_normal(shape, np.float32) * std


# The largest is drawn in threads, given two cores.
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (7, 3), (1201, 1001)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_layer_initial_weights_are_numpys(rows, width, dtype):
    polymp.init(seed=SEED)
    linear = nn.Linear(np.int64(width), rows, dtype=dtype)
    table = nn.Embedding(rows + 1, width, padding_idx=-1, init_std=0.02, dtype=dtype)
    convolution = nn.Conv2d(3, 5, (3, 1), bias=False, dtype=dtype)
    expected_table = normal(3, (rows + 1, width), 0.02)
    expected_table[-1] = 0
    for parameter, expected in (
        (linear.weight, uniform(1, (rows, width), width)),
        (linear.bias, uniform(2, rows, width)),
        (table.weight, expected_table),
        (convolution.weight, uniform(4, (5, 3, 3, 1), 9)),
    ):
        assert ops.dtype(parameter) == dtype
        assert_equal(to_numpy(parameter), expected.astype(dtype))


@pytest.mark.ranks(1, 2)
def test_layer_initial_shards_are_cut_from_the_whole_weight(ranks):
    rank = polymp.init(seed=SEED, tp=ranks).tp_rank
    column = nn.ColumnParallelLinear(1001, 1202)
    row = nn.RowParallelLinear(1202, 1001, bias=False)
    table = nn.VocabParallelEmbedding(1201, 1001, init_std=0.02)
    padded_table = np.pad(normal(4, (1201, 1001), 0.02), [(0, -1201 % ranks), (0, 0)])
    for shard, whole, dim in (
        (column.weight, uniform(1, (1202, 1001), 1001), 0),
        (column.bias, uniform(2, 1202, 1001), 0),
        (row.weight, uniform(3, (1001, 1202), 1202), 1),
        (table.weight, padded_table, 0),
    ):
        assert_equal(to_numpy(shard), np.split(whole, ranks, dim)[rank])
