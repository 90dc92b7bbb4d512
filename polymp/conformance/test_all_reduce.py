"""The fused all-reduce buffer."""

import numpy as np
import pytest

import polymp
from polymp import nn, ops, tensor
from polymp.conformance import reference as ref
from polymp.conformance.samples import (
    Spy,
    arrays,
    assert_close,
    assert_equal,
    framework,
    grad,
    mlp,
    mlp_batch,
    mse,
    native_sgd,
    normal,
    own_share,
)


def parameters(*sizes, dtype="float32"):
    return [nn.Parameter(tensor(np.ones(size), dtype)) for size in sizes]


def backward(*terms):
    """Gives each parameter the gradient that is paired with it."""
    sum(ops.sum(ops.astype(each, "float32") * float(value)) for each, value in terms).backward()


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("accumulation_steps", [1, 2])
@pytest.mark.parametrize("cleared_by", ["buffer", "optimizer"])
def test_all_reduce_trains_like_one_process(accumulation_steps, cleared_by):
    model = mlp()
    batches = [mlp_batch(seed) for seed in range(3)]
    _, expected = ref.train_mlp(arrays(model.state_dict()), batches, ref.sgd(), [0.1] * 3)
    optimizer = native_sgd(model.parameters(), 0.1)
    buffer = polymp.FusedAllReduceBuffer(
        model.parameters(), accumulation_steps=accumulation_steps, bucket_bytes=100
    )
    for batch in map(own_share, batches):
        for x, y in zip(*(np.split(batch[key], accumulation_steps) for key in "xy"), strict=True):
            (mse(model, {"x": tensor(x), "y": tensor(y)}) / accumulation_steps).backward()
        buffer.finish()
        optimizer.step()
        if cleared_by == "buffer":
            buffer.zero()
        elif hasattr(framework(), "optimizer"):
            optimizer.clear_grad(set_to_zero=False)
        else:
            optimizer.zero_grad(set_to_none=True)
    assert_close(arrays(model.state_dict()), expected)


@pytest.mark.ranks(1, 2)
def test_all_reduce_buckets_by_dtype_and_size():
    small, large, last, frozen = parameters(4, 100, 4, 4)
    half, other_half = parameters(4, 4, dtype="float16")
    polymp.backend().autograd.set_requires_grad(frozen, False)
    everything = [small, half, large, frozen, other_half, last, small]
    buffer = polymp.FusedAllReduceBuffer(everything, bucket_bytes=64)
    assert [(bucket.dtype, bucket.size) for bucket in buffer.buckets] == [
        ("float32", 4),
        ("float16", 8),
        ("float32", 100),
        ("float32", 4),
    ]
    mesh = polymp.current_mesh()
    backward(*((each, mesh.rank + 1) for each in everything))
    buffer.finish()
    mean = (mesh.world_size + 1) / 2
    for each, value in (small, 2 * mean), (half, mean), (large, mean):
        assert_equal(grad(each), np.full(each.shape, value))
    assert grad(frozen) is None


@pytest.mark.ranks(1, 2)
def test_all_reduce_of_no_parameters():
    buffer = polymp.FusedAllReduceBuffer([])
    buffer.finish()
    buffer.zero()
    assert not buffer.buckets


def test_all_reduce_gradients_live_in_the_bucket():
    (weight,) = parameters(3)
    buffer = polymp.FusedAllReduceBuffer([weight], accumulation_steps=2)
    backward((weight, 2))
    assert_equal(buffer.main_grad(weight), [2, 2, 2])
    buffer.zero()
    assert_equal(grad(weight), [0, 0, 0])


@pytest.mark.ranks(2)
def test_all_reduce_starts_during_the_last_backward_pass():
    first, second = parameters(2, 3)
    group, seen = Spy(polymp.current_mesh().dp_group), []
    buffer = polymp.FusedAllReduceBuffer(
        [first, second], accumulation_steps=2, bucket_bytes=1, group=group
    )
    group.calls.clear()
    for _ in range(2):
        hidden = polymp.backend().autograd.custom_gradient(
            ops.sum(first), lambda x: x * 1, lambda g: (seen.append(list(group.calls)), g)[1]
        )
        ops.sum(second * ops.tanh(ops.tanh(hidden))).backward()
    assert seen == [[], [("start_sum_", (3,))]]
    assert group.calls == [("start_sum_", (3,)), ("start_sum_", (2,))]
    buffer.finish()


@pytest.mark.ranks(2)
def test_all_reduce_with_unused_parameters():
    everything = always, on_one_rank, nowhere = parameters(2, 2, 2)
    optimizer = native_sgd(everything, 1.0, weight_decay=0.5)
    buffer = polymp.FusedAllReduceBuffer(everything, bucket_bytes=1)
    backward((always, 1), *([(on_one_rank, 2)] if polymp.current_mesh().rank == 0 else []))
    buffer.finish()
    assert_equal(grad(on_one_rank), [1, 1])
    assert grad(nowhere) is None
    optimizer.step()
    assert_equal(on_one_rank, [-0.5, -0.5])
    assert_equal(nowhere, [1, 1])
    buffer.zero()
    backward((nowhere, 3))
    buffer.finish()
    assert_equal(grad(nowhere), [3, 3])


@pytest.mark.ranks(3)
def test_all_reduce_in_any_order_of_readiness():
    everything, rank = parameters(1, 2, 3), polymp.current_mesh().rank
    buffer = polymp.FusedAllReduceBuffer(everything, bucket_bytes=1)
    for index in np.roll(range(3), rank):
        backward((everything[index], (index + 1) * rank))
    buffer.finish()
    for index, each in enumerate(everything):
        assert_close(grad(each), np.full(each.shape, index + 1))


@pytest.mark.ranks(2)
def test_all_reduce_of_large_fp16_gradients():
    (weight,) = parameters(2, dtype="float16")
    buffer = polymp.FusedAllReduceBuffer([weight])
    backward((weight, 40000))
    buffer.finish()
    assert_equal(grad(weight), [40000, 40000])


@pytest.mark.ranks(1, 2)
def test_all_reduce_main_gradient_accumulates_in_fp32():
    (weight,) = parameters(2, dtype="bfloat16")
    buffer = polymp.FusedAllReduceBuffer([weight], accumulation_steps=4, fp32_main_grad=True)
    for _ in range(2):
        for value in (256, 1, 1):  # in bf16, 256 + 1 is 256
            backward((weight, value))
        buffer.finish()
        assert ops.dtype(buffer.main_grad(weight)) == "float32"
        assert_equal(buffer.main_grad(weight), [258, 258])
        assert_equal(grad(weight), [258, 258])
        buffer.zero()


def test_all_reduce_gradients_suit_the_frameworks_own_clipping():
    everything = parameters(1, 1)
    buffer = polymp.FusedAllReduceBuffer(everything)
    backward(*zip(everything, (3, 4), strict=True))
    buffer.finish()
    assert_close(float(framework().nn.utils.clip_grad_norm_(everything, 1.0)), 5)
    assert_close([grad(each) for each in everything], [[0.6], [0.8]])


def test_all_reduce_refuses_one_backward_pass_too_many():
    (weight,) = parameters(2)
    buffer = polymp.FusedAllReduceBuffer([weight])
    backward((weight, 1))
    backward((weight, 1))
    with pytest.raises(polymp.PolympError, match="accumulation_steps"):
        buffer.finish()
    buffer.zero()
    backward((weight, 3))
    buffer.finish()
    assert_equal(grad(weight), [3, 3])
    buffer.close()
    with pytest.raises(polymp.PolympError, match="closed"):
        buffer.finish()


@pytest.mark.ranks(2)
def test_all_reduce_starts_from_the_first_ranks_weights():
    rank = polymp.current_mesh().rank
    weight = nn.Parameter([rank + 5.0])
    polymp.FusedAllReduceBuffer([weight])
    assert_equal(weight, [5])
    with pytest.raises(polymp.SetupError, match="different models"):
        polymp.FusedAllReduceBuffer(parameters(2 + rank))


@pytest.mark.ranks(2, 3)
def test_all_reduce_in_fp8_sends_a_byte_an_element_at_a_shared_scale():
    mesh, sizes = polymp.current_mesh(), {1e4: 1001, 1e-6: 199}
    everything, group = parameters(*sizes.values()), Spy(mesh.dp_group)
    buffer = polymp.FusedAllReduceBuffer(everything, fp8_reduce=True, group=group)
    ranks = np.arange(1, mesh.world_size + 1, dtype=np.float32)[:, None]
    gradients = [normal(len(ranks), size) * ranks * unit for unit, size in sizes.items()]
    group.calls.clear()
    pairs = zip(everything, gradients, strict=True)
    sum(ops.sum(each * tensor(values[mesh.rank])) for each, values in pairs).backward()
    buffer.finish()
    words = 1200 // 4
    assert group.calls[:3] == [
        ("all_reduce", (2,)),
        ("all_to_all", (words,)),
        ("all_gather", (words // mesh.world_size,)),
    ]
    for each, values in zip(everything, gradients, strict=True):
        scale = ref.Fp8Record("e4m3").scale_for(abs(values).max())
        headroom = {2: 2, 3: 4}[mesh.world_size]
        total = ref.fp8_rounded(values * scale, "e4m3").sum(0)
        expected = ref.fp8_rounded(total / headroom, "e4m3") * headroom / mesh.world_size
        assert_close(grad(each) * scale, expected, 1e-6)
        assert np.linalg.norm(grad(each) - values.mean(0)) < 0.05 * np.linalg.norm(values.mean(0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("poison", [np.inf, np.nan])
def test_all_reduce_in_fp8_keeps_an_overflow(poison):
    clean, spoiled = everything = parameters(3, 2)
    buffer = polymp.FusedAllReduceBuffer(everything, fp8_reduce=True)
    backward((clean, 2), (spoiled, poison if polymp.current_mesh().rank else 1))
    buffer.finish()
    assert_equal(grad(clean), [2, 2, 2])
    assert not np.isfinite(grad(spoiled)).any()
