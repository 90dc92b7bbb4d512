"""The checksum of frozen weights, which ranks add up from their boxes."""

import numpy as np

from polymp.checkpoint import checksums, placement


def test_a_checksum_is_the_same_however_a_tensor_is_cut(monkeypatch):
    random = np.random.default_rng(0)
    for _ in range(50):
        shape = tuple(random.integers(1, 6, random.integers(0, 5)))
        values = np.asarray(random.standard_normal(shape), np.float32)
        whole = checksums.of_box([0] * len(shape), values)
        cut = int(random.integers(0, values.size + 1))
        with monkeypatch.context() as patch:
            patch.setattr(checksums, "_CHUNK", 3)
            terms = [
                checksums.of_box(at, values[(*map(slice, at, np.add(at, sizes)), ...)])
                for start, stop in ((0, cut), (cut, values.size))
                for at, sizes in placement.boxes_of_range(shape, start, stop)
            ]
        assert sum(terms) % checksums.MODULUS == whole


def test_a_checksum_tells_orders_and_signs_apart_but_not_widths():
    values = np.arange(1, 10, dtype=np.float16).reshape(3, 3)
    others = [values, values.T, values[::-1], values[:, ::-1], -values, values * 2]
    assert len({checksums.of_box([0, 0], each) for each in others}) == len(others)
    assert checksums.of_box([0, 0], values) == checksums.of_box([0, 0], np.float32(values))
    large = np.array([2**40], np.int64)
    assert checksums.of_box([0], large) != checksums.of_box([0], large + 1)
