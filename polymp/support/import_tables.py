"""Redirecting one loaded library's calls of a C function, on 64-bit Linux."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
from typing import Any

import numpy as np

_RTLD_DI_LINKMAP = 2
# Tags of ELF's dynamic section: its names, its symbols, and each table of imports with its size.
_STRTAB, _SYMTAB, _RELOCATIONS = 5, 6, {23: 2, 7: 8}
_SYMBOL_BYTES = 24
_RELOCATION = np.dtype([("offset", "u8"), ("kind", "u4"), ("symbol", "u4"), ("addend", "i8")])

libc = ctypes.CDLL(None, use_errno=True)


def redirect(library: str, function: str, replacement: Any) -> bool:
    """Make a library call a ctypes callback in place of a function. False if it never calls that.

    Other libraries keep the original. The caller must keep the callback alive.
    """
    handle = ctypes.c_void_p(ctypes.CDLL(library, os.RTLD_NOLOAD | os.RTLD_LAZY)._handle)
    link_map = ctypes.POINTER(ctypes.c_uint64)()
    if libc.dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        return False
    base, dynamic = link_map[0], ctypes.cast(link_map[2], ctypes.POINTER(ctypes.c_uint64))
    pairs = ((dynamic[n], dynamic[n + 1]) for n in itertools.count(step=2))
    tags = dict(itertools.takewhile(lambda pair: pair[0], pairs))

    def is_wanted(symbol: int) -> bool:
        name = ctypes.c_uint32.from_address(tags[_SYMTAB] + symbol * _SYMBOL_BYTES).value
        return ctypes.string_at(tags[_STRTAB] + name) == function.encode()

    tables = [
        ctypes.string_at(tags[at], tags[size]) for at, size in _RELOCATIONS.items() if at in tags
    ]
    imports = np.frombuffer(b"".join(tables), _RELOCATION)
    wanted = list(filter(is_wanted, np.unique(imports["symbol"]).tolist()))
    slots = [
        base + offset for offset in imports["offset"][np.isin(imports["symbol"], wanted)].tolist()
    ]
    for slot in slots:
        page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE)
        if libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
            return False
        ctypes.c_void_p.from_address(slot).value = ctypes.cast(replacement, ctypes.c_void_p).value
    return bool(slots)
