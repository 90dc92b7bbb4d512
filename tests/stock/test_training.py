"""Models that other libraries define, against PyTorch's own training."""

import pytest
from torch_zoo import ZOO

pytestmark = pytest.mark.parametrize("name", ZOO.builders)


def test_alone(name):
    ZOO.follows_its_plain_loop(name)


@pytest.mark.parametrize("emulate", [False, True], ids=["native", "emulated"])
def test_in_bf16(name, emulate):
    ZOO.trains_in_bf16(name, emulate)


def test_at_two_ranks_under_zero_3_with_recomputation(name, on_two_ranks):
    on_two_ranks("torch_zoo", "follows_its_plain_loop", name=name, sharded=True)
