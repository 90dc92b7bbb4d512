"""Telling OneFlow of the other ranks, which it joins while it is imported."""

from __future__ import annotations

import os
import sys

from polymp.distributed import environment, listening, network, schedulers
from polymp.errors import SetupError
from polymp_oneflow import SPEC


def describe_run() -> None:
    """Set the variables that OneFlow reads. If one is missing, it lets each rank run alone."""
    environment.adopt_task()
    if not (flow := sys.modules.get("oneflow")):
        _prepare_import()
    elif flow.env.get_world_size() > 1:
        if not listening.is_confined():
            listening.refuse(SPEC, "OneFlow was imported before polymp.init() was called")
    elif environment.world_size() > 1 and (task := schedulers.current_task()):
        raise SetupError(
            f"{task.launcher} has started {task.size} tasks, but OneFlow was imported before "
            "polymp could tell it so. Call polymp.init() before `import oneflow`, or start the "
            f"ranks with `polymp launch`. For a run in each task, set {schedulers.ALONE}=1."
        )


def _prepare_import() -> None:
    if environment.world_size() == 1:  # even then it listens for a moment
        listening.confine(SPEC, network.LOOPBACK)
        return
    environment.required("RANK")
    host = os.environ["MASTER_ADDR"] = listening.confine(SPEC, environment.required("MASTER_ADDR"))
    network.require_ipv4(host, "OneFlow")
    if environment.rank() == 0:
        network.check_free(environment.master_port(), "Set MASTER_PORT to a free one.")
    elif schedulers.current_task():  # finding no server costs 10 s
        network.wait_for_rank_zero(host, environment.master_port())
