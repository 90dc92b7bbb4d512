"""Models that nobody here wrote train as they do in a plain OneFlow loop."""

import oneflow_stock
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:ReLU6 module")


def models(*quick):
    """Every model, of which only the `quick` ones are in the default run."""
    names = oneflow_stock.MODELS
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("name", cases)


@models("vit", "mobilenet_v2", "lstm")
def test_a_stock_model_follows_its_plain_loop(name):
    oneflow_stock.follows_its_plain_loop(name)


@models("mlp_mixer")
def test_a_stock_model_trains_in_bf16(name):
    oneflow_stock.trains_in_bf16(name)


@models("conv_mixer")
def test_a_stock_model_follows_its_plain_loop_under_zero_3(on_two_ranks, name):
    on_two_ranks("oneflow_stock", "follows_its_plain_loop", name=name)


@models("conv_mixer")
def test_a_stock_model_trains_in_bf16_under_zero_3(on_two_ranks, name):
    on_two_ranks("oneflow_stock", "trains_in_bf16", name=name)
