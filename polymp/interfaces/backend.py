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
    """The description of a backend, to which its entry point in `polymp.backends` refers.

    Its module must not import the framework, since polymp loads every installed backend's spec.
    """

    name: str
    """What POLYMP_BACKEND and `polymp.set_backend` call the backend."""
    framework: str
    """The framework's import name."""
    implementation: str
    """The `Backend` subclass, as "module:Class"."""
    capabilities: Callable[[str], Capabilities]
    """A function that returns the capability table for "cpu" or "cuda"."""
    install_hint: str
    """A sentence on how to install the framework, for error messages."""
    aliases: tuple[str, ...] = ()
    priority: int = 100
    """Without POLYMP_BACKEND, the installed backend with the lowest number is used."""
    rank_environment: Callable[[int, int, str, int], Mapping[str, str]] | None = None
    """Returns a rank's extra environment variables from (rank, world size, master host, port)."""
    launcher_variables: Mapping[str, str] = field(default_factory=dict)
    """What the framework's own launcher calls RANK, WORLD_SIZE and their LOCAL_ forms."""
    rank_zero_first: bool = False
    """Whether a launcher should let rank 0 open its port before it starts the others."""
    server_libraries: tuple[str, ...] = ()
    """Name patterns of the shared libraries that listen, for `polymp.distributed.listening`."""
    layer_layouts: Mapping[str, LayerLayout] = field(default_factory=dict)
    """The kinds of stock layer whose tensors differ from PyTorch's."""
    weight_format: str | None = None
    """The `WeightFormat` of the framework's own files, as "module:Class"."""
    graph_engine: str | None = None
    """For the capability "graph": an `Engine` constructed from a `Job`, as "module:Class"."""
    compiler: str | None = None
    """Without a graph, for the capability "compile": a `Compiler`, as "module:Class"."""
    tracer: str | None = None
    """The `Tracer` through which `save_model` captures a native model, as "module:Class"."""
    model_format: str | None = None
    """The `ModelFormat` of the framework's saved models, as "module:Class"."""
    habits: frozenset[str] = frozenset()
    """How it differs from PyTorch, by the names in `polymp.comparing.framework_differences`."""
    weight_deferral: str | None = None
    """A context in which the framework's own layers get placeholders, as "module:function"."""


class Backend(ABC):
    """A framework's primitives, and the classes that it supplies for polymp's contracts.

    Derive from `polymp.base.backend.BaseBackend`, and set the attributes on the class. polymp
    makes one instance, with no arguments.
    """

    spec: BackendSpec
    version: str
    """The framework's version."""
    tensors: Tensors
    autograd: Autograd
    kernels: Kernels
    modules: Modules
    runtime: Runtime
    tensor_parallel: TensorParallel
    native_optimizer: str | None = None
    """The `NativeOptimizer` that reads the framework's own optimizers, as "module:Class"."""

    def __init__(self) -> None:
        self.kernels.tensors, self.kernels.autograd = self.tensors, self.autograd

    @property
    def name(self) -> str:
        """The backend's name, such as "torch"."""
        return self.spec.name

    @property
    @abstractmethod
    def precision_wrapper(self) -> type[PrecisionWrapper]:
        """The class behind `polymp.PrecisionWrapper`."""

    @property
    @abstractmethod
    def all_reduce_buffer(self) -> type[FusedAllReduceBuffer]:
        """The class behind `polymp.FusedAllReduceBuffer`."""

    @property
    @abstractmethod
    def scaling_state(self) -> type[ScalingState]:
        """The class behind `polymp.ScalingState`, which `Trainer` uses too."""

    @abstractmethod
    def fp8_kernels(self, device: str, emulated: bool) -> Fp8Kernels:
        """Return the FP8 kernels for a device. `emulated` is False only if it `has_kernels`."""

    def has_kernels(self, precision: str, device: str) -> bool:
        """Tell whether the framework multiplies in "bf16", "fp16" or "fp8" on a device at all."""
        return device != "cpu" and precision != "fp8"
