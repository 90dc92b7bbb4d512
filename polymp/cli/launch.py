"""`polymp launch`, and how the other commands start their own ranks."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Protocol

import typer

from polymp import registry
from polymp.distributed import environment, schedulers
from polymp.distributed.shared_memory.transport import chosen_transport
from polymp.errors import SetupError, check_integer
from polymp.launch import supervisor
from polymp.launch.cluster import Cluster


class Inheritance(Protocol):
    """An open file that a command passes to the ranks that it starts, such as its tokens."""

    def hand_down(self) -> int:
        """Return the file descriptor that every rank inherits."""


def launch(
    script: Annotated[str, typer.Argument(help="A Python script, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to it.")] = None,
    nproc: Annotated[int, typer.Option(help="How many ranks to start on this node.")] = 1,
    nnodes: Annotated[int, typer.Option(help="How many nodes run this command.")] = 1,
    node_rank: Annotated[int, typer.Option(help="Which of them this is, from 0.")] = 0,
    master_addr: Annotated[str | None, typer.Option(help="Node 0's name or address.")] = None,
    master_port: Annotated[
        int | None, typer.Option(help="A free port there.", show_default="29500; any on one node")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
) -> None:
    """Run a script as several ranks, and end them all if one fails."""
    check_integer("--nproc", nproc)
    cluster = Cluster(nnodes, node_rank, master_addr, master_port)
    if not (module or Path(script).is_file()):
        raise SetupError(f"The script {script} is not a file.")
    command = [sys.executable, "-m", "polymp.launch.rank", *["-m"] * module, script]
    command += arguments or ()
    check_start()
    if nnodes == 1 and (task := schedulers.current_task()) and task.rank == 0:
        print(
            f"polymp: {task.launcher} has started {task.size} tasks, and each launches a run of "
            "its own. To join them, give --nnodes, --node-rank and --master-addr.",
            file=sys.stderr,
        )
    raise typer.Exit(supervisor.launch(command, nproc, cluster))


def check_start() -> None:
    """Refuse a wrong backend or transport once, before every rank would fail on it."""
    registry.selected()
    chosen_transport()


def count_ranks(nproc: int | None, default: int) -> int:
    """Return how many ranks a command has, whether it starts them or is already one of them."""
    if nproc is not None:
        check_integer("--nproc", nproc)
    environment.adopt_task()
    started = environment.world_size()
    if started > 1 and nproc not in (None, started):
        raise SetupError(f"--nproc is {nproc}, but a launcher has already started {started} ranks.")
    return started if started > 1 else nproc or max(default, 1)


def ranks_here(count: int) -> int:
    """Return how many of a command's `count` ranks are on this machine."""
    return environment.local_world_size() if environment.world_size() > 1 else count


def become_ranks(count: int, *handed_down: Inheritance) -> None:
    """Run this same command as `count` ranks and exit. Return if alone, or already a rank.

    What is handed down stays open here too, so a lock on it holds until the ranks have ended.
    """
    check_start()
    if count > 1 and environment.world_size() == 1:
        command = [sys.executable, "-m", "polymp", *sys.argv[1:]]
        descriptors = [each.hand_down() for each in handed_down]
        raise typer.Exit(supervisor.launch(command, count, shared_fds=descriptors))
