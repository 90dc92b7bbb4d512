"""Replaying a whole step on one card as a CUDA graph, without its Python.

The captured step reads everything that varies from tensors: the batch, the micro-batches' shares,
each group's rate, the loss scale and Adam's count. It clips, and decides whether to skip, on
the card.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

import numpy as np

from polymp.engine.batches import GlobalBatch
from polymp.engine.captured_step import CapturedStep
from polymp.engine.compiling.notices import Notices
from polymp.engine.contract import StepOutcome
from polymp.engine.job import Job
from polymp.engine.passes import Passes
from polymp.engine.reduction import Reduction
from polymp.engine.updater import Updater
from polymp.errors import PolympError, SetupError
from polymp.interfaces.compiler import NotCompilable
from polymp.interfaces.types import Tensor
from polymp.native import walking
from polymp.native.patching import is_wrapped
from polymp.native.saved_buffers import SavedBuffers
from polymp.native.snapshot import Snapshot
from polymp.parallel.zero.stage import ZeroStage
from polymp.registry import backend

_CAPTURES = 8
# Kernels that sum with atomics differ from run to run, and FP8 rounding magnifies that.
_TOLERANCE = 2e-2


class Replay:
    """The engine's part that decides when to capture a step, and when the capture still holds."""

    def __init__(
        self, job: Job, zero: ZeroStage, passes: Passes, reduction: Reduction, updater: Updater
    ) -> None:
        self._job, self._updater = job, updater
        self._parts = job, zero, passes, reduction, updater
        self._is_wanted = job.compiling.replay is not False
        self._notices = Notices(is_strict=job.compiling.replay is True)
        self._captures, self._is_expired = 0, False
        self._captured: CapturedStep | None = None
        self._captured_form: Hashable = None
        self._last_form: Hashable = None
        self._assumed: tuple[Snapshot, list[walking.Slot], Hashable] | None = None

    @property
    def is_active(self) -> bool:
        return self._captured is not None

    def expire(self) -> None:
        """Capture the step anew, in case its Python has read something that no snapshot sees."""
        self._is_expired = True

    def step(self, batch: GlobalBatch, lr: float, loss_scale: float) -> StepOutcome | None:
        """The outcome of a replayed step, or None if the engine must take this one itself."""
        if not self._is_wanted:
            return None
        if self._job.optimization.groups:
            self._updater.take_native_state()
        form = batch.own.rows, batch.own.layout(), tuple(map(bool, batch.counts))
        repeats, self._last_form = form == self._last_form, form
        if self._captured and form != self._captured_form:
            # One odd batch, such as the last of an epoch, is not worth a capture.
            if not repeats or self._captures >= _CAPTURES:
                self._notices.warn_once("shape", _OTHER_SHAPE)
                return None
            self._captured = None
        if self._captured and not self._still_holds(self._captured):
            self._captured = None  # its memory is needed for the next
        if not self._captured or self._is_expired:
            is_audit, self._captured, self._is_expired = bool(self._captured), None, False
            self._captured, self._captured_form = (
                self._try_capture(batch, loss_scale, is_audit),
                form,
            )
        return self._captured.step(batch, loss_scale) if self._captured else None

    def _still_holds(self, captured: CapturedStep) -> bool:
        assert self._assumed is not None
        state, slots, memory = self._assumed
        return state.is_current() and self._memory_of(slots) == memory and captured.counts_agree()

    def _try_capture(
        self, batch: GlobalBatch, loss_scale: float, is_audit: bool
    ) -> CapturedStep | None:
        job = self._job
        is_known = _runs_only_known_python(job) and not job.optimization.is_quantized
        if job.compiling.replay is None and not is_known:
            self._is_wanted = False
            if self._captures:
                self._notices.warn_once("hook", _NOW_UNKNOWN)
            return None
        try:
            if self._captures >= _CAPTURES and not is_audit:
                raise NotCompilable(
                    f"its weights, Python values or optimizer's settings changed {_CAPTURES} times"
                )
            _check_optimizer(job)
            captured = self._capture(batch, loss_scale)
        except NotCompilable as refusal:
            problem = f"The step cannot be replayed: {refusal}."
            if self._notices.is_strict and not self._captures:
                raise SetupError(f"{problem} Leave replay= out.") from refusal.__cause__
            self._is_wanted = False
            self._notices.warn_once("refused", f"{problem} It runs eagerly.")
            return None
        self._captures += not is_audit
        slots, state = walking.slots(job.model), Snapshot(model=job.model, loss_fn=job.loss_fn)
        self._assumed = state, slots, self._memory_of(slots)
        return captured

    def _capture(self, batch: GlobalBatch, loss_scale: float) -> CapturedStep:
        """Capture a step, and compare it with the eager one. Both skip their update."""
        random = self._job.mesh.random
        captured, start = CapturedStep(*self._parts, batch, loss_scale), random.snapshot()
        with self._as_a_trial():
            expected = captured.rehearse()
            draws = bool(random.streams_drawn_since(start))

        def refuse_if_it_draws() -> None:
            if draws:
                raise NotCompilable("recomputation with dropout resets the generator from the host")

        try:
            with self._as_a_trial(), random.without_snapshots(refuse_if_it_draws):
                captured.capture()
        except PolympError:
            raise
        except Exception as error:
            raise NotCompilable(str(error).strip().partition("\n")[0].rstrip(".")) from error
        with self._as_a_trial():
            actual = captured.rehearse()
        finite = np.isfinite(expected)
        if not np.allclose(actual[finite], expected[finite], rtol=_TOLERANCE, atol=1e-6):
            raise NotCompilable(f"it gave {actual.tolist()} for the eager {expected.tolist()}")
        return captured

    @contextlib.contextmanager
    def _as_a_trial(self) -> Iterator[None]:
        """Put back the buffers and the random state afterwards."""
        random, buffers = self._job.mesh.random, SavedBuffers(row.layer for row in self._job.roles)
        try:
            with random.rewound(random.snapshot()):
                yield
            if replaced := buffers.replaced():
                raise NotCompilable(f"it puts a new tensor in the place of {replaced[0]}")
        finally:
            buffers.restore()

    def _memory_of(self, slots: list[walking.Slot]) -> Hashable:
        """What a capture assumes of the tensors that outlive a step. Their values may change."""
        job, compiler = self._job, self._job.compiling.compiler
        assert compiler is not None
        own = [slot.tensor for slot in slots]
        moments = [each for state in self._updater.states.values() for each in state.moments]
        fp8 = job.casting.fp8.records.values() if job.casting.fp8 else ()
        records = [record for linear in fp8 for record in linear.values()]
        outliving: list[Tensor] = [*own, *moments, *(record.scale for record in records)]
        return (
            tuple(map(compiler.address, outliving)),
            tuple(map(backend().autograd.requires_grad, own)),
            tuple(map(compiler.gradient_hooks, own)),
            backend().modules.has_hooks(job.model),
            tuple(record.uses_history for record in records),
            job.mesh.random.drops,
            tuple(group.form for group in job.optimization.groups),
        )


_OTHER_SHAPE = (
    "A batch has another shape than the replayed step, so that step runs eagerly. Pad batches to "
    "one shape, or drop an epoch's last one."
)
_NOW_UNKNOWN = "The model has a new hook or layer, which a replay would skip. It runs eagerly."


def _check_optimizer(job: Job) -> None:
    native = job.optimization.native
    if native and native.other_algorithm:
        raise NotCompilable(f"{native.name} runs in Python, since {native.other_algorithm}")
    if job.optimization.is_quantized:
        raise NotCompilable("its optimizer has 8-bit state")
    if not all(group.is_plain for group in job.optimization.groups):
        raise NotCompilable("its optimizer adds a penalty to the gradients, or clips them itself")


def _runs_only_known_python(job: Job) -> bool:
    """Whether all the code in a step is polymp's own, so that skipping it loses nothing."""
    compiler = job.compiling.compiler
    if compiler is None or any(compiler.gradient_hooks(weight.tensor) for weight in job.weights):
        return False
    layers = (row.author == "polymp" and not is_wrapped(row.layer) for row in job.roles)
    return not job.runs_user_code and all(layers)
