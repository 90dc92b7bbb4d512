"""Starting the right engine, and handing over to another if a graph cannot run the model."""

from __future__ import annotations

import pkgutil
import warnings
from collections.abc import Callable
from typing import TypeVar, cast

from polymp import registry
from polymp.engine.contract import Engine
from polymp.engine.eager import EagerEngine
from polymp.engine.graph_contract import MOST_COMPILES, GraphEngine, TooManyGraphs
from polymp.engine.job import Job
from polymp.engine.resuming import Resumption
from polymp.errors import SetupError
from polymp.interfaces.compiler import NotCompilable
from polymp.training.settings import has_graph

_Result = TypeVar("_Result")


class Engines:
    """A job's `current` engine: the `required` one, or else the backend's graph if it has one.

    A graph that nobody required gives way to the eager engine when it cannot run a step. Any graph
    does so after too many compiles. The optimizer's state goes along.
    """

    def __init__(self, job: Job, required: str | None) -> None:
        self._job, self._may_turn_eager = job, required is None
        self._model_changes = 0
        uses_graph = has_graph(job.mesh.device) and required != "eager"
        self.current: Engine = _graph_engine(job) if uses_graph else EagerEngine(job)

    def run(self, action: Callable[[Engine], _Result]) -> _Result:
        try:
            return action(self.current)
        except NotCompilable as refusal:
            if not (self._may_turn_eager or isinstance(refusal, TooManyGraphs)):
                advice = 'Trainer(engine="eager") runs the model without a graph.'
                raise SetupError(f"{refusal} {advice}") from refusal.__cause__
            reason = str(refusal)
        graph = cast(GraphEngine, self.current)
        state = graph.release()
        self.current = EagerEngine(self._job)
        self.current.prepare_load(state)()
        del state
        try:
            return action(self.current)
        except Exception:
            # Then the fault was not the graph's. It stays, unless weights were sharded meanwhile.
            if self._job.zero < 3 and self._job.mesh.pp_size == 1:
                self.current = graph
            raise
        finally:
            if self.current is not graph:
                _warn_of_eager(reason)

    def follow(self, changed_job: Callable[[], Job]) -> None:
        """Go on with a model whose layers or trainable weights have changed. It is collective.

        If `changed_job` raises, nothing is lost.
        """
        if isinstance(self.current, EagerEngine):
            self._job = changed_job()
            self.current.follow(self._job)
            return
        state = cast(GraphEngine, self.current).release()
        self._job = changed_job()
        self._model_changes += 1
        stays_a_graph = self._model_changes <= MOST_COMPILES
        self.current = _graph_engine(self._job) if stays_a_graph else EagerEngine(self._job)
        self.current.prepare_load(state)()
        if not stays_a_graph:
            _warn_of_eager(
                f"The model's layers or trainable weights have changed {self._model_changes} "
                "times, and each change needs a new graph."
            )

    def load(self, resumption: Resumption) -> None:
        self.run(resumption.apply)


def _graph_engine(job: Job) -> GraphEngine:
    engine: GraphEngine = pkgutil.resolve_name(str(registry.selected().graph_engine))(job)
    return engine


def _warn_of_eager(reason: str) -> None:
    warnings.warn(f"{reason} The trainer runs eagerly.", stacklevel=4)
