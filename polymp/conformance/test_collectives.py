"""The collectives, for every dtype."""

import functools
import sys

import numpy as np
import pytest

import polymp
from polymp import ops, tensor
from polymp.conformance.samples import assert_close, assert_equal, framework
from polymp.distributed.group import Group
from polymp.distributed.messages import all_gather_json
from polymp.distributed.shared_memory.transport import chosen_transport
from polymp.interfaces.types import DTYPES

pytestmark = pytest.mark.ranks(1, 2, 3)


@functools.cache
def over_the_frameworks_transport():
    """On one host, shared memory would leave that untested."""
    mesh = polymp.current_mesh()
    ranks = tuple(range(mesh.world_size))
    transport = polymp.backend().runtime.connect([ranks]) if len(ranks) > 1 else None
    return Group(ranks, mesh.rank, transport, mesh.device)


@pytest.fixture(params=["chosen", "native"])
def transport(request):
    return request.param


def world(transport):
    return (
        over_the_frameworks_transport()
        if transport == "native"
        else polymp.current_mesh().world_group
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_collectives_of_strided_tensors(dtype, transport):
    group = world(transport)
    everyone = np.random.default_rng(0).integers(
        0, 2 if dtype == "bool" else 40, (group.size, 6, 2)
    )
    if not hasattr(framework(), dtype):  # OneFlow has no int16
        with pytest.raises(polymp.SetupError, match=dtype):
            tensor(everyone, dtype)
        return
    own = ops.transpose(tensor(everyone[group.rank].T, dtype), 0, 1)
    total = everyone.max(0) if dtype == "bool" else everyone.sum(0)
    for result, expected in (
        (group.all_reduce(own), total),
        (group.all_reduce(own, "max"), everyone.max(0)),
        (group.all_reduce(own, "min"), everyone.min(0)),
        (group.all_gather(own), np.vstack(everyone)),
        (group.all_gather(own, -1), np.hstack(everyone)),
        (group.reduce_scatter(own), np.split(total, group.size)[group.rank]),
        (group.all_to_all(own), np.vstack(np.split(everyone, group.size, 1)[group.rank])),
        (group.broadcast(own, group.size - 1), everyone[-1]),
        (own, everyone[group.rank]),
    ):
        assert ops.dtype(result) == dtype
        assert_equal(polymp.to_numpy(result).astype(np.float64), expected)


def test_collectives_keep_large_integers_exact():
    group = polymp.current_mesh().world_group
    own = tensor([2**60 + group.rank, -(2**63)])
    assert polymp.to_numpy(group.all_reduce(own, "min")).tolist() == [2**60, -(2**63)]
    assert polymp.to_numpy(group.all_reduce(own, "max"))[0] == 2**60 + group.size - 1
    assert polymp.to_numpy(group.all_reduce(tensor([2**60 + 1])))[0] == (2**60 + 1) * group.size


def test_collectives_average_fp16_without_overflow():
    group = polymp.current_mesh().world_group
    assert_equal(group.all_reduce(tensor([40000.0], "float16"), "mean"), [40000])
    with pytest.raises(polymp.SetupError, match="floating"):
        group.all_reduce(tensor([1]), "mean")


def test_collectives_keep_a_nan_from_any_rank(transport):
    group = world(transport)
    own = tensor([np.nan if index == group.rank else 1.0 for index in range(group.size + 1)])
    for op in ("max", "min", "mean"):
        assert_close(group.all_reduce(own, op), [np.nan] * group.size + [1])


def test_collectives_of_scalars_and_empty_tensors():
    group = polymp.current_mesh().world_group
    assert_equal(group.all_reduce(tensor(2.0)), 2 * group.size)
    assert_equal(group.all_gather(tensor(group.rank)), np.arange(group.size))
    assert_equal(group.all_reduce(tensor(np.zeros((0, 2)))), np.zeros((0, 2)))
    group.barrier()


def test_collectives_exchange_messages_of_any_length():
    group = polymp.current_mesh().world_group
    messages = [{"text": "é" * 300 * rank} for rank in range(group.size)]
    assert all_gather_json(messages[group.rank], group) == messages


@pytest.mark.ranks(4)
def test_collectives_stay_within_their_groups():
    for layout, axis in ({"tp": 2}, "tp_group"), ({"pp": 2}, "pp_group"):
        mesh = polymp.init(**layout)
        neighbours = [mesh.rank // 2 * 2, mesh.rank // 2 * 2 + 1]
        across = [mesh.rank % 2, mesh.rank % 2 + 2]
        own, data = (neighbours, across) if "tp" in layout else (across, neighbours)
        assert_equal(getattr(mesh, axis).all_gather(tensor([mesh.rank])), own)
        assert_equal(mesh.dp_group.all_reduce(tensor([mesh.rank])), [sum(data)])
        assert_equal(mesh.dp_group.broadcast(tensor([mesh.rank]), 1), [data[1]])


def test_collectives_use_shared_memory_where_they_can():
    mesh = polymp.current_mesh()
    has_views = polymp.backend().tensors.host_view(tensor([1.0])) is not None
    can_share = has_views and sys.platform == "linux" and chosen_transport() == "shared"
    expected = None if mesh.world_size == 1 else "shared" if can_share else "native"
    assert mesh.world_group.transport == expected


@pytest.mark.parametrize("length", [1, 2, 2**20 + 3 * 2**19 + 1])
def test_collectives_of_any_length(length, transport):
    """From fewer elements than ranks, to several windows of shared memory."""
    group, tensors = world(transport), polymp.backend().tensors
    everyone = np.arange(length, dtype=np.float32) + np.arange(group.size, dtype="f")[:, None]
    own, total = tensor(everyone[group.rank]), everyone.sum(0)
    assert_equal(group.all_gather(own), everyone.reshape(-1))
    assert_equal(group.broadcast(own, group.size - 1), everyone[-1])
    for scatter in False, True:
        _, bucket = group.allocate([3, length])
        tensors.copy_(bucket, own)
        flats = bucket, tensors.clone(own)
        for wait in [group.start_sum_(each, scatter=scatter) for each in flats]:
            wait()
        share = -(-length // group.size)
        part = slice(group.rank * share, (group.rank + 1) * share) if scatter else slice(None)
        for flat in flats:
            assert_equal(polymp.to_numpy(flat)[part], total[part])
    runs = [[tensors.clone(own) for _ in range(rank)] for rank in range(group.size)]
    group.all_gather_shards_(runs)
    for rank, held in enumerate(runs):
        for run in held:
            assert_equal(run, everyone[rank])
    if group.size > 1 and group.rank == 0:
        assert_equal(group.receive([length], "float32", 1), everyone[1])
    elif group.rank == 1:
        group.send(own, 0)
