"""What a backend can do on a device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

Support: TypeAlias = Literal["native", "emulated", "limited", "unsupported"]

FEATURES = {
    "bf16": "bfloat16 computation",
    "fp16": "float16 computation",
    "fp8": "FP8 linear layers",
    "all_reduce": "gradient all-reduce that overlaps the backward pass",
    "fp8_reduce": "gradient reduction in FP8",
    "timeout": "a time limit on waiting for other ranks",
    "graph": "a compiled training step",
    "compile": "compiled layers, with `compile=`",
    "replay": "a whole step replayed as a CUDA graph",
    "tensor_parallel": "tensor and sequence parallel layers",
    "pipeline": "pipeline stages",
    "zero": "ZeRO stages 1 to 3",
    "recompute": "activation checkpointing",
    "auto_parallel": "a search for each operator's layout",
}


@dataclass(frozen=True)
class Capability:
    support: Support
    reason: str


Capabilities: TypeAlias = Mapping[str, Capability]
"""One entry for each key of `FEATURES`."""
