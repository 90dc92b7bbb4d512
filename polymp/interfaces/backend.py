"""The contract of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from polymp.interfaces.all_reduce import FusedAllReduceBuffer
from polymp.interfaces.autograd import Autograd
from polymp.interfaces.capabilities import Capabilities
from polymp.interfaces.fp8 import Fp8Kernels, ScalingState
from polymp.interfaces.kernels import Kernels
from polymp.interfaces.modules import Modules
from polymp.interfaces.precision import PrecisionWrapper
from polymp.interfaces.runtime import Runtime
from polymp.interfaces.tensor_parallel import TensorParallel
from polymp.interfaces.tensors import Tensors
from polymp.interfaces.weights import LayerLayout


@dataclass(frozen=True)
class BackendSpec:
    """What an entry point in the group `polymp.backends` names. It imports no framework."""

    name: str
    framework: str
    """The framework's import name."""
    implementation: str
    """The `Backend` subclass, as "module:Class"."""
    capabilities: Callable[[str], Capabilities]
    """The table for "cpu" or "cuda"."""
    install_hint: str
    aliases: tuple[str, ...] = ()
    priority: int = 100
    """Without POLYMP_BACKEND, the installed backend with the lowest number is used."""
    rank_environment: Callable[[int, int, str, int], Mapping[str, str]] | None = None
    """Further variables for a rank, given the rank, the world size, and rank 0's host and port."""
    launcher_variables: Mapping[str, str] = field(default_factory=dict)
    """What the framework's own launcher calls WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE."""
    rank_zero_first: bool = False
    """Whether a launcher should let rank 0 open its port before it starts the others."""
    layer_layouts: Mapping[str, LayerLayout] = field(default_factory=dict)
    """The kinds of stock layer whose tensors differ from PyTorch's."""
    weight_format: str | None = None
    """The `WeightFormat` of the framework's own files, as "module:Class"."""
    graph_engine: str | None = None
    """With the capability "graph": an `Engine` that is made from a `Job`, as "module:Class"."""
    compiler: str | None = None
    """Without a graph, for the capability "compile": a `Compiler`, as "module:Class"."""


class Backend(ABC):
    """A framework's primitives, and its implementation of each interface."""

    spec: BackendSpec
    version: str
    tensors: Tensors
    autograd: Autograd
    kernels: Kernels
    modules: Modules
    runtime: Runtime
    tensor_parallel: TensorParallel

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    @abstractmethod
    def precision_wrapper(self) -> type[PrecisionWrapper]: ...

    @property
    @abstractmethod
    def all_reduce_buffer(self) -> type[FusedAllReduceBuffer]: ...

    @property
    @abstractmethod
    def scaling_state(self) -> type[ScalingState]: ...

    @abstractmethod
    def fp8_kernels(self, device: str, emulated: bool) -> Fp8Kernels: ...

    def has_kernels(self, precision: str, device: str) -> bool:
        """Whether the framework can multiply in "bf16", "fp16" or "fp8" there, however slowly."""
        return device != "cpu" and precision != "fp8"
