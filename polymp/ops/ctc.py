"""The loss of connectionist temporal classification, as in text and speech recognition."""

from __future__ import annotations

from polymp.errors import SetupError, check_integer, check_number
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops import arranging, reductions, tensors
from polymp.ops._checks import shape_of
from polymp.ops._indices import checked_indices
from polymp.ops._promotion import cast_like
from polymp.ops._replaceable import replaceable
from polymp.ops.activations import log_softmax
from polymp.ops.indexing import gather, select
from polymp.ops.logic import clamp, where
from polymp.ops.losses import LossReduction, reduced

_IMPOSSIBLE = -1e30  # a log-probability of -inf would make gradients NaN


def ctc_loss(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    *,
    blank: int = 0,
    reduction: LossReduction = "mean",
) -> Tensor:
    """Return the CTC loss, computed in at least float32.

    A target that no alignment can spell in so few frames has a loss of 0 and no gradient, as with
    PyTorch's `zero_infinity=True`.

    Args:
        logits: Scores or log-probabilities of shape `[frames, batch, classes]`.
        targets: Integer classes of shape `[batch, longest target]`, padded with anything.
        input_lengths: How many frames of each row count, at least 1.
        target_lengths: How many classes of each target count.
        blank: The class that stands for no output.
        reduction: "none" for each row's loss, "sum", or "mean", which first divides each row's loss
            by its target's length.

    Raises:
        SetupError: The shapes do not match, or a class or a length is out of range.

    Example:
        >>> one, two = polymp.tensor([1]), polymp.tensor([2])
        >>> loss = ops.ctc_loss(ops.zeros([2, 1, 2]), polymp.tensor([[1]]), two, one)
        >>> round(polymp.to_numpy(ops.exp(-loss)).item(), 3)  # three of four paths spell "1"
        0.75
    """
    given = targets, input_lengths, target_lengths
    rows = shape_of(logits)[1:2]
    fits = (logits.ndim, targets.ndim) == (3, 2) and shape_of(targets)[:1] == rows
    if not fits or any(shape_of(each) != rows for each in given[1:]) or 0 in logits.shape:
        raise SetupError(
            "ctc_loss needs logits [frames, batch, classes], targets [batch, length] and two "
            f"lengths [batch], but got {', '.join(str(shape_of(x)) for x in (logits, *given))}."
        )
    if not all("int" in tensors.dtype(each) for each in given):
        raise SetupError("ctc_loss needs integers as targets and lengths.")
    frames, _, classes = logits.shape
    check_integer("blank", blank, 0)
    check_number("blank", blank, 0, classes)
    targets, input_lengths, target_lengths = (tensors.astype(each, "int64") for each in given)
    input_lengths = checked_indices("An input's length less 1", input_lengths - 1, frames) + 1
    target_lengths = checked_indices("A target's length", target_lengths, targets.shape[1] + 1)
    counts = tensors.positions(targets, 1) < tensors.unsqueeze(target_lengths, 1)
    targets = checked_indices("A target", where(counts, targets, blank), classes)
    losses = _ctc(log_softmax(upcast(logits)), targets, input_lengths, target_lengths, blank)
    if reduction == "mean":
        losses = losses / cast_like(clamp(target_lengths, 1), losses)
    return reduced(losses, reduction)


@replaceable
def _ctc(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> Tensor:
    """The forward algorithm. Its states are a target's classes, with a blank around each."""
    frames, rows, _ = log_probs.shape
    pairs = tensors.stack([targets * 0 + blank, targets], 2)
    states = arranging.pad(tensors.flatten(pairs, 1), [0, 1], value=blank)
    count, places = states.shape[1], tensors.positions(states, 1)

    def shifted(x: Tensor, by: int, value: float) -> Tensor:
        return tensors.narrow(arranging.pad(x, [by, 0], value=value), 1, 0, count)

    may_skip = states != shifted(states, 2, blank)  # only a blank between two different classes
    every_frame = tensors.expand(tensors.unsqueeze(states, 0), [frames, rows, count])
    emitted = gather(log_probs, 2, every_frame)
    paths = where(places < 2, select(emitted, 0, 0), _IMPOSSIBLE)
    for frame in range(1, frames):
        skipping = where(may_skip, shifted(paths, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        ways = tensors.stack([paths, shifted(paths, 1, _IMPOSSIBLE), skipping])
        longer = reductions.logsumexp(ways, 0) + select(emitted, 0, frame)
        paths = where(tensors.unsqueeze(input_lengths, 1) > frame, longer, paths)
    last = tensors.unsqueeze(target_lengths, 1) * 2
    is_end = (places == last) | (places == last - 1)
    total = reductions.logsumexp(where(is_end, paths, _IMPOSSIBLE), 1)
    return where(total < _IMPOSSIBLE / 2, 0.0, -total)
