"""Weights that have a shape but no values yet.

A placeholder is an ordinary CPU tensor over memory that nothing has touched, for which the
operating system has therefore set no page aside. Any read or write does touch a page, so it can be
noticed afterwards, in every framework.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import weakref
from collections.abc import Callable

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array, Shape, Tensor
from polymp.registry import backend

ADVICE = (
    "It was made under deferred_weights(), and has no values until a Trainer fills it. Use the "
    "trainer's methods, or polymp.load_weights to choose other values."
)

_by_address: weakref.WeakValueDictionary[int, Placeholder] = weakref.WeakValueDictionary()


class Placeholder(mmap.mmap):
    """The untouched memory of one weight, which lives as long as any tensor over it."""

    make: Callable[[], Array]
    """Returns the weight's values, or under tensor parallel this rank's part of them."""
    random_states: list[Array]
    """The bytes of each generator state that `make` draws from, which may differ between ranks."""
    stored_as: str | None = None
    """The half dtype that a file has the values in, which a frozen weight keeps."""
    address: int

    @staticmethod
    def reserve(size: int, make: Callable[[], Array]) -> Placeholder:
        """Reserve `size` bytes."""
        self = Placeholder(-1, size, mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # or a neighbour's huge page could reach into it
            self.madvise(mmap.MADV_NOHUGEPAGE)
        self.make, self.random_states = make, []
        self.address = np.frombuffer(self, np.uint8).ctypes.data
        _by_address[self.address] = self
        return self

    def forget(self) -> None:
        """Let this be ordinary memory from now on."""
        _by_address.pop(self.address, None)
        del self.make

    def is_touched(self) -> bool:
        return _can_tell() and _has_pages(self)


def float32(shape: Shape, make: Callable[[], Array]) -> Tensor:
    """Return a placeholder for the values that `make` will give."""
    tensors, memory = backend().tensors, Placeholder.reserve(4 * math.prod(shape), make)
    return tensors.view(tensors.over_host(np.frombuffer(memory, np.float32)), 0, shape)


def at(address: int) -> Placeholder | None:
    return _by_address.get(address)


def of(tensor: Tensor) -> Placeholder | None:
    """Return the placeholder whose memory the tensor begins at, if there is one."""
    if not _by_address:
        return None
    tensors = backend().tensors
    try:
        is_plain = tensors.is_dense(tensor) and tensors.is_contiguous(tensor)
        memory = tensors.host_view(tensor) if is_plain else None
    except (RuntimeError, TypeError):  # a tensor with no memory of its own, or of an unusual dtype
        return None
    return None if memory is None else at(memory.ctypes.data)


def check_filled(tensor: Tensor, name: str = "This weight") -> None:
    if of(tensor) is not None:
        raise SetupError(f"{name} cannot be used yet. {ADVICE}")


def _has_pages(memory: mmap.mmap) -> bool:
    flags = np.zeros(-(-len(memory) // mmap.PAGESIZE), np.uint8)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    arguments = address, len(memory), flags.ctypes.data
    return not _c_library().mincore(*map(ctypes.c_void_p, arguments)) and bool((flags & 1).any())


@functools.cache
def _can_tell() -> bool:
    """Some sandboxes report every page as present."""
    return not _has_pages(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE))


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)
