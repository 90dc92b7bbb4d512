"""Recognising a process that `srun` or `mpirun` has started as one of several tasks."""

from __future__ import annotations

import os
from dataclasses import dataclass

from polymp.errors import SetupError

ALONE = "POLYMP_ALONE"
# What Open MPI, MVAPICH and Hydra (MPICH, Intel MPI) call the first four fields of a `Task`.
_FIELDS = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
_MPI_VARIABLES = (
    [f"OMPI_COMM_WORLD_{field}" for field in _FIELDS],
    [f"MV2_COMM_WORLD_{field}" for field in _FIELDS],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
)
_SLURM_VARIABLES = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")


@dataclass(frozen=True)
class Task:
    """A process's place among those that one command started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    launcher: str
    job: str | None
    """A name that all these tasks share and no others have, if the launcher gives one."""


def current_task() -> Task | None:
    """Return this process's place, or None if it is the only task or was told to run alone."""
    if whole_number(ALONE, os.environ.get(ALONE) or "0"):
        return None
    # MPI comes first, since inside a Slurm job it starts its own daemons with srun.
    task = _mpi_task() or _slurm_task()
    return task if task and task.size > 1 else None


def whole_number(name: str, value: str) -> int:
    if not value.strip().isdecimal():
        raise SetupError(f"{name} is {value!r}; it must be a whole number.")
    return int(value)


def _mpi_task() -> Task | None:
    for names in _MPI_VARIABLES:
        if all(map(os.environ.get, names)):
            rank, size, local_rank, local_size = (whole_number(n, os.environ[n]) for n in names)
            job = os.environ.get("PMIX_NAMESPACE") if names[0].startswith("OMPI") else None
            return Task(rank, size, local_rank, local_size, "mpirun", job)
    return None


def _slurm_task() -> Task | None:
    """Count the tasks of the step. SLURM_NTASKS is set for the lone script of `sbatch` too."""
    if not all(map(os.environ.get, (*_SLURM_VARIABLES, "SLURM_GTIDS"))) or _is_typed_into_a_task():
        return None
    rank, size, local_rank = (whole_number(name, os.environ[name]) for name in _SLURM_VARIABLES)
    local_size = len(os.environ["SLURM_GTIDS"].split(","))
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1" and local_size != size:
        return None  # a batch script has inherited the variables of the step that submitted it
    job = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    return Task(rank, size, local_rank, local_size, "srun", job)


def _is_typed_into_a_task() -> bool:
    """Tell a command in the shell of `srun --pty bash`, which no other task runs.

    The tasks of a further `srun` in that shell inherit its variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True
