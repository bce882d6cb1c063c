"""This module defines `save_checkpoint` and `load_checkpoint`, and each rank's part in them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchfoo import _checks
from torchfoo._system.private import torch_apis
from torchfoo._train import training_state
from torchfoo._train.checkpoints import (
    archive,
    background,
    files,
    host_copy,
    rank_state,
    restore,
    values,
)
from torchfoo._train.checkpoints.agreement import failing_together
from torchfoo._train.checkpoints.archive import Record
from torchfoo._train.checkpoints.saving import Destination
from torchfoo._train.collectives import transfer
from torchfoo._train.collectives.basic import broadcast
from torchfoo._train.current_rank import get_local_rank, get_rank

State = Mapping[str, Any]


def save_checkpoint(
    path: str | os.PathLike[str],
    state: State,
    *,
    keep: int = 1,
    wait: bool = True,
    per_host: bool = False,
    per_rank: State | None = None,
) -> None:
    """Write a dict of models, optimizers and plain values to one file, atomically.

    Rank 0 writes the file. This is a collective only with `per_rank`, or with sharded state.

    Args:
        path: The file to write. Missing folders are made.
        state: The dict to save. Values that have `state_dict()` are stored as that.
        keep: How many saves to keep. With 3, the two saves before `last.pt` stay, as `last.1.pt`
            and `last.2.pt`.
        wait: If `False`, return once the state is copied. The next save or load, or the end of the
            call or the process, waits for the write and raises its error.
        per_host: Have each host's first rank write, and not rank 0 alone.
        per_rank: A dict of what differs between ranks. It is stored with each one's random state.

    Raises:
        TypeError: If `state` isn't a dict, or loading one of its values would run pickled code.
        ValueError: If `path` is a URL, a tensor is on the meta device, or `state` and `per_rank`
            share a key.
        OSError: If the file can't be written.

    Example:
        >>> model = torch.nn.Linear(1, 1)
        >>> tfoo.save_checkpoint("last.pt", {"model": model, "step": 7})
        >>> torch.load("last.pt")["step"]
        7
    """
    destination = Destination(
        _path(path), _checks.integer("keep", keep, 1), _checks.flag("wait", wait)
    )
    _check_dicts(state, per_rank)
    torch_apis.require("checkpoints")
    per_host = _checks.flag("per_host", per_host)
    writes = get_rank() == 0 or (per_host and get_local_rank() == 0)
    if training_state.current().is_checking_port:
        return
    if per_rank is not None or values.has_shards(state):
        _save_together(destination, state, per_rank, writes)
    elif writes:
        background.finish()
        destination.save(archive.to_records(values.unsharded("state", state))[0])


def _save_together(
    destination: Destination, state: State, per_rank: State | None, writes: bool
) -> None:
    has_shards = values.has_shards(state)
    content = {}
    own = b""
    with failing_together():
        background.finish()
        if has_shards:
            content = values.plain(dict(state), "state")
        elif writes:
            content = values.unsharded("state", state)
        if per_rank is not None:
            _require_other_keys(state, per_rank)
            own = rank_state.to_bytes(per_rank)
    if has_shards:
        _require_same_dtensors(content)
    rank_records = _gather_rank_records(own, writes) if own else []
    with failing_together():
        records, names = archive.to_records(content) if writes else ([], {})
    shards = [(tensor, names.pop(id(tensor), None)) for tensor in values.dtensors(content).values()]
    destination.save_together(records + rank_records, shards)


def _gather_rank_records(own: bytes, writes: bool) -> list[Record]:
    _, world_size = transfer.rank_and_size()
    records = []
    for rank in range(world_size):
        data = transfer.broadcast_bytes(own, rank)
        if writes:
            records.append(archive.rank_record(rank, data))
    return records


def _require_other_keys(state: State, per_rank: State) -> None:
    both = [key for key in per_rank if key in state]
    if both:
        raise ValueError(f"{both} can't be in both state and per_rank, which load as one dict")


def _require_same_dtensors(content: dict[str, Any]) -> None:
    own = [(path, tuple(tensor.shape)) for path, tensor in values.dtensors(content).items()]
    rank_zeros = broadcast(own)
    with failing_together():
        if own != rank_zeros:
            raise ValueError(
                f"ranks 0 and {get_rank()} have different sharded tensors, as pipeline stages do; "
                "save them with torch.distributed.checkpoint"
            )


def load_checkpoint(
    path: str | os.PathLike[str], state: State | None = None, *, per_rank: State | None = None
) -> dict[str, Any] | None:
    """Load a checkpoint on every rank, and restore `state` from it. This is a collective.

    Args:
        path: The file to read. Only rank 0, or the first rank of some host, needs to see it.
        state: A dict to restore in place: its models, optimizers, tensors and arrays, and the
            numbers, strings and lists at its top level.
        per_rank: A dict to restore likewise from this rank's own entries. With it, this rank's
            random state is restored too.

    Returns:
        The saved dict, or `None` if there is no file. With `per_rank`, the dict also has this
        rank's own entries.

    Raises:
        TypeError: If `state` or `per_rank` isn't a dict.
        ValueError: If `path` is a URL.
        RuntimeError: If the file can't be read, or doesn't fit `state` or `per_rank`.

    Example:
        >>> state = {"step": 0}
        >>> tfoo.load_checkpoint("missing.pt", state) is None
        True
        >>> tfoo.save_checkpoint("run.pt", {"step": 7})
        >>> saved = tfoo.load_checkpoint("run.pt", state)
        >>> state["step"]
        7
    """
    source = _path(path)
    if state is None:
        state = {}
    _check_dicts(state, per_rank)
    torch_apis.require("checkpoints")
    prefix = f"can't load the checkpoint {source}"
    with failing_together():
        background.finish()
    with failing_together(prefix):
        # After a restart, rank 0 may be on a host that has no copy while another host has one.
        checks_file = get_rank() == 0 or get_local_rank() == 0
        has_file = checks_file and files.exists(source)
    have_file = transfer.gather_small(has_file, "load_checkpoint")
    if not any(have_file):
        return None
    with host_copy.opened(source, have_file.index(True), prefix) as copy, failing_together(prefix):
        saved = archive.read(copy.file, copy.path)
        if per_rank is not None:
            record = archive.read_rank_record(copy.file, *transfer.rank_and_size())
    with failing_together(prefix):
        restore.restore("state", state, saved)
        if per_rank is not None:
            saved.update(rank_state.resume(per_rank, record))
    return saved


def _path(path: object) -> Path:
    text = _checks.text("path", path)
    if re.match(r"\w\w+://", text):  # it would become a local folder of that name
        raise ValueError(f"path must name a file on a mounted file system, not a URL: {text!r}")
    return Path(os.path.expanduser(text))


def _check_dicts(state: object, per_rank: object) -> None:
    if not isinstance(state, Mapping):
        kind = type(state).__name__
        raise TypeError(f"state must be a dict, like {{'model': model}}, not {kind}")
    if not isinstance(per_rank, Mapping | None):
        kind = type(per_rank).__name__
        raise TypeError(f"per_rank must be a dict, like {{'loader': loader}}, not {kind}")
