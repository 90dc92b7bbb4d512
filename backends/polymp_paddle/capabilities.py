"""What Paddle can do."""

from __future__ import annotations

from polymp.base.capabilities import EAGER_ENGINE, WATCHDOG
from polymp.interfaces.capabilities import Capabilities, Capability


def capabilities(device: str) -> Capabilities:
    table = {
        "bf16": Capability("native", "Paddle's bf16 kernels."),
        "fp16": Capability("native", "Paddle's fp16 kernels."),
        "fp8": Capability(
            "emulated", "Paddle's FP8 matmul needs a GPU, a scale on the host and a half result."
        ),
        "all_reduce": Capability("native", "NCCL, on its own stream."),
        "timeout": WATCHDOG,
        **EAGER_ENGINE,
        "compile": Capability(
            "unsupported",
            "paddle.jit.to_static fails on a Llama block in bf16, and is no faster in fp32.",
        ),
    }
    if device == "cuda":
        table["fp8_reduce"] = Capability(
            "limited", "The host packs the bytes, so each bucket is copied there and back."
        )
    if device == "cpu":
        half = Capability("emulated", "Paddle has no half-precision CPU kernels.")
        table |= {
            "bf16": half,
            "fp16": half,
            "all_reduce": Capability("native", "gloo, driven from a thread."),
            "timeout": Capability("native", "Ranks wait for each other before they enter gloo."),
        }
    return table
