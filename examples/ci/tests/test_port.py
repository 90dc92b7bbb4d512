"""A head that is written by hand for each framework. Each builder imports only its own."""

import numpy as np

from polymp.testing import assert_same


def torch_head():
    from torch import nn

    return nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 2))


def paddle_head():
    from paddle import nn

    return nn.Sequential(
        ("hidden", nn.Linear(8, 6)),
        ("norm", nn.BatchNorm1D(6, momentum=0.9)),
        ("drop", nn.Dropout(0.2)),
        ("out", nn.Linear(6, 2)),
    )


def test_head():
    x = np.random.default_rng(0).standard_normal((16, 8))
    assert_same({"torch": torch_head, "paddle": paddle_head}, x)
