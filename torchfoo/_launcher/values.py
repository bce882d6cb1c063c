"""Handing values between ranks that have no caller to return them to."""

from typing import Any, NamedTuple

import torch.distributed as dist

from torchfoo._helpers import transfer
from torchfoo._launcher.peers import Peers
from torchfoo._protocol.progress import Progress

_THROUGH_STORE = 1 << 20  # bytes, of all ranks together


class Report(NamedTuple):
    """How a rank's function ended."""

    ending: str  # "returned", "yielded", "exited", "raised", "interrupted" or "closed"
    hostname: str
    value: bytes | int | None  # a pickle, or the size of one that is too large for the store
    progress: Progress | None
    group_is_broken: bool


def fit_for_store(data: bytes | None, senders: int) -> bytes | int | None:
    return len(data) if data and len(data) * senders > _THROUGH_STORE else data


def collect(reports: list[Report], own: bytes | None, rank: int, peers: Peers) -> list[Any]:
    """Every rank's pickle. Large ones go over a gloo group that the user's code can't see."""
    values: list[Any] = []
    group: Any = None
    for sender, report in enumerate(reports):
        data: Any = report.value
        if isinstance(data, int):
            group = group or dist.ProcessGroupGloo(
                peers.fresh_store(), rank, len(reports), dist.constants.default_pg_timeout
            )
            data = transfer.broadcast_bytes(own if own and sender == rank else b"", sender, group)
        values.append(data)
    return values
