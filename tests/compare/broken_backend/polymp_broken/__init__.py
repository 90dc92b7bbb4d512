"""A third party's backend: PyTorch's, with the fault that POLYMP_FAULT names."""

import dataclasses
import os

import polymp_torch
from polymp.interfaces.capabilities import Capability


def has(fault):
    return os.environ.get("POLYMP_FAULT") == fault


def plant(fault):
    os.environ["POLYMP_FAULT"] = fault


def capabilities(device):
    stale = {"pipeline": Capability("unsupported", "It once failed.")}
    return polymp_torch.SPEC.capabilities(device) | (stale if has("a stale gap") else {})


SPEC = dataclasses.replace(
    polymp_torch.SPEC,
    name="broken",
    aliases=(),
    priority=100,
    implementation="polymp_broken.backend:BrokenBackend",
    capabilities=capabilities,
)
