"""A language model's head and its loss as one operator, so that the logits never exist whole."""

from __future__ import annotations

from collections.abc import Sequence

from polymp.distributed.mesh import current_mesh
from polymp.distributed.tensor_parallel import redistribute
from polymp.errors import SetupError, check_choice, check_integer
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.numerics.fusion import active_fuser, unfused
from polymp.numerics.policy import active_policy, precision_context, upcast
from polymp.ops import activations, elementwise, indexing, logic, products, reductions, tensors
from polymp.ops._checks import shape_of
from polymp.ops.losses import LossReduction, class_labels, reduce_counted
from polymp.ops.parallel import IMPOSSIBLE, vocab_parallel_cross_entropy, without_padding
from polymp.registry import backend

# Enough rows for full-speed products, and for adding to the weight's gradient only a few times.
CHUNK_ROWS = 2048


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: LossReduction = "mean",
    vocab_size: int | None = None,
    group: Collectives | None = None,
) -> Tensor:
    """`cross_entropy` of `linear(x, weight)`, computed a few thousand rows at a time.

    Only one chunk's logits exist at a time, except in OneFlow's graph.

    Args:
        x: `[..., features]`, the same on every rank of the group.
        weight: `[classes, features]`. Under tensor parallel, this rank's shard of the classes.
        labels: Integers of shape `[...]`.
        ignore_index: A label that counts neither in the sum nor in the divisor of the mean.
        reduction: "mean", "sum", or "none" for a loss in the shape of `labels`.
        vocab_size: The number of real classes, if the last ranks' rows end in padding.
        group: The ranks that split the classes; the mesh's tensor group by default.

    Raises:
        SetupError: The shapes do not fit, or a label is out of range.

    Example:
        >>> x, weight = ops.ones([2, 3, 8]), ops.zeros([50, 8])
        >>> loss = ops.linear_cross_entropy(x, weight, ops.zeros([2, 3], "int64"))
        >>> round(float(np.exp(polymp.to_numpy(loss))))
        50
    """
    group = group or current_mesh().tp_group
    x = redistribute(x, group, "whole", "whole", gradient="partial")
    return head_loss(x, weight, labels, ignore_index, reduction, vocab_size, group)


def head_loss(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int,
    reduction: LossReduction,
    vocab_size: int | None,
    group: Collectives,
) -> Tensor:
    """`linear_cross_entropy`, but the caller sums the gradient of `x` over the group."""
    _check_arguments(x, weight, labels, reduction)
    is_in_a_graph = backend().runtime.is_tracing() and not active_fuser()
    # A graph's weight is a global tensor, which has the shape of all ranks' shards together.
    padded_size = weight.shape[0] * (1 if is_in_a_graph else group.size)
    size = padded_size if vocab_size is None else vocab_size
    check_integer("vocab_size", size)
    if size > padded_size:
        raise SetupError(f"vocab_size is {size}, but the weight has {padded_size} classes.")
    rows, policy = tensors.reshape(x, (-1, x.shape[-1])), active_policy()
    is_small = rows.shape[0] <= (0 if active_fuser() else CHUNK_ROWS)
    if is_in_a_graph or is_small:
        logits = without_padding(products.linear(rows, weight), size, padded_size, group)
        flat = tensors.reshape(labels, (-1,))
        losses = vocab_parallel_cross_entropy(
            logits, flat, ignore_index=ignore_index, reduction=reduction, group=group
        )
        return tensors.reshape(losses, labels.shape) if reduction == "none" else losses
    current_mesh().random.select(split=False)
    classes, counted = class_labels(labels, ignore_index, size)
    chunks = _Chunks(classes, size, group, rows, weight)
    is_fp16 = "float16" in (policy and policy.dtype, tensors.dtype(x))
    # fp16 gradients would underflow without the loss scale, which only the backward pass knows.
    if reduction == "none" or is_fp16 or not backend().autograd.is_recording():
        return reduce_counted(chunks.losses(rows, weight), counted, labels, reduction)
    total = tensors.reshape(chunks.total(rows, weight, counted), ())
    if reduction == "sum":
        return total
    # With no label to count, the mean is NaN but its gradients are 0, as in `cross_entropy`.
    count = reductions.sum(tensors.astype(counted, "float32"))
    return total / logic.clamp(count, min=1.0) + count * 0.0 / count


class _Chunks:
    """The two ways to differentiate the loss chunk by chunk."""

    def __init__(
        self, classes: Tensor, size: int, group: Collectives, x: Tensor, weight: Tensor
    ) -> None:
        self._group, self._policy, self._fused = group, active_policy(), active_fuser() or unfused
        count = weight.shape[0]
        self._columns = tensors.unsqueeze(classes - group.rank * count, 1)
        """Each row's label among this rank's classes. It is out of range for another rank's."""
        self._constants = {"real": max(min(size - group.rank * count, count), 0)}
        self._needed = [backend().autograd.requires_grad(each) for each in (x, weight)]
        self._dtypes = [tensors.dtype(each) for each in (x, weight)]

    def total(self, x: Tensor, weight: Tensor, counted: Tensor) -> Tensor:
        """The sum of the losses. Its gradients are found at once, while the logits are there."""

        def forward(x: Tensor, weight: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
            losses, gradients = self._run(x, weight, tensors.astype(counted, "float32"))
            total = reductions.sum(logic.where(counted, losses, 0.0), 0, keepdim=True)
            return total, [x, weight, *(each for each in gradients if each is not None)]

        def backward(
            gradient: Tensor, x: Tensor, weight: Tensor, *found: Tensor
        ) -> list[Tensor | None]:
            if backend().autograd.is_recording():  # for a second derivative
                row_gradients = tensors.astype(counted, "float32") * gradient
                return self._for_autograd(self._run(x, weight, row_gradients)[1])
            scaled = (upcast(each) * tensors.reshape(gradient, (1, 1)) for each in found)
            return self._for_autograd([next(scaled) if need else None for need in self._needed])

        return backend().autograd.custom_function(forward, backward, x, weight)

    def losses(self, x: Tensor, weight: Tensor) -> Tensor:
        """Each row's loss. The backward pass computes the logits again."""

        def forward(x: Tensor, weight: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
            return self._run(x, weight, None)[0], [x, weight]

        def backward(gradient: Tensor, x: Tensor, weight: Tensor) -> list[Tensor | None]:
            return self._for_autograd(self._run(x, weight, gradient)[1])

        return backend().autograd.custom_function(forward, backward, x, weight)

    def _for_autograd(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        pairs = zip(gradients, self._dtypes, strict=True)
        return [None if each is None else tensors.astype(each, dtype) for each, dtype in pairs]

    def _run(
        self, x: Tensor, weight: Tensor, row_gradients: Tensor | None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The rows' losses and, given their gradients, those of `x` and of the weight."""
        matmul, (needs_x, needs_weight) = backend().kernels.matmul, self._needed
        is_differentiated = backend().autograd.is_recording()
        if is_differentiated and self._group.size > 1:
            raise SetupError("linear_cross_entropy has no second derivative under tensor parallel.")
        fused, x, weight = (
            unfused if is_differentiated else self._fused,
            self._low(x),
            self._low(weight),
        )
        losses, x_gradients, weight_gradient = [], [], None
        for start in range(0, x.shape[0], CHUNK_ROWS):
            span = 0, start, min(CHUNK_ROWS, x.shape[0] - start)
            rows, columns = tensors.narrow(x, *span), tensors.narrow(self._columns, *span)
            with precision_context(None):
                logits = self._low(backend().kernels.linear(rows, weight, None))
                (own,) = fused(_row_statistics, [logits, columns], self._constants)
                log_total, chosen = self._combined(own)
                losses.append(log_total - chosen)
                if row_gradients is None or not (needs_x or needs_weight):
                    continue
                factors = tensors.unsqueeze(tensors.narrow(row_gradients, *span), 1)
                inputs = [logits, columns, log_total, chosen, factors]
                gradient = self._low(fused(_logit_gradient, inputs, self._constants)[0])
                if needs_x:
                    x_gradients.append(self._low(matmul(gradient, weight)))
                if needs_weight:
                    term = self._low(matmul(tensors.transpose(gradient, 0, 1), rows))
                    weight_gradient = _added(weight_gradient, term)
        x_gradient = tensors.cat(x_gradients) if x_gradients else None
        return tensors.flatten(tensors.cat(losses)), [x_gradient, weight_gradient]

    def _combined(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """`_row_statistics` over the classes of all ranks."""
        if self._group.size > 1:
            ranks = redistribute(tensors.unsqueeze(own, 0), self._group, 0, "whole")
            log_totals, chosen = tensors.split(ranks, 1, -1)
            largest = reductions.amax(log_totals, 0)
            total = reductions.sum(elementwise.exp(log_totals - largest), 0)
            return largest + elementwise.log(total), reductions.sum(chosen, 0)
        log_total, chosen = tensors.split(own, 1, -1)
        return log_total, chosen

    def _low(self, value: Tensor) -> Tensor:
        """In the forward pass's precision, which is not in force during the backward pass."""
        low: Tensor = self._policy.downcast(value) if self._policy else value
        return low


def _row_statistics(logits: Tensor, columns: Tensor, *, real: int) -> list[Tensor]:
    """`[rows, 2]`: the log of the sum of exponentials, and the label's logit if it is here."""
    wide = _masked(logits, real)
    is_here = (columns >= 0) & (columns < logits.shape[1])
    columns = columns * tensors.astype(is_here, "int64")
    picked = indexing.gather(wide, 1, columns)
    log_total = picked - indexing.gather(activations.log_softmax(wide), 1, columns)
    return [tensors.cat([log_total, logic.where(is_here, picked, 0.0)], 1)]


def _logit_gradient(
    logits: Tensor,
    columns: Tensor,
    log_total: Tensor,
    chosen: Tensor,
    factors: Tensor,
    *,
    real: int,
) -> list[Tensor]:
    """The softmax, less 1 at the label, times each row's factor."""
    is_label = _class_numbers(logits) == columns
    softmax = elementwise.exp(_masked(logits, real) - log_total)
    gradient = logic.where(is_label, elementwise.exp(chosen - log_total) - 1, softmax) * factors
    return [tensors.astype(gradient, tensors.dtype(logits))]


def _masked(logits: Tensor, real: int) -> Tensor:
    wide = upcast(logits)
    is_whole = real == logits.shape[1]
    return wide if is_whole else logic.where(_class_numbers(logits) < real, wide, IMPOSSIBLE)


def _class_numbers(logits: Tensor) -> Tensor:
    numbers = backend().kernels.arange(logits.shape[1], backend().tensors.device(logits))
    return tensors.unsqueeze(numbers, 0)


def _added(total: Tensor | None, term: Tensor) -> Tensor:
    """A float32 sum, in place since the weight's gradient is as large as anything in a step."""
    if total is None or backend().runtime.is_tracing() or backend().autograd.is_recording():
        return upcast(term) if total is None else total + upcast(term)
    backend().tensors.add_(total, term)
    return total


def _check_arguments(x: Tensor, weight: Tensor, labels: Tensor, reduction: str) -> None:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if weight.ndim != 2 or shape_of(x) != (*shape_of(labels), weight.shape[1]):
        raise SetupError(
            "linear_cross_entropy needs x [..., features], a weight [classes, features] and labels "
            f"[...], but got {shape_of(x)}, {shape_of(weight)} and {shape_of(labels)}."
        )
