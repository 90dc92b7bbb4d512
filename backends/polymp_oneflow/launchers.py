"""Telling OneFlow of the other ranks, which it joins while it is imported."""

from __future__ import annotations

import os
import sys

from polymp.distributed import environment, network, schedulers
from polymp.errors import SetupError


def describe_run() -> None:
    """Set the variables that OneFlow reads. If one is missing, it lets each rank run alone."""
    environment.adopt_task()
    if environment.world_size() == 1:
        return
    if not (flow := sys.modules.get("oneflow")):
        for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
            environment.required(name)
        if environment.rank() and schedulers.current_task():  # finding no server costs 10 s
            network.wait_for_rank_zero(os.environ["MASTER_ADDR"], environment.master_port())
    elif flow.env.get_world_size() == 1 and (task := schedulers.current_task()):
        raise SetupError(
            f"{task.launcher} has started {task.size} tasks, but OneFlow was imported before "
            "polymp could tell it so. Call polymp.init() before `import oneflow`, or start the "
            f"ranks with `polymp launch`. For a run in each task, set {schedulers.ALONE}=1."
        )
