"""Drawing initial weights in threads, against one plain call of NumPy's generator."""

import threading

import numpy as np
import pytest

from polymp.distributed import environment
from polymp.nn import drawing

CHUNK = drawing._CHUNK


@pytest.fixture
def use_cores(monkeypatch):
    return lambda count: monkeypatch.setattr(environment, "usable_cores", lambda: count)


def assert_same_bits(fill, size, seed):
    found, plain = np.full(size, np.nan, np.float32), np.random.default_rng(seed)
    fill(found, np.random.default_rng(seed), 0.02)
    if fill is drawing.fill_uniform:
        expected = (plain.random(size, np.float32) - 0.5) * 0.02
    else:
        expected = plain.standard_normal(size, np.float32) * 0.02
    assert found.tobytes() == expected.tobytes()


each_fill = pytest.mark.parametrize("fill", [drawing.fill_uniform, drawing.fill_normal])


@each_fill
@pytest.mark.parametrize("cores", [1, 2, 3, 16])
def test_the_values_do_not_depend_on_the_threads(fill, cores, use_cores):
    use_cores(cores)
    for seed, size in enumerate([1, 7, CHUNK + 1, 2 * CHUNK, 5 * CHUNK + 12345]):
        assert_same_bits(fill, size, seed)


@each_fill
@pytest.mark.parametrize("chunk", [16, 400, 4096])
def test_the_values_survive_many_joins(fill, chunk, use_cores, monkeypatch):
    """Chunks of 16 normal values overlap too little to be joined, and those of 400 often do."""
    monkeypatch.setattr(drawing, "_CHUNK", chunk)
    for seed in range(20):
        use_cores(2 + seed % 4)
        assert_same_bits(fill, 30 * chunk + seed, seed)


def test_normal_chunks_overlap_so_that_none_is_drawn_twice(use_cores, monkeypatch):
    joins, index_after = [], drawing._index_after

    def noting(wanted, values):
        joins.append(index_after(wanted, values))
        return joins[-1]

    monkeypatch.setattr(drawing, "_index_after", noting)
    use_cores(3)
    assert_same_bits(drawing.fill_normal, 5 * CHUNK, seed=0)
    assert len(joins) == 5
    assert all(0 < start < CHUNK // 20 for start in joins)


@each_fill
@pytest.mark.parametrize(("ranks_here", "threads"), [(1, 4), (2, 2)])
def test_a_rank_draws_on_its_share_of_the_cores(fill, ranks_here, threads, use_cores, monkeypatch):
    together, seen, skipping = threading.Barrier(threads), set(), drawing._skipping

    def meeting(generator, words):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            together.wait(timeout=60)
        return skipping(generator, words)

    monkeypatch.setattr(drawing, "_skipping", meeting)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks_here))
    use_cores(4)
    assert_same_bits(fill, 4 * CHUNK, seed=0)
    assert len(seen) == threads
