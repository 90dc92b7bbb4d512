"""Matrix products and embeddings.

A `PrecisionWrapper` or `Trainer` runs these, attention and the convolutions in half precision:
their operands and results are rounded to it. Outside one, they compute in their inputs' dtype.
"""

from __future__ import annotations

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import downcast, product
from polymp.ops import tensors
from polymp.ops._checks import shape_of
from polymp.ops._indices import checked_indices
from polymp.registry import backend


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """Return the matrix product `x @ y`, in the precision in force.

    Args:
        x: A tensor of shape `[..., rows, inner]`.
        y: A tensor of shape `[..., inner, columns]`. The leading dimensions broadcast.

    Example:
        >>> polymp.to_numpy(ops.matmul(ops.ones([1, 3]), ops.ones([3, 2]))).tolist()
        [[3.0, 3.0]]
    """
    if y.ndim == 1 and x.ndim > 2:  # OneFlow would abort
        return tensors.squeeze(matmul(x, tensors.unsqueeze(y, 1)), -1)
    return product(backend().kernels.matmul, x, y)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, in the precision in force.

    Args:
        x: The input, of shape `[..., in]`.
        weight: The weight, of shape `[out, in]` on every backend.
        bias: A bias of shape `[out]`, or None.

    Raises:
        SetupError: The input's last dimension is not the weight's `in`.

    Example:
        >>> weight = polymp.tensor([[1.0, 0.0], [1.0, 1.0]])
        >>> polymp.to_numpy(ops.linear(polymp.tensor([[2.0, 3.0]]), weight)).tolist()
        [[2.0, 5.0]]
    """
    check_linear(x, weight)
    return product(backend().kernels.linear, x, weight, bias)


def check_linear(x: Tensor, weight: Tensor) -> None:
    if shape_of(x)[-1:] != shape_of(weight)[1:]:
        raise SetupError(
            f"linear got an input of shape {shape_of(x)}, but its weight {shape_of(weight)} "
            f"needs {weight.shape[-1]} features."
        )


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """Look up the row of `weight` for each id.

    Args:
        ids: Integers of any shape, each from 0 to the number of rows less one.
        weight: The table, of shape `[rows, width]`.
        padding_idx: A row that gets no gradient. Its values are returned like any other's.

    Raises:
        SetupError: The ids are not integers, or one lies outside the table.

    Example:
        >>> table = polymp.tensor([[0.0, 1.0], [2.0, 3.0]])
        >>> polymp.to_numpy(ops.embedding(polymp.tensor([1, 0]), table)).tolist()
        [[2.0, 3.0], [0.0, 1.0]]
    """
    ids = checked_ids(ids, weight.shape[0])
    rows = backend().kernels.embedding(ids, weight)
    if padding_idx is not None:
        rows = without_gradient_at(rows, ids == padding_idx % weight.shape[0])
    return downcast(rows)


def checked_ids(ids: Tensor, count: int) -> Tensor:
    """Return an embedding's ids as int64, and refuse those outside a table of `count` rows."""
    if "int" not in tensors.dtype(ids):
        raise SetupError(f"embedding needs integer ids, but got {tensors.dtype(ids)}.")
    return checked_indices("An embedding's id", tensors.astype(ids, "int64"), count)


def without_gradient_at(rows: Tensor, is_padding: Tensor) -> Tensor:
    """Return `rows` with the same values, and no gradient where `is_padding` is true."""
    frozen = tensors.astype(tensors.unsqueeze(is_padding, -1), tensors.dtype(rows))
    return rows * (1 - frozen) + tensors.detach(rows) * frozen
