"""The process mesh: which rank this is, and the groups that it belongs to."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from polymp import _version
from polymp.distributed import environment, exits, stalls
from polymp.distributed.devices import resolve_device
from polymp.distributed.group import Group
from polymp.distributed.messages import check_same
from polymp.distributed.randomness import RandomStreams
from polymp.distributed.shared_memory.transport import chosen_transport, connect_shared
from polymp.distributed.watchdog import Watchdog
from polymp.errors import SetupError, check_integer, check_number
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.runtime import Transport
from polymp.interfaces.types import Array
from polymp.registry import backend, require

DEFAULT_TIMEOUT = 1800.0


@dataclass(frozen=True, eq=False)
class Mesh:
    """The layout of a run's ranks into data-, tensor- and pipeline-parallel groups, for one rank.

    `polymp.init` returns it. Each `*_group` offers the collectives over its ranks. Ranks count
    through the tensor groups first, then the data groups, then the pipeline stages, so that
    `rank == (pp_rank * dp_size + dp_rank) * tp_size + tp_rank`.

    Attributes:
        device: Where this rank computes: "cpu" or "cuda:N".
        sequence_parallel: Whether the tensor ranks split the positions between parallel layers.
        world_group: All ranks of the run.
        dp_group: The ranks that run the same part of the model on different data.
        tp_group: The ranks that split each parallel layer between them.
        pp_group: The ranks that form this rank's pipeline, one for each stage.

    Example:
        >>> mesh = polymp.current_mesh()
        >>> rows = np.arange(4)[mesh.dp_rank :: mesh.dp_size]  # this rank's share of the data
        >>> total = mesh.dp_group.all_reduce(polymp.tensor([rows.sum()]))
        >>> polymp.to_numpy(total).tolist()
        [6]
    """

    device: str
    sequence_parallel: bool
    world_group: Collectives
    dp_group: Collectives
    tp_group: Collectives
    pp_group: Collectives
    random: RandomStreams = field(repr=False)

    @property
    def rank(self) -> int:
        """This process's index among all ranks, from 0."""
        return self.world_group.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the run."""
        return self.world_group.size

    @property
    def dp_rank(self) -> int:
        """This rank's index in its data-parallel group, by which it picks its share of the data."""
        return self.dp_group.rank

    @property
    def dp_size(self) -> int:
        """The number of data-parallel replicas."""
        return self.dp_group.size

    @property
    def tp_rank(self) -> int:
        """This rank's index in its tensor-parallel group."""
        return self.tp_group.rank

    @property
    def tp_size(self) -> int:
        """The number of ranks that split each parallel layer."""
        return self.tp_group.size

    @property
    def pp_rank(self) -> int:
        """The pipeline stage that this rank runs, from 0."""
        return self.pp_group.rank

    @property
    def pp_size(self) -> int:
        """The number of pipeline stages."""
        return self.pp_group.size


@dataclass
class _Process:
    """This process's connections to the other ranks, which later meshes reuse."""

    device: str
    timeout: float
    rank: int
    world_size: int
    groups: dict[tuple[tuple[int, ...], ...], Group] = field(default_factory=dict)
    watchdog: Watchdog = field(default_factory=Watchdog)

    def group(self, partition: Array) -> Group:
        """Return this rank's group, where each row of `partition` lists the ranks of one group."""
        key = tuple(tuple(row) for row in partition.tolist())
        if key not in self.groups:
            ranks = next(row for row in key if self.rank in row)
            runtime, is_alone = backend().runtime, len(ranks) == 1
            group = self._make_group(None if is_alone else runtime.connect(key), ranks, self.device)
            if self.device != "cpu" and not is_alone and (hosts := runtime.connect_hosts(key)):
                group.on_host = self._make_group(hosts, ranks, "cpu")
            self.groups[key] = group
        return self.groups[key]

    def _make_group(
        self, transport: Transport | None, ranks: tuple[int, ...], device: str
    ) -> Group:
        """Build a group on the framework's transport, or on shared memory if its ranks can."""
        group = Group(ranks, ranks.index(self.rank), transport, device)
        if transport is None:
            return group
        if transport.needs_watchdog:
            self.watchdog.start(self.rank, self.timeout)
            group.timing = functools.partial(self.watchdog.timing, mark=transport.mark)
        if not self.groups:  # first of all, since another version may speak another protocol
            check_same(group, {"polymp's version": _version.__version__})
        shared = connect_shared(group, self.timeout)
        return Group(ranks, group.rank, shared, device) if shared else group


_process: _Process | None = None
_mesh: Mesh | None = None
_alone: ContextVar[Mesh | None] = ContextVar("polymp_alone", default=None)


def init(
    *,
    seed: int = 0,
    tp: int = 1,
    pp: int = 1,
    sequence_parallel: bool = False,
    device: str | None = None,
    timeout: float | None = None,
) -> Mesh:
    """Join the other ranks, seed the random streams and return the mesh.

    Every rank calls it, before it builds a model. It is optional in a single process, and may be
    called again for a new seed or layout.

    Args:
        seed: Decides the initial weights of `polymp.nn` layers, and seeds the framework.
        tp: How many ranks split each parallel layer.
        pp: How many pipeline stages there are. The ranks that remain are data parallel.
        sequence_parallel: Let the tensor ranks split the positions between parallel layers.
        device: "cpu", "cuda" (the card with the local rank's number) or "cuda:N". By default a
            card, if there is one. If there are fewer cards than ranks, the default is to share them
            where the backend can, and otherwise the CPU.
        timeout: How many seconds a rank waits for the others; 1800 by default.

    Raises:
        SetupError: An argument is out of range, the number of ranks is no multiple of `tp * pp`,
            the ranks disagree on the layout, the backend does not support it, the named card is
            missing, or a later call asks for another `device` or `timeout`.
        CollectiveError: Another rank ends or is late while the groups are formed.

    Example:
        >>> mesh = polymp.init(seed=1)
        >>> mesh.rank, mesh.world_size
        (0, 1)
    """
    check_integer("seed", seed, 0)
    mesh = _build(_join(device, timeout), seed, tp, pp, sequence_parallel)
    mesh.random.seed_framework()
    return mesh


def current_mesh() -> Mesh:
    """Return the mesh of the last `polymp.init`, or else build a default one.

    The default mesh has seed 0 and makes all ranks data parallel. Building it joins the other
    ranks, so every rank must get here.

    Raises:
        SetupError: The default mesh cannot be built, as when a launcher's variables are missing.

    Example:
        >>> mesh = polymp.init()
        >>> polymp.current_mesh() is mesh
        True
    """
    if _mesh is not None:
        return _alone.get() or _mesh
    mesh = _build(_join(None, None), seed=0, tp=1, pp=1, sequence_parallel=False)
    if mesh.world_size > 1:  # a lone process keeps the seed that its user gave the framework
        mesh.random.seed_framework()
    return mesh


@contextlib.contextmanager
def running_alone() -> Iterator[Mesh]:
    """Make the current mesh, in this thread, one in which this rank is the only one."""
    mesh = current_mesh()
    solo = Group((mesh.rank,), 0, None, mesh.device)
    alone = Mesh(mesh.device, False, solo, solo, solo, solo, mesh.random)
    token = _alone.set(alone)
    try:
        yield alone
    finally:
        _alone.reset(token)


def check_layout(world_size: int, tp: int, pp: int, sequence_parallel: bool) -> None:
    """Refuse a layout that does not fit this number of ranks."""
    check_integer("tp", tp)
    check_integer("pp", pp)
    if world_size % (tp * pp):
        raise SetupError(
            f"tp={tp} and pp={pp} need a multiple of {tp * pp} ranks, but there are {world_size}. "
            f"Start them with --nproc {tp * pp}."
        )
    if sequence_parallel and tp == 1:
        raise SetupError("Sequence parallel splits over the tensor ranks, so tp must be above 1.")


def check_device(device: str | None) -> None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise SetupError(f'device is {device!r}; it must be "cpu", "cuda" or "cuda:N".')


def _build(process: _Process, seed: int, tp: int, pp: int, sequence_parallel: bool) -> Mesh:
    global _mesh
    check_layout(process.world_size, tp, pp, sequence_parallel)
    for feature, size in ("tensor_parallel", tp), ("pipeline", pp):
        if size > 1:
            require(feature, process.device)
    grid = np.arange(process.world_size).reshape(pp, -1, tp)
    world = process.group(grid.reshape(1, -1))
    check_same(world, {"tp": tp, "pp": pp, "sequence_parallel": sequence_parallel})
    stages, data, tensor = (
        process.group(np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis]))
        for axis in range(3)
    )
    random = RandomStreams(seed, data.rank, world.rank)
    _mesh = Mesh(process.device, sequence_parallel, world, data, tensor, stages, random)
    return _mesh


def _join(device: str | None, timeout: float | None) -> _Process:
    """Connect to the other ranks on the first call. Later calls must agree with its settings."""
    global _process
    if timeout is not None:
        check_number("timeout", timeout, bounds="()")
    check_device(device)
    if _process is None:
        environment.adopt_task()
        device, timeout = resolve_device(device), timeout or DEFAULT_TIMEOUT
        chosen_transport()
        stalls.listen()
        _process = _Process(device, timeout, *backend().runtime.start(device, timeout))
        if device != "cpu" and _process.world_size > 1:  # NCCL's clean-up waits for other ranks
            exits.limit_clean_up_after_failure()
    elif device is not None and resolve_device(device) != _process.device:
        raise SetupError(_too_late("device", device, _process.device))
    elif timeout not in (None, _process.timeout) and _process.world_size > 1:
        raise SetupError(_too_late("timeout", timeout, _process.timeout))
    return _process


def _too_late(setting: str, asked: object, used: object) -> str:
    return (
        f"{setting} is {asked!r}, but this process already uses {used!r}. "
        "Call polymp.init before anything else in polymp."
    )
