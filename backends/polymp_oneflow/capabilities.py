"""What OneFlow can do."""

from __future__ import annotations

from polymp.base.capabilities import WATCHDOG
from polymp.interfaces.capabilities import Capabilities, Capability


def capabilities(device: str) -> Capabilities:
    eager_only = "A graph sums its own gradients, so this runs eagerly."
    table = {
        "bf16": Capability(
            "emulated",
            "OneFlow has no bf16 kernels for embeddings, pooling and more. "
            "`emulate=False` takes those that it has.",
        ),
        "fp16": Capability("native", "OneFlow's fp16 kernels; enable_amp in a graph."),
        "fp8": Capability("emulated", "OneFlow has no FP8 type."),
        "fp8_reduce": Capability(
            "limited",
            f"{eager_only} The host packs the bytes, so each bucket is copied there and back.",
        ),
        "all_reduce": Capability("native", "OneFlow's asynchronous collective operators."),
        "timeout": WATCHDOG,
        "graph": Capability(
            "limited",
            "nn.Graph. A model that reads tensor values in Python, changes its weights or "
            "buffers in forward, or calls OneFlow's functional dropout runs eagerly.",
        ),
        "compile": Capability("limited", "The whole model, as the graph."),
        "replay": Capability("unsupported", "Its graph runs the step without Python already."),
        "tensor_parallel": Capability(
            "native", "Global tensors and SBP in a graph; shards eagerly."
        ),
        "pipeline": Capability("native", "The graph's stage ids."),
        "zero": Capability("native", "The graph's own."),
        "recompute": Capability("native", "The graph's activation checkpointing."),
        "auto_parallel": Capability("native", "The graph's own."),
    }
    if device == "cpu":
        half = Capability("emulated", "OneFlow has no half-precision CPU matmul.")
        table |= {
            "bf16": half,
            "fp16": half,
            "fp8_reduce": Capability("limited", eager_only),
            "zero": Capability("limited", "The graph's own, whose three stages shard alike."),
            "recompute": Capability(
                "limited", "The graph recomputes, but its peak memory does not fall."
            ),
        }
    return table
