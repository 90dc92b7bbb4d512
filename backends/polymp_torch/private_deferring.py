"""`deferred_weights` for PyTorch's own layers.

A layer registers an empty tensor as a parameter, and then initialises it in place. Here that
tensor is a placeholder, and those operators are noted for later. Seeing every operator takes a
dispatch mode, and telling which of them write takes their schemas; both are private.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from polymp.interfaces.types import Array
from polymp.native import deferring, placeholders
from polymp.native.arrays import numpy_dtype
from polymp.native.placeholders import Placeholder
from polymp.support.tree import tree_leaves, tree_map

_FEWEST_ELEMENTS = 1024  # a smaller tensor is about a page anyway
_DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_DRAWS = ("uniform_", "normal_")
_OVERWRITES = (*_DRAWS, "fill_", "zero_", "copy_")


@contextlib.contextmanager
def deferring_native_weights() -> Iterator[None]:
    mode = _Deferring()
    register = torch.nn.modules.module.register_module_parameter_registration_hook
    try:
        with register(mode.on_parameter), mode:
            yield
    finally:
        for memory in list(mode.unclaimed.values()):
            memory.forget()


class _Deferring(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.unclaimed = weakref.WeakValueDictionary[int, Placeholder]()
        """By address, the empty tensors that are no layer's parameters so far."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import the whole compiler

    def on_parameter(self, layer: torch.nn.Module, name: str, parameter: Any) -> None:
        if (memory := _placeholder_of(parameter)) is not None:
            self.unclaimed.pop(memory.address, None)
            deferring.note(layer)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if name == "empty" and (empty := self._empty(args[0], **kwargs)) is not None:
            return empty
        if operator.is_view or name.endswith("_like") or name.startswith("new_"):
            return operator(*args, **kwargs)  # none of them reads a value
        leaves = tree_leaves([args, kwargs])
        used = [(x, memory) for x in leaves if (memory := _placeholder_of(x)) is not None]
        is_only_target = len(used) == 1 and used[0][0] is args[0]
        if is_only_target and self._can_wait(operator, name, used[0][1]):
            _postpone(used[0][1], operator, name, args, kwargs)
            return args[0]
        for tensor, _ in used:
            self._fill_now(tensor)
        return operator(*args, **kwargs)

    def _empty(self, shape: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
        dtype, count = dtype or torch.get_default_dtype(), math.prod(shape)
        is_on_cpu = torch.device(device or "cpu").type == "cpu" and not options.get("pin_memory")
        is_plain = options.get("memory_format") in (None, torch.contiguous_format)
        if not (is_on_cpu and is_plain and dtype in _DTYPES and count >= _FEWEST_ELEMENTS):
            return None
        zeros = functools.partial(np.zeros, count, numpy_dtype(_DTYPES[dtype]))
        memory = Placeholder.reserve(count * dtype.itemsize, zeros)
        self.unclaimed[memory.address] = memory
        return torch.frombuffer(memory, dtype=dtype).view(shape).detach()

    def _can_wait(self, operator: Any, name: str, memory: Placeholder) -> bool:
        writes = [bool(x.alias_info and x.alias_info.is_write) for x in operator._schema.arguments]
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        is_simple = torch.Tag.inplace_view not in operator.tags and (
            name in _DRAWS or not is_random
        )
        is_in_place = writes[0] and not any(writes[1:])
        return is_in_place and is_simple and memory.address not in self.unclaimed

    def _fill_now(self, tensor: torch.Tensor) -> None:
        """The model's own code needs the values, so this weight is no longer deferred."""
        if (memory := _placeholder_of(tensor)) is None:
            return
        if self.unclaimed.pop(memory.address, None) is None:
            dtype = numpy_dtype(_DTYPES[tensor.dtype])
            np.frombuffer(memory, dtype)[:] = memory.make().reshape(-1)
        memory.forget()


def _postpone(memory: Placeholder, operator: Any, name: str, args: Any, kwargs: Any) -> None:
    target, dtype = args[0], args[0].dtype
    geometry = target.shape, target.stride(), target.storage_offset()
    rest, options = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, (args[1:], kwargs))
    count, before, state = len(memory) // dtype.itemsize, memory.make, None
    if name in _OVERWRITES and target.numel() == count:
        before = functools.partial(np.zeros, count, numpy_dtype(_DTYPES[dtype]))
        memory.random_states.clear()
    if name in _DRAWS:
        state = (options.get("generator") or torch.default_generator).get_state().numpy()
        memory.random_states.append(state)
        # Drawing is the only way to leave the generator where the next layer expects it.
        operator(torch.empty_strided(*geometry[:2], dtype=dtype), *rest, **options)

    def make() -> Array:
        values = np.require(before(), numpy_dtype(_DTYPES[dtype]), ["C", "W"]).reshape(-1)
        with _disable_current_modes():
            own = {} if state is None else {"generator": _generator_at(state)}
            view = torch.from_numpy(values.view(np.uint8)).view(dtype).as_strided(*geometry)
            operator(view, *rest, **{**options, **own})
        return values

    memory.make = make


def _generator_at(state: Array) -> torch.Generator:
    return torch.Generator().set_state(torch.from_numpy(state))


def _placeholder_of(value: object) -> Placeholder | None:
    """Unlike `placeholders.of`, this finds it from any view."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    tensor: Any = value
    if not (is_plain and tensor.is_cpu and tensor.layout == torch.strided):
        return None
    return placeholders.at(tensor.untyped_storage().data_ptr())
