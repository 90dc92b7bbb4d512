"""The fused all-reduce buffer, with parameters that change or are not plain."""

import numpy as np
import pytest

import polymp
from polymp import nn, ops, tensor
from polymp.conformance.samples import (
    assert_close,
    assert_equal,
    checkpointed,
    framework,
    freeze,
    grad,
    module,
)


def own_input():
    """1 and 3 on two ranks; on one, their mean."""
    mesh = polymp.current_mesh()
    return tensor([2.0 if mesh.world_size == 1 else 1.0 + 2 * mesh.rank])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("changed_before_zero", [False, True])
def test_all_reduce_follows_unfreezing_and_freezing(changed_before_zero):
    first, second, unused = everything = [nn.Parameter([1.0]) for _ in range(3)]
    freeze(first, unused)
    buffer = polymp.FusedAllReduceBuffer(everything)
    for frozen in [first, unused], [], [], [second], []:
        if not changed_before_zero:
            buffer.zero()
        freeze(*everything, frozen=False)
        freeze(*frozen)
        if changed_before_zero:
            buffer.zero()
        ops.sum(own_input() * first * second).backward()
        buffer.finish()
        assert grad(unused) is None
        for weight in first, second:
            if any(weight is each for each in frozen):
                assert grad(weight) is None
            else:
                assert_equal(grad(weight), [2])
                assert_equal(buffer.main_grad(weight), [2])


@pytest.mark.ranks(2)
def test_all_reduce_follows_a_replaced_layer():
    def layer(value):
        return module(lambda self, x: x * self.weight, weight=[value])

    model = module(lambda self, x: self.last(self.first(x)), first=layer(1.0), last=layer(1.0))
    buffer = polymp.FusedAllReduceBuffer(model)
    model.last = layer(1.0 + polymp.current_mesh().rank)
    for _ in range(2):
        buffer.zero()
        ops.sum(model(own_input())).backward()
        buffer.finish()
        assert_equal(model.last.weight, [1])
        assert_equal(grad(model.last.weight), [2])
    assert_equal(buffer.main_grad(model.last.weight), [2])
    assert_equal(grad(model.first.weight), [2])
    if polymp.current_mesh().rank:
        model.first = layer(1.0)
    with pytest.raises(polymp.SetupError, match="new parameters"):
        buffer.finish()


@pytest.mark.ranks(2)
def test_all_reduce_refuses_ranks_that_unfreeze_differently():
    everything = [nn.Parameter([1.0]) for _ in range(2)]
    freeze(everything[0])
    buffer = polymp.FusedAllReduceBuffer(everything)
    freeze(everything[0], frozen=polymp.current_mesh().rank == 1)
    ops.sum(everything[0] * everything[1]).backward()
    with pytest.raises(polymp.SetupError, match="frozen flags differ"):
        buffer.finish()


@pytest.mark.ranks(2)
def test_all_reduce_follows_a_parameter_with_new_storage():
    weight, other = everything = [nn.Parameter([1.0]) for _ in range(2)]
    buffer = polymp.FusedAllReduceBuffer(everything)
    for size in 1, 3, 3, 2:
        polymp.backend().tensors.set_storage_(weight, ops.ones([size]))
        ops.sum(own_input() * weight * other).backward()
        buffer.finish()
        assert_equal(grad(weight), [2] * size)
        assert_equal(grad(other), [2 * size])
        buffer.zero()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("passes", [1, 2])
def test_all_reduce_with_one_block_twice_under_reentrant_checkpointing(passes):
    weight = nn.Parameter([3.0])
    buffer = polymp.FusedAllReduceBuffer([weight], accumulation_steps=passes)
    for _ in range(2):
        for _ in range(passes):
            x = own_input()
            freeze(x, frozen=False)
            for _ in range(2):
                x = checkpointed(lambda x: x * weight, x)
            ops.sum(x).backward()
        buffer.finish()
        assert_close(grad(weight), [passes * 2 * 3 * 2])
        buffer.zero()


@pytest.mark.ranks(1, 2)
def test_all_reduce_leaves_out_an_empty_parameter_and_refuses_a_complex_one():
    marker, weight = nn.Parameter(np.zeros(0, np.float32)), nn.Parameter([1.0])
    buffer = polymp.FusedAllReduceBuffer([marker, weight])
    ops.sum(own_input() * weight).backward()
    buffer.finish()
    assert_equal(grad(weight), [2])
    if hasattr(framework(), "complex"):  # OneFlow has no such dtype
        values = framework().complex(ops.ones([1]), ops.ones([1]))
        with pytest.raises(polymp.SetupError, match=r"complex64, but .* dense, real"):
            polymp.FusedAllReduceBuffer([polymp.backend().tensors.parameter(values)])
