"""Saving and loading checkpoints: what each rank does, and how they agree on a failure."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from torchfoo import _checks
from torchfoo._checkpoint import archive, values
from torchfoo._helpers import containers, pieces, seeds, transfer
from torchfoo._helpers.collectives import broadcast
from torchfoo._helpers.helpers import get_local_rank, get_rank
from torchfoo._private import pytorch

State = Mapping[str, Any]
Loaders = dict[str, Any]  # by their labels


def save_checkpoint(
    path: str | os.PathLike[str],
    state: State,
    *,
    per_host: bool = False,
    per_rank: State | None = None,
) -> None:
    """Write `state` to `path` atomically: on rank 0, or with `per_host` on each host's first.

    Values that have `state_dict()` are stored as that. `per_rank` is what differs between ranks,
    and is stored with each one's random state. Only with it, or with sharded state, is this a
    collective.
    """
    target = _path(path)
    _check_dicts(state=state, per_rank={} if per_rank is None else per_rank)
    writes = (get_local_rank() if _checks.flag("per_host", per_host) else get_rank()) == 0
    gathers = any(map(values.is_sharded, values.holders(state, "state_dict").values()))
    if per_rank is None and not gathers:
        if writes:
            archive.write(target, values.on_cpu(_unsharded("state", state)), [])
        return
    content = {}
    with _together():
        if gathers:
            content = values.plain(dict(state), "state")
        elif writes:
            content = _unsharded("state", state)
        own = b"" if per_rank is None else _record(state, per_rank)
    if gathers:
        _require_same_dtensors(content)
    content, records = values.on_cpu(content, keep=writes), []
    for src in range(transfer.rank_and_size()[1] if own else 0):
        record = transfer.broadcast_bytes(own, src)
        if writes:
            records.append(record)
    with _together():
        if writes:
            archive.write(target, content, records)


def load_checkpoint(
    path: str | os.PathLike[str], state: State | None = None, *, per_rank: State | None = None
) -> dict[str, Any] | None:
    """Give every rank the dict at `path`, or `None` if there is no file. This is a collective.

    Values of `state` and `per_rank` that have `load_state_dict()` are restored in place. With
    `per_rank`, so is this rank's random state, and the dict also has this rank's own entries.
    """
    target, state = _path(path), {} if state is None else state
    _check_dicts(state=state, per_rank={} if per_rank is None else per_rank)
    (rank, size), prefix = transfer.rank_and_size(), f"can't load the checkpoint {target}"
    with _together(prefix):
        # After a restart, rank 0 may be on a host that has no copy while another host has one.
        found = (get_rank() == 0 or get_local_rank() == 0) and archive.exists(target)
    holders = transfer.gather_small(found, "load_checkpoint")
    if not any(holders):
        return None
    reader = holders.index(True)
    saved, records = dict[str, Any](), list[Any]()
    with _together(prefix):
        if rank == reader:
            saved, records = archive.read(target, with_records=per_rank is not None)
            if per_rank is not None and len(records) != size:
                raise ValueError(
                    f"it has per_rank state for {len(records) or 'no'} ranks, and this run has "
                    f"{size}. Leave per_rank out to load the rest"
                )
    saved = broadcast(saved, reader)
    for owner in range(0 if per_rank is None else size):
        record = broadcast(records.pop(0) if records else None, reader)
        if owner == rank:
            own: Any = record
    with _together(prefix):
        values.restore("state", state, saved)
        if per_rank is not None:
            values.restore("per_rank", per_rank, own["state"])
            _resume_random(own["random"], _loaders(per_rank))
            saved.update(own["state"])
    return saved


def _path(path: object) -> Path:
    return Path(os.path.expanduser(_checks.text("path", path)))


def _check_dicts(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Mapping):
            like = "{'model': model}" if name == "state" else "{'loader': loader}"
            raise TypeError(f"{name} must be a dict, like {like}, not {type(value).__name__}")


@contextmanager
def _together(prefix: str | None = None) -> Iterator[None]:
    """If the block fails on any rank, it fails on all: with `prefix`, as a `RuntimeError`."""
    failure, report = None, None
    try:
        yield
    except Exception as error:
        kinds = (kind for kind in (TypeError, ValueError, OSError) if isinstance(error, kind))
        failure, report = error, (next(kinds, RuntimeError), type(error).__name__, str(error))
    for kind, name, reason in filter(
        None, transfer.gather_small(report, "saving or loading a checkpoint")
    ):
        if prefix:
            raise RuntimeError(f"{prefix}: {name}: {reason}") from failure
        raise failure or kind(reason)


def _unsharded(name: str, state: State) -> dict[str, Any]:
    content = values.plain(dict(state), name)
    for path in values.dtensors(content):
        raise TypeError(
            f"{containers.label(name, path)} is sharded, but the other ranks don't know to gather "
            "it. Put its model, its optimizer or its state_dict() in state"
        )
    return content


def _require_same_dtensors(content: dict[str, Any]) -> None:
    own = [(path, tuple(tensor.shape)) for path, tensor in values.dtensors(content).items()]
    first = broadcast(own)
    with _together():
        if own != first:
            raise ValueError(
                f"ranks 0 and {get_rank()} have different sharded tensors, as pipeline stages do; "
                "save them with torch.distributed.checkpoint"
            )


def _record(state: State, per_rank: State) -> bytes:
    if both := [key for key in per_rank if key in state]:
        raise ValueError(f"{both} can't be in both state and per_rank, which load as one dict")
    content = values.on_cpu(_unsharded("per_rank", per_rank))  # first: a loader may draw a seed
    random = _capture_random(_loaders(per_rank))
    torch.save({"state": content, "random": random}, file := io.BytesIO())
    return file.getvalue()


def _loaders(per_rank: State) -> Loaders:
    targets = values.targets(per_rank).items()
    return {
        containers.label("", p): v for p, v in targets if isinstance(v, torch.utils.data.DataLoader)
    }


def _capture_random(loaders: Loaders) -> dict[str, Any]:
    """A rank's random state. Files on disk depend on this form."""
    state = pieces.programs_state()
    return {
        "torch": state.torch,
        "gpu": state.gpu,
        "numpy": seeds.with_lists(state.numpy),
        "python": state.python,
        "loaders": {k: v.generator.get_state() for k, v in loaders.items() if v.generator},
    }


def _resume_random(state: dict[str, Any], loaders: Loaders) -> None:
    _restore_random(state, loaders)
    # A loader draws a seed as it resumes, which the unbroken run didn't, and dropout would drift.
    for label, loader in loaders.items():
        pytorch.resume_within(loader, _undoing_draws({label: loader}))


@contextmanager
def _undoing_draws(loaders: Loaders) -> Iterator[None]:
    state = _capture_random(loaders)
    yield
    _restore_random(state, loaders)


def _restore_random(state: dict[str, Any], loaders: Loaders) -> None:
    saved = seeds.State(state["torch"], state["gpu"], state["numpy"], state["python"])
    pieces.set_programs_state(saved)
    for label, loader in loaders.items():
        if loader.generator and label in state["loaders"]:
            loader.generator.set_state(state["loaders"][label])
