"""Finding, in a trace, what a graph would get wrong or abort on."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import oneflow as flow

from polymp.errors import SetupError
from polymp.interfaces.compiler import NotCompilable
from polymp.native.snapshot import Change
from polymp.native.walking import Slot
from polymp.support.tree import tree_leaves
from polymp_oneflow import private

# The operators behind a tensor's in-place methods, and those that only give another view or format.
_WRITES = (
    "scalar_", "broadcast_add", "broadcast_sub", "broadcast_mul", "broadcast_div", "add_n", "clip_",
    "fill_", "masked_fill", "where", "slice_update", "tensor_scatter_nd", "relu",
)  # fmt: skip
_VIEWS = ("cast", "reshape", "narrow", "slice", "transpose", "squeeze", "expand_dims", "identity")


class DanglingCast(Exception):
    """The cast-and-scale fusion would abort the process on a cast whose result nothing uses."""


class Writes:
    """Finds changes that a model makes to its own tensors, all of which a graph would lose.

    A traced tensor is the name of an operator's output (a blob). An in-place operator only gives
    the tensor a new name, and leaves the variable behind it as it was.
    """

    def __init__(self, names_in_code: Iterable[str]) -> None:
        self._names: dict[str, str] = {}
        """The model's name for each blob that it was given."""
        self._forward: list[Any] = []
        # An in-place method such as `mul_`, or a way to write without autograd.
        self._may_write = any(
            re.fullmatch(r"data|detach|no_grad|[a-z]\w*_", name) for name in names_in_code
        )

    @contextlib.contextmanager
    def watching(self, slots: Sequence[Slot]) -> Iterator[None]:
        """Refuse a block after which a slot has another value."""
        before = private.producers([slot.tensor for slot in slots])
        self._names = {blob: slot.name for blob, slot in zip(before, slots, strict=True)}
        yield
        self._forward = _user_operators()
        after = private.producers([slot.tensor for slot in slots])
        for old, new in zip(before, after, strict=True):
            if old != new:
                raise self._refusal(old)

    def check_copies(self, results: Sequence[str]) -> None:
        """Refuse a write to a tensor's `.data`, view or cast, given the step's result blobs.

        Such a write leaves no mark on the tensor. It shows as elementwise arithmetic that starts
        from the tensor, and whose result nothing uses, not even the backward pass. So does an
        output that the loss ignores, and only the names in the model's code tell the two apart.
        """
        used = {*results, *_inputs_of(_user_operators())}
        written: dict[str, str] = {}
        aliases = {blob: blob for blob in self._names}
        for operator in self._forward:
            kind, outputs = operator.op_type_name, _blobs(operator.output)
            target = _target_of(operator, aliases)
            if kind == "assign":
                raise NotCompilable("A graph would not apply the model's copy_() in each pass.")
            if target is None or outputs[0] in self._names:
                continue
            if kind == "embedding_renorm":
                raise self._refusal(aliases[target])
            is_write = kind.startswith(_WRITES) and "logical" not in kind
            if is_write or kind in _VIEWS:
                aliases[outputs[0]] = aliases[target]
            if is_write or (kind in _VIEWS and target in written):
                written[outputs[0]] = aliases[target]
        for blob, origin in written.items() if self._may_write else ():
            if blob not in used:
                raise self._refusal(origin)

    def _refusal(self, blob: str) -> NotCompilable:
        return NotCompilable(f"A graph would lose the model's change to {self._names[blob]}.")


def check_replaced_tensors(changes: Sequence[Change]) -> None:
    """Refuse a tensor that was read and then replaced, since that carries state between steps."""
    olds = [(name, each) for name, old, _ in changes for each in tree_leaves(old)]
    replaced = [
        (name, each) for name, each in olds if flow.is_tensor(each) and not each.requires_grad
    ]
    used, blobs = _inputs_of(_user_operators()), private.producers([each for _, each in replaced])
    for (name, _), blob in zip(replaced, blobs, strict=True):
        if blob in used:
            raise NotCompilable(f"A graph would lose the step's change to {name}.")


def has_random_operators() -> bool:
    return any("seed" in op.attr and op.op_type_name != "dropout" for op in _user_operators())


def check_batch_norms() -> None:
    norms = [op for op in _user_operators() if op.op_type_name.startswith("normalization")]
    tracking = [op for op in norms if "moving_mean" in op.input]
    uses = Counter(op.input["moving_mean"].s[0] for op in tracking)
    if any(
        op.attr["training"].at_bool and uses[op.input["moving_mean"].s[0]] > 1 for op in tracking
    ):
        raise NotCompilable("A graph cannot update a batch norm's statistics twice in one pass.")


def check_dropout() -> None:
    if any(op.op_type_name == "dropout" and op.attr["rate"].at_float for op in _user_operators()):
        raise NotCompilable(
            "In a graph, OneFlow's functional dropout would draw one mask for every layer; "
            "a Dropout layer or polymp.ops.dropout does not."
        )


def check_casts_are_used() -> None:
    operators = _user_operators()
    used = _inputs_of(operators)
    for op in operators:
        if op.op_type_name in ("cast", "scalar_mul") and op.output["out"].s[0] not in used:
            raise DanglingCast


def check_for_sbp_collector() -> None:
    for op in private.traced_operators():
        blobs = _blobs(op.user_conf.input)
        if len(set(blobs)) < len(blobs):
            raise SetupError(
                f"The operator {op.name} takes one tensor twice, as in x * x, on which OneFlow "
                "crashes with sbp_collector. Turn that off, or write x ** 2."
            )


def _user_operators() -> list[Any]:
    return [op.user_conf for op in private.traced_operators() if op.HasField("user_conf")]


def _blobs(arguments: Mapping[str, Any]) -> list[str]:
    return [blob for argument in arguments.values() for blob in argument.s]


def _inputs_of(operators: Sequence[Any]) -> set[str]:
    return {
        blob for op in operators if op.op_type_name != private.PROBE for blob in _blobs(op.input)
    }


def _target_of(operator: Any, aliases: Mapping[str, str]) -> str | None:
    """The input that an in-place form of the operator would change, if that is one of `aliases`."""
    names = [name for name in ("ref", "params", "in", "x", "input") if name in operator.input]
    blob = operator.input[names[0]].s[0] if names else None
    return blob if blob in aliases else None
