"""Filling a large array from one NumPy generator in threads, with the values of a single call.

A PCG64 generator can jump ahead, and NumPy releases the GIL while it draws. Each thread therefore
draws a chunk of the generator's stream, and the result does not depend on the number of threads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from polymp.distributed import environment
from polymp.interfaces.types import Array

_CHUNK = 2**19  # even, because one step of PCG64 gives two 32-bit words
_MATCHED_VALUES = 8  # this many float32 values in a row do not recur by chance


def fill_uniform(out: Array, generator: np.random.Generator, width: float) -> None:
    """Fill a flat float32 array with `(generator.random(len(out), float32) - 0.5) * width`.

    The generator must be unused. Each value takes exactly one 32-bit word of its stream.
    """

    def fill_chunk(start: int) -> None:
        chunk = out[start : start + _CHUNK]
        _skipping(generator, start).random(dtype=np.float32, out=chunk)
        chunk -= 0.5
        chunk *= width

    starts = range(0, len(out), _CHUNK)
    if (threads := _thread_count(len(out))) == 1:
        for start in starts:
            fill_chunk(start)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill_chunk, starts))


def fill_normal(out: Array, generator: np.random.Generator, std: float) -> None:
    """Fill a flat float32 array with `generator.standard_normal(len(out), float32) * std`.

    The generator must be unused.
    """
    if (threads := _thread_count(len(out))) == 1:
        generator.standard_normal(dtype=np.float32, out=out)
        out *= std
        return

    def store(values: Array, start: int) -> None:
        target = out[start : start + len(values)]
        np.multiply(values[: len(target)], std, out=target)

    filled = 0
    with ThreadPoolExecutor(threads) as pool:
        rounds = _normal_rounds(generator, pool, threads)
        while filled < len(out):
            pieces = next(rounds)
            *starts, filled = itertools.accumulate(map(len, pieces), initial=filled)
            list(pool.map(store, pieces, starts))


def _normal_rounds(
    generator: np.random.Generator, pool: Executor, threads: int
) -> Iterator[list[Array]]:
    """Yield the generator's normal values in order, as one piece for each thread at a time.

    NumPy's ziggurat sampler sometimes rejects a word, so the word at which the n-th value starts
    is unknown. But a sampler that starts at any word falls into step with the true sequence within
    a few values. A chunk takes about 2% more words than it has values, so it overlaps the next
    one, which is joined on where it repeats this chunk's last values.

    Each round overwrites the pieces of the one before.
    """
    chunks = list(np.empty((threads, _CHUNK), np.float32))

    def draw(chunk: Array, start: int) -> np.random.Generator:
        sampler = _skipping(generator, start)
        sampler.standard_normal(dtype=np.float32, out=chunk)
        return sampler

    in_step, last_values = generator, None
    for first in itertools.count(0, threads * _CHUNK):
        samplers = pool.map(draw, chunks, itertools.count(first, _CHUNK))
        pieces = []
        for chunk, sampler in zip(chunks, samplers, strict=True):
            start = 0 if last_values is None else _index_after(last_values, chunk)
            if start is None:  # no overlap: go on from where the previous chunk ended
                in_step.standard_normal(dtype=np.float32, out=chunk)
            else:
                in_step = sampler
            pieces.append(chunk[start:])
            last_values = chunk[-_MATCHED_VALUES:].copy()
        yield pieces


def _index_after(wanted: Array, values: Array) -> int | None:
    """The index that follows the first occurrence of `wanted` in `values`, if there is one."""
    for start in np.flatnonzero(values == wanted[0]):
        if np.array_equal(values[start : start + len(wanted)], wanted):
            return int(start) + len(wanted)
    return None


def _skipping(generator: np.random.Generator, words: int) -> np.random.Generator:
    """A copy of the generator that has skipped an even number of 32-bit words."""
    bits = np.random.PCG64(0)
    bits.state = generator.bit_generator.state  # type: ignore[assignment]
    return np.random.Generator(bits.advance(words // 2))


def _thread_count(size: int) -> int:
    """This rank's share of the machine's cores, but at most one thread for each whole chunk."""
    if (chunks := size // _CHUNK) < 2:
        return 1
    return min(max(environment.usable_cores() // environment.local_world_size(), 1), chunks)
