"""This module detects the next rank's death, through a connection to it that nobody accepts.

The kernel resets the connection when that rank dies. A heartbeat would mistake a rank that holds
the GIL for a dead one.
"""

import socket
from contextlib import ExitStack, suppress

import torch.distributed as dist

from torchfoo._errors import LaunchError
from torchfoo._protocol.channel import wait
from torchfoo._system import network

_CONNECTING_TIME = 3.0


class DeathDetector:
    """This class listens for the previous rank, and holds a connection to the next one."""

    def __init__(
        self, store: "dist.Store", hosts: list[str], addresses: list[str | None], rank: int
    ) -> None:
        self._sockets = ExitStack()
        self._to_next: socket.socket | None = None
        own_address = addresses[rank] if rank else None  # the store shows rank 0's death
        store.set(f"death_detector/{rank}", str(self._listen(own_address)))
        following = rank + 1
        address = addresses[following] if following < len(addresses) else None
        if address is None:
            return
        port = int(store.get(f"death_detector/{following}"))
        is_reachable = hosts[rank] == hosts[following] or not network.is_loopback(address)
        if port and is_reachable:
            with suppress(OSError):  # a firewall
                connection = socket.create_connection((address, port), _CONNECTING_TIME)
                self._to_next = self._sockets.enter_context(connection)

    def _listen(self, address: str | None) -> int:
        """Listen on `address`, and return the port, or 0 if that isn't possible."""
        if address:
            with suppress(LaunchError):
                return self._sockets.enter_context(network.listen(address, 0)).getsockname()[1]
        return 0

    def has_next_rank_died(self) -> bool:
        """Return whether the connection to the next rank has been reset."""
        return self._to_next is not None and bool(wait([self._to_next.fileno()], [], 0))

    def close(self) -> None:
        """Close the listener and the connection."""
        self._sockets.close()
