"""The keyed generator's numbers."""

import itertools

import numpy as np
import pytest

from polymp.numerics import keyed

SIZE = 2**15


def numbers(seed, step, row, call):
    """As keyed dropout draws one row."""
    key = keyed.key(seed, step, 1, row) + keyed.key(SIZE, call)
    return keyed.noise(key, np.arange(SIZE), np.floor)


@pytest.fixture(scope="module")
def rows():
    return np.array([numbers(*each) for each in itertools.product(range(2), *[range(3)] * 3)])


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_masks_have_their_rate(rows, rate):
    deviation = (rate * (1 - rate) / SIZE) ** 0.5
    assert abs((rows < rate).mean(1) - rate).max() < 4.5 * deviation
    assert abs((rows < rate).mean() - rate) < 4 * deviation / len(rows) ** 0.5


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_are_uncorrelated_between_seeds_steps_rows_and_calls(rows, rate):
    correlations = np.corrcoef(rows < rate)[np.triu_indices(len(rows), 1)] * SIZE**0.5
    assert abs(correlations).max() < 4.5
    assert correlations.std() == pytest.approx(1, abs=0.08)


def test_no_row_is_a_shifted_copy_of_itself_or_of_another(rows):
    spectra = np.fft.rfft((rows[:4] - 0.5) * 12**0.5)
    by_shift = np.fft.irfft(spectra[:, None] * spectra.conj()) / SIZE**0.5
    by_shift[range(4), range(4), 0] = 0
    assert abs(by_shift).max() < 6.5


@pytest.mark.parametrize("distance", [1, 89, 64])  # the Weyl sequence nearly repeats after 89
def test_groups_of_four_places_are_independent(rows, distance):
    whole = SIZE // (4 * distance) * 4 * distance
    digits = (rows[:, :whole] * 8).astype(int).reshape(-1, 4, distance)
    counts = np.bincount((digits * 8 ** np.arange(4)[:, None]).sum(1).ravel())
    chi_square = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert abs(chi_square - 4095) < 4.5 * (2 * 4095) ** 0.5


def test_the_numbers_that_traces_and_checkpoints_rely_on_never_change():
    assert keyed.uniform([3], 7, 1).tolist() == [
        0.850341796875,
        0.7917058519578859,
        0.526007617243522,
    ]
