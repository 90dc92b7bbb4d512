"""The tensors of a captured model: its parameters, its buffers, and the constants that it uses."""

from __future__ import annotations

from typing import Any

import torch

from polymp.errors import SetupError
from polymp.interfaces.types import DTYPES, HALF_DTYPES
from polymp.native import walking
from polymp.porting.program import Alias, TensorInfo, joined
from polymp_torch.capture.emitter import dtype_of
from polymp_torch.capture.example import unused_name


class ModelTensors:
    """Ties are found on the live model, because an export uses just one name of a tied weight."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._layer_names = {layer: name for name, layer in model.named_modules()}
        self._registered: dict[int, str] = {}
        self._constants: dict[torch.nn.Module, dict[str, torch.Tensor]] = {}
        self.listed: dict[str, TensorInfo | Alias] = {}
        self.values: dict[str, torch.Tensor] = {}
        for slot in walking.slots(model):
            tensor: Any = slot.tensor
            if slot.name != joined(self._layer_names[slot.owner], slot.key):
                continue  # under a further name of a shared layer
            if (first := self._registered.setdefault(id(tensor), slot.name)) != slot.name:
                self.listed[slot.name] = Alias(first)
            elif slot.is_parameter:
                self._add(slot.name, tensor, "parameter" if tensor.requires_grad else "frozen")
            else:
                self._add(slot.name, tensor, "buffer" if slot.persistent else "constant")

    def path_from(self, layer: torch.nn.Module, name: str, tensor: torch.Tensor) -> str | None:
        """Return the path by which a layer reads a tensor, or None if it must be passed it."""
        if id(tensor) not in self._registered:
            return self._constant(layer, name, tensor)
        inside = (*layer.named_parameters(), *layer.named_buffers())
        return next((path for path, each in inside if each is tensor), None)

    def _constant(self, layer: torch.nn.Module, name: str, tensor: torch.Tensor) -> str:
        """A plain attribute or a literal becomes a buffer of each layer that reads it."""
        held = self._constants.setdefault(layer, {})
        for key, each in held.items():
            if each.dtype == tensor.dtype and torch.equal(each.cpu(), tensor.cpu()):
                return key
        key = name.rpartition(".")[2]
        if key in held or not torch.is_tensor(vars(layer).get(key)):
            key = unused_name("constant", {*held, *dir(layer)})
        held[key] = tensor
        self._add(joined(self._layer_names[layer], key), tensor, "constant")
        return key

    def _add(self, name: str, tensor: torch.Tensor, role: Any) -> None:
        dtype = dtype_of(tensor.dtype)
        if dtype in HALF_DTYPES and role in ("parameter", "frozen"):
            raise SetupError(
                f"{name} is {dtype}, but a port keeps float32 weights. Call model.float() first, "
                "and choose the precision in Trainer or PrecisionWrapper."
            )
        if dtype not in DTYPES or tensor.is_meta or tensor.layout != torch.strided:
            raise SetupError(
                f"{name} is a {tensor.layout} tensor of {dtype} on {tensor.device}, but a port "
                "holds only dense tensors of real values. Replace it with one."
            )
        self.listed[name], self.values[name] = TensorInfo(role, dtype, tuple(tensor.shape)), tensor
