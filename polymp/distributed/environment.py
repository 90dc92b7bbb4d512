"""Reading a process's place in the run from its launcher's variables, and probing the machine."""

from __future__ import annotations

import os
import socket
import sys

from polymp.distributed import network, schedulers
from polymp.errors import SetupError
from polymp.registry import specs
from polymp.support import cgroups


def rank() -> int:
    # A lone OneFlow process sets RANK to -1, and its children inherit that.
    return _number("RANK", 0) if world_size() > 1 else 0


def world_size() -> int:
    return _number("WORLD_SIZE", 1)


def local_rank() -> int:
    return _number("LOCAL_RANK", 0)


def local_world_size() -> int:
    return _number("LOCAL_WORLD_SIZE", 1)


def master_port(name: str = "MASTER_PORT") -> int:
    port = schedulers.whole_number(name, required(name))
    if not 0 < port < 2**16:
        raise SetupError(f"{name} is {port}; it must be from 1 to 65535.")
    return port


def is_master_port_torchruns() -> bool:
    """Tell whether torchrun itself listens there, and not rank 0."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _number(name: str, default: int) -> int:
    return schedulers.whole_number(name, _value(name) or str(default))


def _value(name: str) -> str | None:
    """Read a variable under its usual name, or under the name that a framework's launcher uses."""
    names = [name, *(spec.launcher_variables.get(name, name) for spec in specs().values())]
    return next(filter(None, map(os.environ.get, names)), None)


def required(name: str) -> str:
    """Read a variable that a launcher must have set."""
    if os.environ.get(name):
        return os.environ[name]
    if name.startswith("MASTER_") and (task := schedulers.current_task()):
        meaning = "that node's address" if name == "MASTER_ADDR" else "a free port there"
        raise SetupError(
            f"{task.launcher} has started {task.size} tasks, but {name} is not set, so they cannot "
            f"meet on task 0's node. Set it in every task to {meaning}. For a run in each task, "
            f"set {schedulers.ALONE}=1."
        )
    raise SetupError(
        f"This process is one of several ranks, but {name} is not set. "
        "Start the ranks with `polymp launch`."
    )


def adopt_task() -> None:
    """Give a task of `srun` or `mpirun` the variables that `polymp launch` gives a rank.

    A launcher that runs inside the task has the last word. A meeting point that cannot be known
    stays unset, since the script may have joined the ranks itself; `required` refuses it otherwise.
    """
    task = schedulers.current_task()
    if task and os.environ.get("RANK") == "-1":
        _forget_lone_process()
    if not task or (_value("WORLD_SIZE") and (_value("RANK") or world_size() != task.size)):
        return
    if task.local_size == task.size:
        os.environ["MASTER_ADDR"] = network.LOOPBACK
    if task.job and not os.environ.get("MASTER_PORT"):
        port = network.port_for(task.job)
        if task.rank == 0:
            network.check_free(port, "Set MASTER_PORT to a free one.")
        os.environ["MASTER_PORT"] = str(port)
    os.environ.update(
        RANK=str(task.rank),
        WORLD_SIZE=str(task.size),
        LOCAL_RANK=os.environ.get("LOCAL_RANK") or str(task.local_rank),
        LOCAL_WORLD_SIZE=str(task.local_size),
    )


def _forget_lone_process() -> None:
    """Drop what a framework such as OneFlow sets when it finds no ranks, which children inherit."""
    is_local = os.environ.get("MASTER_ADDR") == network.LOOPBACK
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", *["MASTER_ADDR", "MASTER_PORT"] * is_local):
        os.environ.pop(name, None)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


def usable_cores() -> int:
    """Count the cores that this process may run on, within a container's or a job's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(min(cores, int(cgroups.cpu_limit() or cores)), 1)
