"""OneFlow's operators that have no public function."""

from __future__ import annotations

import oneflow as flow


def index_select(x: flow.Tensor, dim: int, index: flow.Tensor) -> flow.Tensor:
    """Pick whole entries, with no need to repeat the indices for each element as `gather` has."""
    return flow._C.gather(x, index, axis=dim)
