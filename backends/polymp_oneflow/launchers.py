"""Telling OneFlow of the other ranks, which it joins while it is imported."""

from __future__ import annotations

import os
import sys

from polymp.distributed import environment, schedulers
from polymp.errors import SetupError


def describe_run() -> None:
    """Set the variables that OneFlow reads. If one is missing, it lets each rank run alone."""
    if "oneflow" not in sys.modules:
        environment.adopt_task()
        if environment.world_size() > 1:
            for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
                environment.required(name)
    # OneFlow leaves this rank behind when it has found no others.
    elif os.environ.get("RANK") == "-1" and (task := schedulers.current_task()):
        raise SetupError(
            f"{task.launcher} has started {task.size} tasks, but OneFlow was imported before "
            "polymp could tell it so. Call polymp.init() before `import oneflow`, or start the "
            f"ranks with `polymp launch`. For a run in each task, set {schedulers.ALONE}=1."
        )
