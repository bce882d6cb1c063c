"""This module finds the addresses, ports and interfaces for the ranks' rendezvous."""

import errno
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torchfoo import _checks
from torchfoo._errors import LaunchError

LOOPBACK = "127.0.0.1"
if sys.platform == "darwin":
    LOOPBACK_INTERFACE = "lo0"
else:
    LOOPBACK_INTERFACE = "lo"
_SIOCGIFADDR = 0x8915


class RendezvousPoint(NamedTuple):
    """This is the address of rank 0's store."""

    address: str
    port: int
    listener: socket.socket | None = None  # in rank 0, if the port is bound already
    is_served: bool = False  # by another process than rank 0


def requested(address: Any, port: Any, env: Mapping[str, str]) -> tuple[str | None, int | None]:
    """Return the address and port that the user asks for: the options, else the variables."""

    def choose(option: str, value: Any, check: Any) -> Any:
        if value not in (None, ""):
            return check(option, value)
        text = env.get(option.upper(), "").strip()
        return check(option.upper(), text) if text else None

    address = choose("master_addr", address, _checks.address)
    return address, choose("master_port", port, _checks.port)


def open_rendezvous_point(
    address: str | None, port: int, one_host: bool, is_required: bool
) -> RendezvousPoint:
    """Bind rank 0's port. On one host, another machine's address counts only if `is_required`."""
    if not one_host:
        address = address or own_address()
    elif not address or not (is_required or can_listen_on(address)):
        address = LOOPBACK
    listener = listen(address if one_host else "", port)
    return RendezvousPoint(address, listener.getsockname()[1], listener)


def is_loopback(address: str) -> bool:
    """Return whether this is a loopback address or `localhost`."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def is_this_machine(host: str) -> bool:
    """Return whether `host` is loopback, or this machine's full or short name."""
    own = socket.gethostname().lower()
    return is_loopback(host) or host.lower() in (own, own.partition(".")[0])


def source_address(target: str) -> str | None:
    """Return the address from which this host reaches `target`. No packet is sent."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))
        return probe.getsockname()[0]
    return None


def own_address() -> str:
    """Return an address for other hosts to use. Debian maps a host's own name to 127.0.1.1."""
    name = socket.gethostname()
    for address in (*os.environ.get("SSH_CONNECTION", "").split()[2:3], source_address(name)):
        if address and not is_loopback(address):
            return address
    return name


def interface_with(address: str) -> str | None:
    """Return the name of the interface that has this IPv4 address, on Linux."""
    if sys.platform != "linux":
        return None
    import fcntl

    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None


def store_interface(address: str | None) -> str:
    """Return where to listen for ranks that connect to `address`: loopback, or else everywhere."""
    return address if address and is_loopback(address) else ""


def listen(address: str, port: int) -> socket.socket:
    """Bind the store's socket; `""` is every interface, and port 0 any free one.

    Left to itself, the store listens on every interface, and choosing its port is a race.
    """
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    try:
        return socket.create_server(
            (address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            state = "already in use" if error.errno == errno.EADDRINUSE else "not open to this user"
            problem = f"port {port} is {state}; choose another with master_port or MASTER_PORT"
        else:
            problem = f"can't listen on {address!r} ({error}); check master_addr or MASTER_ADDR"
        raise LaunchError(problem) from None


def can_listen_on(address: str) -> bool:
    """Return whether this machine can bind a socket to the address."""
    try:
        listen(address, 0).close()
    except LaunchError:
        return False
    return True
