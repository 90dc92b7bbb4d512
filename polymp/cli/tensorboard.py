"""Writing scalars for TensorBoard."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polymp.errors import import_extra

_FLUSH_SECONDS = 5


class Scalars:
    """A TensorBoard event file, for a run whose first logged step is `first_step`."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._events = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard")
        writers = import_extra("tensorboard.summary.writer.event_file_writer", "tensorboard")
        self._writer = writers.EventFileWriter(str(folder), flush_secs=_FLUSH_SECONDS)
        # Hides what an earlier run logged after the checkpoint that this one resumes.
        self._add(first_step, session_log={"status": "START"})

    def write(self, step: int, values: Mapping[str, float]) -> None:
        tagged = [{"tag": name, "simple_value": float(value)} for name, value in values.items()]
        self._add(step, summary={"value": tagged})

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **content))
