"""What PyTorch can do."""

from __future__ import annotations

from polymp.base.capabilities import EAGER_ENGINE, WATCHDOG
from polymp.interfaces.capabilities import Capabilities, Capability
from polymp.support.cpu import cpu_flags


def capabilities(device: str) -> Capabilities:
    table = {
        "bf16": Capability(
            "native", "PyTorch's bf16 kernels; emulated before compute capability 8.0."
        ),
        "fp16": Capability("native", "PyTorch's fp16 kernels."),
        "fp8": Capability("native", "The scaled matmul; emulated before compute capability 8.9."),
        "all_reduce": Capability("native", "Asynchronous torch.distributed calls."),
        "timeout": Capability("native", "The process group's own."),
        **EAGER_ENGINE,
        "compile": Capability("native", "Inductor."),
    }
    if device == "cuda":
        table["timeout"] = WATCHDOG
        table["replay"] = Capability("limited", 'At one rank, and never under compile="auto".')
    if device == "cpu":
        table["compile"] = Capability("limited", "Inductor needs a C++ compiler, and gains little.")
        table["fp16"] = Capability("emulated", "The CPU's fp16 matmul is slower than fp32's.")
        table["fp8"] = Capability("emulated", "The CPU's scaled matmul is slower than fp32's.")
        if cpu_flags().isdisjoint({"avx512_bf16", "amx_bf16", "bf16"}):
            table["bf16"] = Capability(
                "emulated", "Native only on a CPU with bf16 instructions; otherwise fp32 is faster."
            )
    return table
