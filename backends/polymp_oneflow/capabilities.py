"""What OneFlow can do."""

from __future__ import annotations

from polymp.interfaces.capabilities import Capabilities, Capability


def capabilities(device: str) -> Capabilities:
    table = {
        "bf16": Capability("native", "OneFlow's bf16 kernels; enable_amp in a graph."),
        "fp16": Capability("native", "OneFlow's fp16 kernels; enable_amp in a graph."),
        "fp8": Capability("emulated", "OneFlow has no FP8 type."),
        "fp8_reduce": Capability(
            "limited", "A graph sums its own gradients, so this runs eagerly."
        ),
        "all_reduce": Capability("native", "OneFlow's asynchronous collective operators."),
        "timeout": Capability(
            "limited", "A wait cannot be interrupted, so the rank reports the cause and exits."
        ),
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
            "zero": Capability("limited", "The graph's own, whose three stages shard alike."),
            "recompute": Capability(
                "limited", "The graph recomputes, but its peak memory does not fall."
            ),
        }
    return table
