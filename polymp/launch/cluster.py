"""Where the ranks of a run meet, and the variables that tell each one its place."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from polymp import registry
from polymp.distributed import network
from polymp.distributed.environment import usable_cores
from polymp.errors import SetupError, check_choice, check_integer

_DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Cluster:
    """The nodes of a run, and this node's place among them.

    Every node runs the same number of ranks. Node 0 has rank 0, to which the others connect.
    """

    nodes: int = 1
    node_rank: int = 0
    address: str | None = None
    port: int | None = None

    def __post_init__(self) -> None:
        check_integer("--nnodes", self.nodes)
        check_choice("--node-rank", self.node_rank, range(self.nodes))
        if self.port is not None and not 0 < self.port < 2**16:
            raise SetupError(f"--master-port is {self.port}; it must be from 1 to 65535.")
        if self.nodes > 1 and not self.address:
            raise SetupError(f"--nnodes is {self.nodes}, so give node 0's address: --master-addr.")

    @contextlib.contextmanager
    def meeting_point(self) -> Iterator[tuple[str, int]]:
        """Yield rank 0's address and port. On node 0, the port stays reserved during the block."""
        named = self.address if self.nodes > 1 else None
        host = network.master_address(named or network.LOOPBACK, "--master-addr")
        network.address_towards(host, "--master-addr")  # refuses once what each rank would
        port = self.port or (_DEFAULT_PORT if self.nodes > 1 else 0)
        with socket.socket(network.family_of(host)) as claim:
            if self.node_rank == 0:
                claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    claim.bind((host, port))
                except OSError as error:
                    raise SetupError(
                        f"Node 0 cannot open {host}:{port}: {error.strerror}. Check --master-addr, "
                        "or choose another --master-port."
                    ) from error
                port = claim.getsockname()[1]
                if sys.platform != "linux":  # only Linux lets rank 0 listen on a claimed port
                    claim.close()
            yield host, port

    def environment(self, local_rank: int, nproc: int, host: str, port: int) -> dict[str, str]:
        """Return the environment variables for one of this node's `nproc` ranks."""
        spec, rank = registry.selected(), self.node_rank * nproc + local_rank
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(usable_cores() // nproc, 1))
        defaults = {
            "MKL_NUM_THREADS": threads,
            "OPENBLAS_NUM_THREADS": threads,
            "PYTHONUNBUFFERED": "1",
        }
        overrides = {
            "OMP_NUM_THREADS": threads,
            "POLYMP_BACKEND": spec.name,
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
            "RANK": str(rank),
            "LOCAL_RANK": str(local_rank),
            "WORLD_SIZE": str(self.nodes * nproc),
            "LOCAL_WORLD_SIZE": str(nproc),
        }
        if spec.rank_environment:
            overrides.update(spec.rank_environment(rank, self.nodes * nproc, host, port))
        return {**defaults, **os.environ, **overrides}
