"""Dropout whose masks depend on neither the backend nor the layout.

An element's number comes from the keyed generator. Its key is made of the seed, the step, the row
of the whole batch and the call; its place is its index within that row. Calls are told apart by
the size of a row and by how many of that size came before, so layers need no common names.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError
from polymp.interfaces.types import Module, Shape, Tensor
from polymp.native import roles, walking
from polymp.native.arrays import tensor, to_numpy
from polymp.native.patching import Patches
from polymp.numerics import keyed
from polymp.registry import backend

OTHER_DRAWS = (
    "same_dropout is True, but the model or loss_fn draws from the framework's own generator, "
    "which no other backend or layout shares. Use a dropout layer, polymp.ops.dropout, ops.rand "
    "or ops.randn, or pass the numbers in the batch."
)


class _Call(NamedTuple):
    """All that decides one call's numbers, but for the tensor's shape."""

    name: str
    keys: Tensor
    """One for each row."""
    row_axis: int | None
    split_axis: int | None


class KeyedDropout:
    """Draws the masks of one model's passes, in place of the framework's generator.

    If `is_strict`, it refuses whatever would make a mask depend on the backend or the layout.
    """

    def __init__(self, is_strict: bool = False) -> None:
        self.is_on = self.is_strict = is_strict
        self.seed: int | None = None
        """In place of the mesh's."""
        self.listener: Callable[[str, float, Tensor], None] | None = None
        """Gets each mask's name, its rate and the tensor that it is for."""
        self.has_drawn = False
        self.other_draws = 0
        """How often a pass was found to have drawn from the framework's own generator."""
        self.counts: dict[str, int] = {}
        """This pass's calls so far, by the size of a row."""
        self._keys: Tensor | None = None
        self._is_whole_batch, self._is_in_forward = True, False
        self._calls: dict[bytes, _Call] = {}
        self._mark: object = None

    def patch(self, patches: Patches) -> None:
        patches.override(current_mesh().random, "keyed", self)
        redirect_functions(patches)
        for layer in walking.distinct_layers(patches.model):
            inner = roles.sublayers(layer) if roles.author_of(layer) == "framework" else []
            if any(getattr(each, "batch_first", True) is False for each in inner):
                for each in inner:
                    if type(each).__name__ == "Dropout":
                        patches.wrap(each, _with_rows_first)
            if self.is_strict and recurrent_rates(layer):
                patches.wrap(layer, _refuse_recurrent)

    def keys(self, step: int, rows: Iterable[int], trains: bool = True) -> Tensor:
        """Return the keys of these rows of a step's whole batch."""
        seed = current_mesh().random.seed if self.seed is None else self.seed
        return tensor([keyed.key(seed, step, trains, row) for row in rows], "float64")

    def forget_calls(self) -> None:
        """Call this between steps, when no pass can be computed again."""
        self._calls.clear()

    @contextlib.contextmanager
    def forward(self, keys: Tensor, is_whole_batch: bool = True) -> Iterator[None]:
        """Enter this around the forward pass over the rows that have these keys."""
        random = current_mesh().random
        self._keys, self._is_whole_batch, self.counts = keys, is_whole_batch, {}
        outer, random.keyed, random.split = random.keyed, self, None
        self._is_in_forward, self._mark = True, self._generator_mark()
        before = self.other_draws
        try:
            yield
        finally:  # a pipeline stage leaves its pass by an exception
            has_others = self.notice_other_draws() > before
            self._is_in_forward, random.keyed = False, outer
            if has_others and self.is_strict:
                raise SetupError(OTHER_DRAWS)

    def notice_other_draws(self) -> int:
        """Bring `other_draws` up to date, and return it."""
        before, self._mark = self._mark, self._generator_mark()
        self.other_draws += self._is_in_forward and before != self._mark
        return self.other_draws

    def drop(self, x: Tensor, p: float, shape: Shape, **axes: int) -> Tensor:
        """Apply a mask of this shape. `row_axis` and `split_axis` may be given, where known."""
        call = self._call(tuple(shape), **axes)
        if self.listener:
            self.listener(call.name, p, x)
        tensors = backend().tensors
        return x * tensors.cast(self._noise(call, shape, x) >= p, tensors.dtype(x)) * (1 / (1 - p))

    def uniform(self, shape: Shape) -> Tensor:
        """Return float64 numbers in [0, 1)."""
        return self._noise(self._call(tuple(shape)), shape, None)

    def _call(self, shape: tuple[int, ...], **axes: int) -> _Call:
        """Return a new call, or the earlier one that the backward pass is computing again."""
        ticket = self._ticket()
        if not self._is_in_forward and ticket in self._calls:
            return self._calls[ticket]
        if not self._is_in_forward and self.is_strict:
            raise SetupError(
                "same_dropout is True, but the model's own checkpointing does not restore the "
                "random state, so it would draw other masks. Use Trainer(recompute=) instead."
            )
        keys = self.keys(0, [0]) if self._keys is None else self._placed(self._keys)
        row_axis = self._row_axis(shape, axes.get("row_axis"), keys.shape[0])
        if row_axis is None:
            keys = backend().kernels.narrow(keys, 0, 0, 1)
        split_axis = self._split_axis(shape, axes.get("split_axis"), row_axis)
        ranks = 1 if split_axis is None else current_mesh().tp_size
        size = math.prod(shape) * ranks // keys.shape[0]
        number = self.counts[str(size)] = self.counts.get(str(size), 0) + 1
        keys = keys + keyed.key(size, number)
        self._calls[ticket] = _Call(f"mask {number} of size {size}", keys, row_axis, split_axis)
        self.has_drawn = True
        return self._calls[ticket]

    def _ticket(self) -> bytes:
        """Draw 64 bits from the framework's generator, which any checkpointing rewinds."""
        self.notice_other_draws()
        bits = backend().kernels.dropout(backend().tensors.full([64], 1, "float32", "cpu"), 0.5)
        self._mark = self._generator_mark()
        return to_numpy(bits).tobytes()

    def _generator_mark(self) -> object:
        return backend().runtime.generator_mark()

    def _row_axis(self, shape: tuple[int, ...], given: int | None, rows: int) -> int | None:
        """The rows lie one after the other along the first axis, or as in `[time, rows, width]`."""
        is_time_first = len(shape) == 3 and shape[1] == rows not in (shape[0], shape[2])
        candidates = [1, 0] if is_time_first else [0][: len(shape)]
        fitting = [n for n in (candidates if given is None else [given]) if not shape[n] % rows]
        if len(fitting) != 1 and self.is_strict and not self._is_whole_batch:
            raise SetupError(
                f"same_dropout is True, but it is unclear where a mask of shape {list(shape)} has "
                f"this pass's {rows} rows, and so where it lies in the whole batch. Drop a tensor "
                "whose first axis is the rows."
            )
        return next(iter(fitting), None)

    def _split_axis(
        self, shape: tuple[int, ...], given: int | None, row_axis: int | None
    ) -> int | None:
        """A tensor is split as the last parallel layer's result is, if it has that one's shape."""
        if (split := current_mesh().random.split) is None:
            return None
        if given is not None:
            return given
        last, axis = split
        fits = len(shape) == len(last) and axis != row_axis
        if fits and all(shape[n] in (1, last[n]) for n in range(axis + 1)):
            return axis if shape[axis] == last[axis] else None
        if self.is_strict:
            raise SetupError(
                f"same_dropout is True, but polymp does not know how the tensor ranks split a mask "
                f"of shape {list(shape)}, since the parallel layer before it gave "
                f"{list(last)}. Drop before reshaping, or use polymp.ops.attention."
            )
        return 1 if len(shape) == 4 else None  # attention is split by heads

    def _noise(self, call: _Call, shape: Shape, like: Tensor | None) -> Tensor:
        kernels, mesh, rows = backend().kernels, current_mesh(), call.keys.shape[0]
        lengths, row_axis = list(shape) or [1], call.row_axis
        keys, stride = call.keys, 1
        places: Any = 0
        for axis in sorted(range(len(lengths)), key=lambda axis: (axis == row_axis, -axis)):
            length = lengths[axis] // (rows if axis == row_axis else 1)
            indices = _indices(length)
            if axis == call.split_axis:
                indices, length = indices + mesh.tp_rank * length, length * mesh.tp_size
            if axis == row_axis and length != 1:  # each row has several entries, such as its heads
                keys = kernels.reshape(kernels.reshape(keys, [rows, 1]) + indices * 0, [-1])
                zeros = kernels.reshape(_indices(rows) * 0, [rows, 1])
                indices = kernels.reshape(zeros + indices, [-1])
            places = self._along(indices * stride, axis, len(lengths), like) + places
            stride *= length
        keys = self._along(keys, row_axis or 0, len(lengths), like)
        floor = functools.partial(kernels.elementwise, "floor")
        return kernels.reshape(keyed.noise(keys, places, floor), shape)

    def _placed(self, keys: Tensor) -> Tensor:
        """Bring the pass's keys to where its layers are running now."""
        return keys

    def _along(self, vector: Tensor, axis: int, ndim: int, like: Tensor | None) -> Tensor:
        """Shape a vector so that it broadcasts along an axis of `like`."""
        shape = [vector.shape[0] if each == axis else 1 for each in range(ndim)]
        tensors, spread = backend().tensors, backend().kernels.reshape(vector, shape)
        if like is None or tensors.device(like) == tensors.device(spread):
            return spread
        return tensor(spread, device=tensors.device(like))


def redirect_functions(patches: Patches) -> None:
    """Make the framework's dropout functions, and so its layers, take polymp's masks."""
    for namespace, name, function in backend().kernels.dropout_functions():
        patches.override(namespace, name, function)


def recurrent_rates(layer: Module) -> dict[str, float]:
    """The rate of a stock recurrent layer, whose fused kernel draws its own masks."""
    is_stacked = roles.role_of(layer) == "recurrent" and getattr(layer, "num_layers", 1) > 1
    rates = roles.dropout_rates(layer) if is_stacked else {}
    return {name: rate for name, rate in rates.items() if rate}


def _indices(count: int) -> Tensor:
    return backend().tensors.cast(backend().kernels.arange(count, current_mesh().device), "float64")


def _with_rows_first(forward: Callable[..., Any], /, x: Tensor) -> Any:
    """Run a dropout layer of a stock block that is known to put time before the rows."""
    if x.ndim != 3:
        return forward(x)
    permute = backend().kernels.permute
    return permute(forward(permute(x, [1, 0, 2])), [1, 0, 2])


def _refuse_recurrent(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    raise SetupError(
        "same_dropout is True, but a recurrent layer has dropout inside the framework's kernel. "
        "Stack single layers with dropout layers between them, or use polymp.ops.lstm."
    )
