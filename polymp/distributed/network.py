"""The addresses, ports and interfaces through which ranks meet."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import socket
import struct
import sys
import time
import zlib
from collections.abc import Callable

from polymp.errors import SetupError

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915  # Linux's ioctl for the address of an interface
# Below the ports that the system hands out, and below torchrun's usual ones.
_DERIVED_PORTS = range(15000, 29000)
_RANK_ZERO_SECONDS = 10.0
_POLL_SECONDS = 0.02


def address_of(host: str, setting: str) -> str:
    """Return the IP address of rank 0's host. `setting` is what an error calls the host."""
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{setting} is {host!r}, which has no address.") from error


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_towards(address: str, setting: str) -> str | None:
    """Return the name of the network interface through which this machine reaches `address`.

    gloo must be told, or it takes the address of the host's name, which is often a loopback one.
    """
    if is_loopback(address):
        return "lo" if sys.platform == "linux" else "lo0"
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        if probe.connect_ex((address, 1)):  # this only picks a route, and sends nothing
            raise SetupError(f"{setting} is {address}, to which this machine has no route.")
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == probe.getsockname()[0]:
                    return name
    return None


def port_for(run: str) -> int:
    """Derive a port from a name of the run, for ranks that cannot yet talk to agree on one."""
    return _DERIVED_PORTS[zlib.crc32(run.encode(errors="replace")) % len(_DERIVED_PORTS)]


def wait_for_rank_zero(host: str, port: int, has_ended: Callable[[], bool] = lambda: False) -> None:
    """Give rank 0 some seconds to open its port."""
    deadline = time.monotonic() + _RANK_ZERO_SECONDS
    while not has_ended() and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
            return
        time.sleep(_POLL_SECONDS)


def check_free(port: int, remedy: str) -> None:
    """Refuse a port on which rank 0 cannot listen. Paddle and OneFlow would abort or hang."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            raise SetupError(
                f"Rank 0 cannot open port {port}: {error.strerror}. {remedy}"
            ) from error
