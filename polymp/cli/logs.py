"""The files in which `polymp train` keeps its figures: JSON Lines, and TensorBoard's."""

from __future__ import annotations

import json
import math
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from polymp.errors import SetupError, import_extra


class Log(Protocol):
    """A log of a run whose next step is `first_step`. A failed write raises `OSError`."""

    def __init__(self, path: Path, first_step: int, /) -> None: ...
    def initial_validation(self, loss: float) -> None: ...
    def step(self, step: int, values: Mapping[str, float]) -> None: ...
    def plan(self, plan: Mapping[str, Any]) -> None: ...
    def close(self) -> None: ...


def check_is_log(path: Path | None) -> None:
    """Refuse to write over a file that is no earlier log."""
    if path and path.is_file() and not path.is_relative_to("/dev"):
        with path.open("rb") as file:
            if not b'{"step": '.startswith(file.read(9)):
                raise SetupError(f"--log is {path}, which holds something else. Choose another.")


class JsonLog:
    """A line of JSON for each step. A resumed run adds to the file."""

    def __init__(self, path: Path, first_step: int) -> None:
        # A kill or a full disk may have cut the last line short.
        is_cut = first_step > 1 and path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
        self._file = path.open("a" if first_step > 1 else "w", buffering=1)
        self._file.write("\n" * is_cut)
        self._waiting: dict[str, float] = {}

    def initial_validation(self, loss: float) -> None:
        self._waiting["initial_val_loss"] = loss  # so that every line with a step has a loss

    def step(self, step: int, values: Mapping[str, float]) -> None:
        values, self._waiting = {**values, **self._waiting}, {}
        # JSON has no infinity or NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        print(json.dumps({"step": step, **finite}), file=self._file)

    def plan(self, plan: Mapping[str, Any]) -> None:
        print(json.dumps({"plan": plan}), file=self._file)

    def close(self) -> None:
        self._file.close()


class TensorBoardLog:
    """An event file, written in the caller's thread so that a full disk raises there."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._events = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard")
        records = import_extra("tensorboard.summary.writer.record_writer", "tensorboard")
        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._writer = records.RecordWriter((folder / name).open("wb"))
        self._add(0, file_version="brain.Event:2")
        # Hides what an earlier run logged after the checkpoint that this one resumes.
        self._add(first_step if first_step > 1 else 0, session_log={"status": "START"})

    def initial_validation(self, loss: float) -> None:
        self.step(0, {"val_loss": loss})

    def step(self, step: int, values: Mapping[str, float]) -> None:
        tagged = [{"tag": name, "simple_value": float(value)} for name, value in values.items()]
        self._add(step, summary={"value": tagged})

    def plan(self, plan: Mapping[str, Any]) -> None:
        """TensorBoard gets only numbers."""

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        event = self._events.Event(wall_time=time.time(), step=step, **content)
        self._writer.write(event.SerializeToString())
        self._writer.flush()
