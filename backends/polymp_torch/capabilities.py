"""What PyTorch can do."""

from __future__ import annotations

import functools
from pathlib import Path

from polymp.base.capabilities import EAGER_ENGINE, WATCHDOG
from polymp.interfaces.capabilities import Capabilities, Capability


def capabilities(device: str) -> Capabilities:
    table = {
        "bf16": Capability("native", "PyTorch's bf16 kernels."),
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
        if not _cpu_has_bf16():
            table["bf16"] = Capability(
                "emulated", "Native only on a CPU with bf16 instructions; otherwise fp32 is faster."
            )
    return table


@functools.cache
def _cpu_has_bf16() -> bool:
    try:
        words = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(words)
