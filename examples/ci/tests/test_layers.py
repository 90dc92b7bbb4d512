from functools import partial

import numpy as np
import pytest
from layerkit import Block, DropPath, GeM

from polymp.testing import assert_same

random = np.random.default_rng(0)
IMAGES, TOKENS = random.random((2, 4, 6, 6)), random.standard_normal((4, 7, 16))


def test_gem():
    assert_same(GeM, IMAGES)


def test_drop_path():
    assert_same(partial(DropPath, 0.5), TOKENS)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_block(precision):
    assert_same(partial(Block, 16, heads=2), TOKENS, precision=precision)
