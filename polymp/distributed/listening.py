"""Keeping a framework's servers on loopback, or on the interface towards node 0.

None of them asks for authentication, and all three frameworks bind the wildcard address in their
C++. So those libraries get a `bind` of ours, which puts this node's own address in its place.
"""

from __future__ import annotations

import ctypes
import fnmatch
import os
import platform
import socket
import sys
from pathlib import Path

from polymp.distributed import environment, network, schedulers
from polymp.errors import SetupError
from polymp.interfaces.backend import BackendSpec
from polymp.support import import_tables

OPEN_PORTS = "POLYMP_OPEN_PORTS"
_ADDRESS_FIELD = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}  # of a sockaddr
_own_address: str | None = None


def confine(spec: BackendSpec, master: str, setting: str = "MASTER_ADDR") -> str:
    """Confine the servers that a framework opens from now on, and return rank 0's address.

    `master` is the host that the launcher has named, in the variable `setting`. The framework need
    not be imported yet.
    """
    global _own_address
    is_one_node = environment.local_world_size() == environment.world_size()
    master = network.LOOPBACK if is_one_node else network.master_address(master, setting)
    own = network.address_towards(master, setting)
    if environment.world_size() > 1 and (interface := network.interface_with(own)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", a prefix
    is_first, _own_address = not is_confined(), own
    if is_first and spec.server_libraries and not _are_open_ports_accepted():
        if platform.libc_ver()[0] != "glibc":
            if environment.world_size() > 1:
                refuse(spec, "this system is no Linux with glibc")
        elif not _redirect_bind(spec):
            sys.meta_path.insert(0, _WhenLoaded(spec))
    return master


def is_confined() -> bool:
    return _own_address is not None


def refuse(spec: BackendSpec, reason: str) -> None:
    if not _are_open_ports_accepted():
        raise SetupError(
            f"polymp cannot keep {spec.name} from listening on every network interface, without "
            f"authentication, because {reason}. To accept that, set {OPEN_PORTS}=1."
        )


def _are_open_ports_accepted() -> bool:
    return bool(schedulers.whole_number(OPEN_PORTS, os.environ.get(OPEN_PORTS) or "0"))


class _WhenLoaded:
    """Finds no module, but acts between a framework's loading of its libraries and their use."""

    def __init__(self, spec: BackendSpec) -> None:
        self._spec, self._is_done = spec, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if not self._is_done and name.startswith(f"{self._spec.framework}."):
            self._is_done = _redirect_bind(self._spec)


def _redirect_bind(spec: BackendSpec) -> bool:
    """False if the framework's libraries are not loaded yet."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    paths = {line.split(maxsplit=5)[-1] for line in maps}
    found = [path for each in spec.server_libraries for path in fnmatch.filter(paths, f"*/{each}")]
    redirected = [import_tables.redirect(path, "bind", _bind) for path in found]
    if found and not any(redirected):
        refuse(spec, f"the calls of bind in {', '.join(found)} cannot be redirected")
    return bool(found)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint32, use_errno=True)  # type: ignore[untyped-decorator]
def _bind(descriptor: int, pointer: int, size: int) -> int:
    address = bytearray(ctypes.string_at(pointer, size))
    family = socket.AddressFamily(int.from_bytes(address[:2], sys.byteorder))
    if (field := _ADDRESS_FIELD.get(family)) and not any(address[field]):
        address[field] = socket.inet_pton(family, _in_family(str(_own_address), family))
    result: int = import_tables.libc.bind(descriptor, bytes(address), size)
    return result


def _in_family(address: str, family: int) -> str:
    if family == socket.AF_INET6:
        return address if ":" in address else f"::ffff:{address}"
    return network.LOOPBACK if ":" in address else address
