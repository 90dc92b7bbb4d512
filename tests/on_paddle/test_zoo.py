"""Models that Paddle ships, against Paddle's own training."""

import pytest
from paddle_zoo import ZOO

pytestmark = pytest.mark.parametrize("name", ZOO.builders)


def test_alone(name):
    ZOO.follows_its_plain_loop(name)


def test_in_bf16(name):
    ZOO.trains_in_bf16(name)


def test_at_two_ranks_under_zero_3_with_recomputation(name, on_two_ranks):
    on_two_ranks("paddle_zoo", "follows_its_plain_loop", name=name, sharded=True)
