"""The process mesh: which rank this is, and the groups that it belongs to."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import numpy as np

from polymp import _version
from polymp.distributed import stalls
from polymp.distributed.devices import resolve_device
from polymp.distributed.group import Group
from polymp.distributed.messages import check_same
from polymp.distributed.randomness import RandomStreams
from polymp.distributed.shared_memory.transport import chosen_transport, connect_shared
from polymp.errors import SetupError, check_integer, check_number
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.runtime import Transport
from polymp.interfaces.types import Array
from polymp.registry import backend, require

DEFAULT_TIMEOUT = 1800.0


@dataclass(frozen=True, eq=False)
class Mesh:
    """What `polymp.init` returns. Each `*_group` offers the collectives over its ranks.

    Ranks count through the tensor groups first, then the data groups, then the pipeline stages.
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
        return self.world_group.rank

    @property
    def world_size(self) -> int:
        return self.world_group.size

    @property
    def dp_rank(self) -> int:
        return self.dp_group.rank

    @property
    def dp_size(self) -> int:
        return self.dp_group.size

    @property
    def tp_rank(self) -> int:
        return self.tp_group.rank

    @property
    def tp_size(self) -> int:
        return self.tp_group.size

    @property
    def pp_rank(self) -> int:
        return self.pp_group.rank

    @property
    def pp_size(self) -> int:
        return self.pp_group.size


@dataclass
class _Process:
    """The connections of this process, which outlive a mesh."""

    device: str
    timeout: float
    rank: int
    world_size: int
    groups: dict[tuple[tuple[int, ...], ...], Group] = field(default_factory=dict)

    def group(self, partition: Array) -> Group:
        """This rank's group, among the rows of `partition`."""
        key = tuple(tuple(row) for row in partition.tolist())
        if key not in self.groups:
            ranks = next(row for row in key if self.rank in row)
            runtime, is_alone = backend().runtime, len(ranks) == 1
            group = self._over(None if is_alone else runtime.connect(key), ranks, self.device)
            if self.device != "cpu" and not is_alone and (hosts := runtime.connect_hosts(key)):
                group.on_host = self._over(hosts, ranks, "cpu")
            self.groups[key] = group
        return self.groups[key]

    def _over(self, transport: Transport | None, ranks: tuple[int, ...], device: str) -> Group:
        group = Group(ranks, ranks.index(self.rank), transport, device)
        if transport is None:
            return group
        if not self.groups:  # before anything that another version may do its own way
            check_same(group, {"polymp's version": _version.__version__})
        shared = connect_shared(group, self.timeout)
        return Group(ranks, group.rank, shared, device) if shared else group


_process: _Process | None = None
_mesh: Mesh | None = None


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
        device: "cpu", "cuda" (this rank's card) or "cuda:N". By default a card, if there is one.
        timeout: How many seconds a rank waits for the others; 1800 by default.
    """
    check_integer("seed", seed, 0)
    mesh = _build(_join(device, timeout), seed, tp, pp, sequence_parallel)
    mesh.random.seed_framework()
    return mesh


def current_mesh() -> Mesh:
    """The mesh of the last `init`, or a default one."""
    if _mesh is not None:
        return _mesh
    mesh = _build(_join(None, None), seed=0, tp=1, pp=1, sequence_parallel=False)
    if mesh.world_size > 1:  # a lone process keeps the seed that its user gave the framework
        mesh.random.seed_framework()
    return mesh


def check_layout(world_size: int, tp: int, pp: int, sequence_parallel: bool) -> None:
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
    global _process
    if timeout is not None:
        check_number("timeout", timeout, bounds="()")
    check_device(device)
    if _process is None:
        device, timeout = resolve_device(device), timeout or DEFAULT_TIMEOUT
        chosen_transport()
        stalls.listen()
        _process = _Process(device, timeout, *backend().runtime.start(device, timeout))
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
