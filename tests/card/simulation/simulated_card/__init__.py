"""Two CUDA cards for the CPU build of PyTorch, whose memory is the host's.

Tensors carry PyTorch's real CUDA dispatch key, so `is_cuda`, autocast and the backward threads
are the real ones. Each operator checks CUDA's rules, and then runs the CPU's kernel.
"""

import collections
from dataclasses import dataclass, field

CARDS = 2


@dataclass
class State:
    capability: tuple = (9, 0)
    calls: collections.Counter = field(default_factory=collections.Counter)
    """How often each kernel was launched from the host, which a replay does not count as."""
    reads: int = 0
    """How often the host has waited for a value."""
    forbids_waits: bool = False
    capture: object = None
    """The graph that is being captured."""


state = State()
