"""What the contract of an engine adds for one that runs the framework's graph."""

from __future__ import annotations

from typing import Protocol

from polymp.engine.contract import CheckpointSource, Engine
from polymp.interfaces.compiler import NotCompilable

MOST_COMPILES = 8
"""How often a graph is compiled for one reason, since each takes seconds and keeps its memory."""


class TooManyGraphs(NotCompilable):
    """The step could be compiled, but `MOST_COMPILES` is reached."""


class GraphEngine(Engine, Protocol):
    """An engine that may raise `NotCompilable` in any step, and can then hand over to another."""

    def release(self) -> CheckpointSource:
        """Make the model's own weights whole again, and return a copy of the optimizer's state.

        It is collective. The engine can go on afterwards, unless another has updated the weights.
        """
