"""What every backend gets from the core's eager engine, and from its watchdog."""

from polymp.interfaces.capabilities import Capabilities, Capability

WATCHDOG = Capability(
    "limited", "A wait cannot be interrupted, so the rank reports the cause and exits."
)
EAGER_ENGINE: Capabilities = {
    "graph": Capability("unsupported", "It trains through the eager engine."),
    "compile": Capability("unsupported", "The backend has no compiler."),
    "replay": Capability("unsupported", "It needs a card, and PyTorch's CUDA graphs."),
    "fp8_reduce": Capability("native", "One byte an element, summed in float32."),
    "tensor_parallel": Capability("native", "Local shards and collectives."),
    "pipeline": Capability("native", "One forward, one backward, over send and receive."),
    "zero": Capability("native", "polymp's own sharding."),
    "recompute": Capability("native", "The framework's non-reentrant checkpointing."),
    "auto_parallel": Capability("unsupported", "Only OneFlow's graph has it."),
}
