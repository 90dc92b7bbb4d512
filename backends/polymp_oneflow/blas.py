"""Getting AVX2 products from the OpenBLAS inside OneFlow.

That copy takes any CPU newer than itself for a very old one, and multiplies at half the speed. Its
AVX2 kernel leaves the vector registers' upper halves in use, which makes each later `exp` twenty
times as slow on a recent Xeon. So only AMD's CPUs get it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from polymp.support.cpu import cpu_flags

_VARIABLE = "OPENBLAS_CORETYPE"


@contextlib.contextmanager
def choosing_fast_blas() -> Iterator[None]:
    """Enclose OneFlow's import. Child processes' NumPy has an OpenBLAS that chooses better."""
    with contextlib.ExitStack() as undo:
        if _VARIABLE not in os.environ and {"AuthenticAMD", "avx2", "fma"} <= cpu_flags():
            os.environ[_VARIABLE] = "HASWELL"
            undo.callback(os.environ.pop, _VARIABLE)
        yield
