"""The contract of the precision wrapper."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module

LayerChoice: TypeAlias = "str | type | Module"
"""A pattern for a layer's name, such as "layers.*.mlp", a layer class, or a layer."""


class PrecisionWrapper(Protocol):
    """A native module that runs another in half precision and keeps its weights in fp32."""

    module: Module
    precision: str
    sync_buffers: bool

    def __init__(
        self,
        module: Module,
        precision: str = "bf16",
        *,
        keep_fp32: LayerChoice | Iterable[LayerChoice] = (),
        fp8: Any | None = None,
        fp32_outputs: bool = True,
        emulate: bool | None = None,
        sync_buffers: bool = True,
        group: Collectives | None = None,
    ) -> None: ...

    @property
    def emulated(self) -> bool: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
