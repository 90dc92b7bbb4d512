"""The engine's part that compiles layers, and the loss of a language model's head."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from polymp.engine.compiling.fp8 import LayerScaling
from polymp.engine.compiling.layer import CompiledLayer, SharedContext
from polymp.engine.compiling.notices import Notices
from polymp.engine.compiling.programs import CheckedProgram, Programs
from polymp.engine.job import Job
from polymp.engine.recompute import Recomputation
from polymp.interfaces.compiler import NotCompilable, TensorFunction
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.patching import Patches
from polymp.numerics.fusion import fusing_with
from polymp.ops._indices import DeferredIndexChecks
from polymp.parallel import transformers
from polymp.parallel.zero.stage import ZeroStage
from polymp.registry import backend
from polymp.support.listing import abridged


class Compilation:
    """Compiles the job's chosen layers on this rank's stage. Without any, it does nothing."""

    def __init__(self, job: Job, zero: ZeroStage) -> None:
        self._job, self._shared = job, None
        self._layers: list[CompiledLayer] = []
        self._fused: dict[Hashable, CheckedProgram | None] = {}
        self._is_announced = job.mesh.rank > 0
        settings = job.compiling
        if not (settings.layers and settings.compiler):
            return
        programs = Programs(settings.compiler, job.mesh, job.casting.policy)
        self._shared = SharedContext(programs, zero, job.mesh.random, Notices(settings.is_required))
        chain = job.stages.chains[job.mesh.pp_rank]
        own = {id(inner) for layer in chain for inner in walking.distinct_layers(layer)}
        self._layers = [
            CompiledLayer(name, layer, LayerScaling(job.casting.fp8, layer), self._shared)
            for name, layer in settings.layers.items()
            if id(layer) in own
        ]

    def layer_names(self) -> list[str]:
        return [each.name for each in self._layers if each.is_compiled]

    def patch(self, patches: Patches) -> None:
        if not self._shared:
            return
        transformers.turn_off_cache(patches)
        for each in self._layers:
            each.rounded = self._only_used_rounded(each.layer)
            patches.wrap(each.layer, each)
            # A trace would optimise the layer's own checkpointing away.
            recomputes = transformers.turn_off_checkpointing(patches, each.layer)
            if recomputes and each.name not in self._job.recompute:
                Recomputation({each.name: each.layer}, self._job.mesh.random).patch(patches)

    @contextlib.contextmanager
    def running(self, index_checks: DeferredIndexChecks, eagerly: bool) -> Iterator[None]:
        """Entered around the passes of a step. A step that is recorded runs `eagerly`."""
        if not self._shared or eagerly:
            yield
            return
        self._announce()
        self._shared.index_checks = index_checks
        try:
            with fusing_with(self._run_fused):
                yield
        finally:
            self._shared.index_checks = None

    def expire(self) -> None:
        """Have each layer compare its program with the eager code again, and retrace if need be."""
        for each in self._layers:
            each.expire()

    def note_step(self) -> None:
        """After a training step, a layer that cannot be compiled no longer ends the run."""
        if self._shared:
            self._shared.notices.is_strict = False

    def _only_used_rounded(self, block: Module) -> dict[int, str]:
        """Only of polymp's own layers is it known what their code does with a weight."""
        roles, casting = self._job.roles, self._job.casting
        layers = walking.distinct_layers(block)
        if any(roles[x].author != "polymp" or backend().modules.has_hooks(x) for x in layers):
            return {}
        slots = [slot for slot in walking.slots(block) if slot.is_parameter]
        exact = {
            id(slot.tensor)
            for slot in slots
            if not roles[slot.owner].only_multiplies
            or casting.precision_of(slot.owner) not in ("bf16", "fp16")
        }
        return {id(s.tensor): casting.policy.dtype for s in slots if id(s.tensor) not in exact}

    def _announce(self) -> None:
        if not self._is_announced:
            names = abridged([name or "the model" for name in self._job.compiling.layers], 3)
            print(f"polymp: Compiling {names} (the first step takes longer)", file=sys.stderr)
            self._is_announced = True

    def _run_fused(
        self, function: TensorFunction, inputs: Sequence[Tensor], constants: dict[str, Any]
    ) -> Sequence[Tensor]:
        assert self._shared is not None
        programs, bound = self._shared.programs, functools.partial(function, **constants)
        free_dims = [0] * len(inputs)
        key = function, *constants.items(), *map(programs.compiler.describe, inputs, free_dims)
        if key not in self._fused:
            try:
                self._fused[key] = programs.checked(bound, inputs, free_dims)
            except NotCompilable as refusal:
                self._shared.notices.refuse("The loss", refusal)
                self._fused[key] = None
        checked = self._fused[key]
        return checked.program(bound, inputs) if checked else bound(*inputs)
