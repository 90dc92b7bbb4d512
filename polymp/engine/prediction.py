"""Running a function of the model on each micro-batch, and joining what it returns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from polymp import nn
from polymp.engine.batches import Batch, GlobalBatch
from polymp.engine.job import Job
from polymp.errors import SetupError
from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.native.patching import Patches
from polymp.numerics.policy import precision_context, upcast
from polymp.ops.parallel import logits_are_whole
from polymp.registry import backend
from polymp.support.tree import tree_leaves, tree_map

PredictFunction: TypeAlias = Callable[[Any, Any], Any]

_ADVICE = (
    "With micro_batch_size, predict joins its results by rows, so return only tensors that have "
    "a row for each row of the batch. Or pass at most micro_batch_size rows at a time."
)


def predict(
    job: Job, function: PredictFunction, batches: Sequence[Batch], patches: Patches
) -> list[Any]:
    """Return the function's result for each micro-batch, with `patches` in force."""
    results = []
    with _gathering_logits(job.model), patches, backend().autograd.no_grad():
        for batch in batches:
            try:
                with precision_context(job.casting.policy):
                    result = function(job.model, batch.with_arrays(batch.tensors()))
            finally:
                job.mesh.random.select(split=False)
            results.append(tree_map(upcast, result))
    return results


def joined(results: Sequence[Any], batch: GlobalBatch) -> Any:
    """Return one result for this rank's whole batch, given that of each micro-batch."""
    rows = [each.rows for each in batch.micro_batches]
    if batch.is_borrowed:
        return tree_map(lambda leaf: leaf[:0] if _has_rows(leaf, rows[0]) else None, results[0])
    if len(results) == 1:
        return results[0]
    leaves = [tree_leaves(each) for each in results]
    if len(set(map(len, leaves))) > 1:
        raise SetupError(f"The function returned other containers for each micro-batch. {_ADVICE}")
    columns = zip(*leaves, strict=True)
    return tree_map(lambda _: _joined_leaf(next(columns), rows), results[0])


def _joined_leaf(parts: Sequence[Any], rows: Sequence[int]) -> Any:
    if all(part is None for part in parts):
        return None
    if all(map(_has_rows, parts, rows)) and len({tuple(part.shape[1:]) for part in parts}) == 1:
        return backend().kernels.concat(list(parts), 0)
    if not all(map(backend().tensors.is_tensor, parts)):
        raise SetupError(f"The function returned a {type(parts[0]).__name__}. {_ADVICE}")
    shapes = [tuple(part.shape) for part in parts]
    raise SetupError(f"The function returned shapes {shapes} for {list(rows)} rows. {_ADVICE}")


def _has_rows(leaf: Any, rows: int) -> bool:
    return backend().tensors.is_tensor(leaf) and tuple(leaf.shape[:1]) == (rows,)


@contextlib.contextmanager
def _gathering_logits(model: Module) -> Iterator[None]:
    """Make a head that is split over the tensor ranks give every rank all of its logits."""
    with contextlib.ExitStack() as undo:
        for layer in walking.distinct_layers(model):
            if isinstance(layer, nn.VocabParallelHead) and layer.group.size > 1:
                undo.callback(setattr, layer, "gather_output", layer.gather_output)
                undo.callback(logits_are_whole.reset, logits_are_whole.set(True))
                layer.gather_output = True
        yield
