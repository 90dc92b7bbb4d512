"""Einstein summation, as a chain of matrix products."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native.arrays import is_floating
from polymp.ops import reductions, tensors
from polymp.ops._checks import shape_of
from polymp.ops.arithmetic import mul
from polymp.ops.arranging import diagonal
from polymp.ops.products import matmul

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Factor(NamedTuple):
    values: Tensor
    labels: str
    """One character for each dimension. Those of an ellipsis are digits, counted from its end."""


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Multiply tensors and sum over the labels that the result lacks, as `torch.einsum` does.

    The operands are multiplied from left to right, in the precision in force.

    Raises:
        SetupError: The equation is malformed, or does not fit the shapes.

    Example:
        >>> tuple(ops.einsum("bqd,bkd->bqk", ops.ones([2, 3, 8]), ops.ones([2, 5, 8])).shape)
        (2, 3, 5)
    """
    terms, output, sizes = _parse(equation, operands)
    result, *others = (_distinct(*each, sizes) for each in zip(operands, terms, strict=True))
    for at, factor in enumerate(others):
        needed = output + "".join(later.labels for later in others[at + 1 :])
        result = _product(result, factor, needed, sizes)
    return _ordered(_summed(result, output), output)


def _parse(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str, dict[str, int]]:
    """Return the labels of each operand and of the result, and each label's size."""
    misfit = SetupError(
        f"The equation {equation!r} does not fit the shapes {[shape_of(x) for x in operands]}."
    )
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, sizes = left.split(","), dict[str, int]()
    if len(terms) != len(operands) or not all(map(_TERM.fullmatch, [*terms, right])):
        raise misfit
    for at, x in enumerate(operands):
        hidden = max(x.ndim - len(terms[at]) + 3, 0)
        terms[at] = terms[at].replace("...", "0123456789"[:hidden][::-1])
        if len(terms[at]) != x.ndim:
            raise misfit
        for label, size in zip(terms[at], x.shape, strict=True):
            if size != 1 and sizes.get(label, 1) not in (1, size):
                raise misfit
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    if not arrow:
        right = "..." + "".join(sorted(each for each in sizes if left.count(each) == 1))
    output = right.replace("...", "".join(sorted(filter(str.isdigit, sizes), reverse=True)))
    if len(set(output) & set(sizes)) != len(output):
        raise misfit
    return terms, output, sizes


def _distinct(x: Tensor, labels: str, sizes: dict[str, int]) -> _Factor:
    """Take the diagonal for a label that repeats, and drop the dimensions that broadcast."""
    while repeated := next((each for each in labels if labels.count(each) > 1), None):
        first, second = labels.index(repeated), labels.rindex(repeated)
        x = diagonal(x, 0, first, second)
        labels = labels[:first] + labels[first + 1 : second] + labels[second + 1 :] + repeated
    kept = "".join(each for each, size in zip(labels, x.shape, strict=True) if size == sizes[each])
    return _Factor(tensors.reshape(x, [sizes[each] for each in kept]), kept)


def _product(first: _Factor, second: _Factor, needed: str, sizes: dict[str, int]) -> _Factor:
    first, second = _summed(first, needed + second.labels), _summed(second, needed + first.labels)
    shared = [each for each in first.labels if each in second.labels]
    batch = "".join(each for each in shared if each in needed)
    inner = "".join(each for each in shared if each not in needed)
    rows, columns = ("".join(c for c in x.labels if c not in shared) for x in (first, second))

    def matrices(factor: _Factor, *groups: str) -> Tensor:
        shape = [math.prod(sizes[each] for each in group) for group in groups]
        return tensors.reshape(_ordered(factor, "".join(groups)), shape)

    x, y = matrices(first, batch, rows, inner), matrices(second, batch, inner, columns)
    if not inner:
        product = mul(x, y)
    elif is_floating(x):
        product = matmul(x, y)
    else:  # not every framework multiplies matrices of integers
        product = reductions.sum(mul(tensors.unsqueeze(x, 3), tensors.unsqueeze(y, 1)), 2)
    labels = batch + rows + columns
    return _Factor(tensors.reshape(product, [sizes[each] for each in labels]), labels)


def _summed(factor: _Factor, kept: Collection[str]) -> _Factor:
    dims = [dim for dim, each in enumerate(factor.labels) if each not in kept]
    labels = "".join(each for each in factor.labels if each in kept)
    return _Factor(reductions.sum(factor.values, dims), labels) if dims else factor


def _ordered(factor: _Factor, labels: str) -> Tensor:
    order = [factor.labels.index(each) for each in labels]
    return tensors.permute(factor.values, order) if order else factor.values
