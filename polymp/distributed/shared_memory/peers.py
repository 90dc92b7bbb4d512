"""The ranks of one host: finding each other, sharing memory, and waiting for each other.

Memory and sockets have no name in any file system, so a kill leaves nothing behind. Ranks wait for
each other through the sockets, which tell of a peer's death and order memory on any architecture.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import select
import socket
import struct
import threading
import time
import warnings
from collections.abc import Sequence

import numpy as np

from polymp.distributed import environment
from polymp.distributed.messages import all_gather_json
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Array
from polymp.support.storage import reason_of

_SIGNAL = struct.Struct("32sq")
_AWAKE_SECONDS = 0.005
_CREDENTIALS = struct.Struct("iII")


class Peers:
    """This rank's Unix sockets to the other ranks of a group, for signals and file descriptors."""

    def __init__(self, group: Collectives, ranks: tuple[int, ...], timeout: float) -> None:
        self.rank, self.size = group.rank, group.size
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self._ranks, self._timeout = ranks, timeout
        local_ranks = max(self.size, environment.local_world_size())
        self._has_own_core = local_ranks <= environment.usable_cores()
        self._sockets: dict[int, socket.socket] = {}

    @staticmethod
    def find(group: Collectives, ranks: tuple[int, ...], timeout: float) -> Peers | None:
        """Connect all pairs of ranks. Every rank calls it, and all get None if any pair fails."""
        peers = Peers(group, ranks, timeout)
        # An abstract name cannot be reached from another host or network namespace.
        names = all_gather_json(f"\0polymp-{secrets.token_hex(16)}", group)
        with peers._socket() as listener:
            listener.bind(names[group.rank])
            listener.listen(socket.SOMAXCONN)
            group.barrier()
            reached = all(peers._connect(peer, names[peer]) for peer in range(group.rank))
            if not all(all_gather_json(reached, group)):
                return None
            while len(peers._sockets) < group.size - 1:
                connection, _ = listener.accept()
                if _is_same_user(connection):
                    connection.settimeout(timeout)
                    peers._sockets[int(connection.recv(16))] = connection
        return peers

    def share(self, size: int) -> list[Array] | None:
        """Map `size` bytes of zeros for each rank, and return the regions by rank.

        Every rank calls it, and can write only its own region. All get None if any has no memory.
        """
        with contextlib.ExitStack() as stack:
            try:
                descriptors = [os.memfd_create("polymp")]
                stack.callback(os.close, descriptors[0])
                os.fchmod(descriptors[0], 0o600)
                os.posix_fallocate(descriptors[0], 0, size)  # or a shortage is a SIGBUS later
                memory, note = {self.rank: _mapped(descriptors[0], mmap.ACCESS_WRITE)}, "ready"
            except OSError as error:
                descriptors, memory, note = [], {}, reason_of(error)
            self.meet("an allocation", size, self.others)
            for connection in self._sockets.values():
                socket.send_fds(connection, [note.encode()], descriptors)
            notes = {note}
            for peer, connection in self._sockets.items():
                peer_note, received, _, _ = socket.recv_fds(connection, 256, 1)
                notes.add(peer_note.decode() or f"rank {self._ranks[peer]} has ended")
                for descriptor in received:
                    stack.callback(os.close, descriptor)
                    memory[peer] = _mapped(descriptor, mmap.ACCESS_READ)
        if notes == {"ready"}:
            return [memory[rank] for rank in range(self.size)]
        if self.rank == 0:
            warnings.warn(
                f"Ranks {self._ranks} did not get {size / 2**20:.0f} MiB of shared memory each "
                f"({', '.join(notes - {'ready'})}), and will talk more slowly.",
                stacklevel=1,
            )
        return None

    def meet(self, operation: str, size: int, peers: Sequence[int]) -> None:
        """Wait until `peers` get here too, and raise if one is in another operation or size."""
        own_signal = _SIGNAL.pack(operation.encode(), size)
        try:
            for peer in peers:
                self._sockets[peer].sendall(own_signal, socket.MSG_NOSIGNAL)
            for peer in peers:
                self._spin_for(peer)
                peer_signal = self._sockets[peer].recv(_SIGNAL.size)
                if not peer_signal:
                    raise ConnectionResetError
                if peer_signal != own_signal:
                    name, their_size = _SIGNAL.unpack(peer_signal)
                    raise RuntimeError(
                        f"Rank {self._ranks[peer]} is in {name.rstrip(bytes(1)).decode()} of "
                        f"{their_size} bytes, not in {operation} of {size}."
                    )
        except TimeoutError:
            late = f"Rank {self._ranks[peer]} did not come within {self._timeout:g} s."
            raise RuntimeError(late) from None
        except ConnectionError:
            raise RuntimeError(f"Rank {self._ranks[peer]} has ended.") from None

    def _spin_for(self, peer: int) -> None:
        """Poll briefly before blocking, since sleeping and waking takes as long as a round."""
        if self._has_own_core and threading.current_thread() is threading.main_thread():
            poller, deadline = select.poll(), time.monotonic() + _AWAKE_SECONDS
            poller.register(self._sockets[peer], select.POLLIN)
            while not poller.poll(0) and time.monotonic() < deadline:
                os.sched_yield()

    def _connect(self, peer: int, name: str) -> bool:
        connection = self._socket()
        if connection.connect_ex(name) or not _is_same_user(connection):
            connection.close()
            return False
        connection.sendall(str(self.rank).encode())
        self._sockets[peer] = connection
        return True

    def _socket(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.settimeout(self._timeout)
        return connection


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _mapped(descriptor: int, access: int) -> Array:
    return np.frombuffer(mmap.mmap(descriptor, 0, access=access), np.uint8)
