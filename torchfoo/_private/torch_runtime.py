"""Private APIs of torch's groups, devices and imports.

Nothing public tells how far a rank has come, or whether it waits.
"""

import json
from contextlib import suppress
from typing import Any

import torch

# The first optimizer or DDP imports this, which costs as much as torch itself.
DYNAMO = "torch._dynamo"
# What some releases of torch import in a process's first training step, at 8 ms a rank.
LAZY_IMPORTS = ("torch.profiler._cupti_monitor",)


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has entered, for each group that it is in."""
    counts: dict[str, int] = {}
    for group, name in list(torch.distributed.distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):  # a backend that doesn't count
            counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def flight_records(entries: bool) -> list[dict[str, Any]]:
    """The flight recorders' dumps. One with its entries can take 0.1 s."""
    c10d = torch._C._distributed_c10d
    names = [
        name for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json") if hasattr(c10d, name)
    ]
    return [json.loads(getattr(c10d, name)(entries, True)) for name in names]


def abort_group() -> None:
    """Destroying an nccl group waits for collectives that a failed peer will never join."""
    torch.distributed.distributed_c10d._abort_process_group()


def pending_cuda_seeding() -> list[Any]:
    """Seeding calls that wait for CUDA to start. They show a new seed without starting it."""
    return torch.cuda._lazy_seed_tracker.get_calls()
