"""Starting the right engine, and changing to the eager one if a graph cannot run the model."""

from __future__ import annotations

import pkgutil
import warnings
from collections.abc import Callable
from typing import TypeVar

from polymp import registry
from polymp.engine.contract import Engine
from polymp.engine.eager import EagerEngine
from polymp.engine.job import Job
from polymp.engine.resuming import Resumption
from polymp.errors import SetupError
from polymp.interfaces.compiler import NotCompilable
from polymp.training.settings import has_graph

_Result = TypeVar("_Result")


class Engines:
    """A job's `current` engine: the `required` one, or else the backend's graph if it has one.

    A graph that nobody required gives way to the eager engine, up to the first update.
    """

    def __init__(self, job: Job, required: str | None) -> None:
        self._job, self._may_turn_eager = job, required is None
        self._loaded: Resumption | None = None
        """A checkpoint that the graph has loaded, and the eager engine would have to load too."""
        graph = registry.selected().graph_engine
        uses_graph = has_graph(job.mesh.device) and required != "eager"
        self.current: Engine = (
            pkgutil.resolve_name(str(graph))(job) if uses_graph else EagerEngine(job)
        )

    def run(self, action: Callable[[Engine], _Result]) -> _Result:
        try:
            return action(self.current)
        except NotCompilable as refusal:
            if not self._may_turn_eager:
                advice = 'Trainer(engine="eager") runs the model without a graph.'
                raise SetupError(f"{refusal} {advice}") from refusal.__cause__
            reason = str(refusal)
        graph, self.current = self.current, EagerEngine(self._job)
        try:
            if self._loaded:
                self._loaded.apply(self.current)
            result = action(self.current)
        except Exception:
            # Then the fault was not the graph's. It stays, unless weights were sharded meanwhile.
            if self._job.zero < 3 and self._job.mesh.pp_size == 1:
                self.current = graph
            raise
        warnings.warn(f"{reason} The trainer runs eagerly.", stacklevel=3)
        return result

    def load(self, resumption: Resumption) -> None:
        self.run(resumption.apply)
        self._loaded = resumption if self.current.is_graph else None

    def note_update(self) -> None:
        """From now on the engine has optimizer state that no other could take over."""
        self._may_turn_eager, self._loaded = False, None
