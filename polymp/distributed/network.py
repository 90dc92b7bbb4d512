"""The addresses, ports and interfaces through which ranks meet."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import time
import zlib
from collections.abc import Callable

import psutil

from polymp.errors import SetupError

LOOPBACK = "127.0.0.1"
# Below the ports that the system hands out, and below torchrun's usual ones.
_DERIVED_PORTS = range(15000, 29000)
_RANK_ZERO_SECONDS = 10.0
_POLL_SECONDS = 0.02


def master_address(host: str, setting: str) -> str:
    """Return the address of node 0, for a run that may span nodes. Errors name `setting`."""
    try:
        found = [str(each[4][0]) for each in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{setting} is {host!r}, which has no address.") from error
    address = min(found, key=lambda each: ":" in each)  # Paddle and OneFlow take only IPv4
    if not ipaddress.ip_address(address).is_loopback:
        return address
    if host not in (address, "localhost"):  # Debian gives a machine's own name 127.0.1.1
        raise SetupError(
            f"{setting} is {host}, which here means {address}. Give an address that the other "
            f"nodes can reach, or {LOOPBACK} if there are none."
        )
    return LOOPBACK


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def address_towards(address: str, setting: str) -> str:
    """Return the address from which this machine reaches another one."""
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        if probe.connect_ex((address, 1)):  # this only picks a route, and sends nothing
            raise SetupError(f"{setting} is {address}, to which this machine has no route.")
        return str(probe.getsockname()[0])


def interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces for x in own if x.address == address), None)


def require_ipv4(address: str, framework: str) -> None:
    if ":" in address:
        raise SetupError(f"Node 0's address is {address}, but {framework} takes only IPv4.")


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
