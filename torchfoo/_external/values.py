"""Handing values between ranks that have no caller to return them to."""

import socket
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchfoo._external.peers import Peers
from torchfoo._packing.calls import pack_result
from torchfoo._packing.parcel import to_bytes, unpack
from torchfoo._protocol.messages import Parcel

_THROUGH_STORE = 1 << 20  # bytes, of all ranks together


class Report(NamedTuple):
    """How a rank's function ended."""

    ending: str
    hostname: str
    value: bytes | int | None  # a pickle, or the size of one that is too large for the store


def freeze(value: Any) -> bytes:
    """As a caller would get it: on the CPU, and without DDP's wrapper."""
    return to_bytes(pack_result(value, []))


def thaw(data: bytes) -> Any:
    return unpack(Parcel(data), [])[0]


def report(ending: str, data: bytes | None, senders: int) -> Report:
    large = data is not None and len(data) * senders > _THROUGH_STORE
    return Report(ending, socket.gethostname(), len(data or b"") if large else data)


def collect(reports: list[Report], own: bytes | None, rank: int, peers: Peers) -> list[Any]:
    """Every value that was sent. Large ones go over a gloo group that the user's code can't see."""
    values: list[Any] = []
    group: Any = None
    for sender, (_, _, data) in enumerate(reports):
        if isinstance(data, int):
            group = group or dist.ProcessGroupGloo(
                peers.fresh_store(), rank, len(reports), dist.constants.default_pg_timeout
            )
            buffer = bytearray(own or b"") if sender == rank else bytearray(data)
            group.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), sender).wait()
            data = bytes(buffer)
        values.append(None if data is None else thaw(data))
    return values
