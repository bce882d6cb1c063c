"""Checkpoints: plain `torch.save` files, written atomically, and read by one rank for all."""

import copy
import glob
import io
import os
import re
import time
import uuid
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DataParallel, DistributedDataParallel

from torchfoo import _checks
from torchfoo._group.collectives import all_gather, broadcast, carrier
from torchfoo._group.helpers import get_local_rank, get_rank
from torchfoo._group.process_group import is_distributed
from torchfoo._packing.reducers import is_sharded

_SCRAP_AGE = 3600  # seconds after which another rank's unfinished file counts as abandoned
_CHUNK = 1 << 26


def save_checkpoint(
    path: str | os.PathLike[str], state: Mapping[str, Any], *, per_host: bool = False
) -> None:
    """Write `state` atomically, on rank 0, or with `per_host` on each host's first rank.

    Values that have `state_dict()` are stored as that. This is not a collective.
    """
    target = _path(path)
    _check_state(state)
    if get_local_rank() if _checks.flag("per_host", per_host) else get_rank():
        return
    tensors: dict[object, torch.Tensor] = {}
    content = {
        key: _plain(_state_of(key, value), f"state[{key!r}]", tensors)
        for key, value in state.items()
    }
    _check_loads(list(content), "a key of state")
    try:
        _write(Path(os.path.realpath(target)), content)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise OSError(
            getattr(cause, "errno", None), f"can't save the checkpoint: {reason}", str(target)
        ) from error


def load_checkpoint(
    path: str | os.PathLike[str], state: Mapping[str, Any] | None = None
) -> dict[str, Any] | None:
    """Give every rank the saved dict, or `None` if there is no file. This is a collective.

    Values of `state` that have `load_state_dict()` are restored in place.
    """
    target = _path(path)
    _check_state({} if state is None else state)
    # After a restart, rank 0 may be on a host that has no copy while another host has one.
    found = _together(
        target, lambda: (get_rank() == 0 or get_local_rank() == 0) and _exists(target)
    )
    holders = all_gather(found)
    if not any(holders):
        return None
    reader = holders.index(True)
    reads = get_rank() == reader or not is_distributed()
    data = _share(_together(target, lambda: _read(target) if reads else b""), reader)
    return _together(target, lambda: _restore(data, state or {}))


def _path(path: object) -> Path:
    return Path(os.path.expanduser(_checks.text("path", path)))


def _check_state(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be a dict, like {{'model': model}}, not {type(state).__name__}"
        )


def _unwrapped_key(model: torch.nn.Module, key: str) -> str:
    """`key` without the steps that DDP and `torch.compile` add. A real `module` child stays."""
    kept, owner = [], model
    for step in key.split("."):
        wrapper = isinstance(owner, DistributedDataParallel | DataParallel)
        if step != "_orig_mod" and not (wrapper and step == "module"):
            kept.append(step)
        owner = getattr(owner, step, None)  # type: ignore[assignment]
    return ".".join(kept)


def _renamed(weights: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    result: Any = OrderedDict((rename(key), value) for key, value in weights.items())
    if hasattr(weights, "_metadata"):  # the layers' versions, which their loading consults
        result._metadata = {rename(key): value for key, value in weights._metadata.items()}
    return result


def _state_of(key: str, value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        for part in value.modules():  # first, since FSDP's `state_dict()` is a collective
            _refuse_sharded(part, f"state[{key!r}]")
        return _renamed(value.state_dict(), lambda name: _unwrapped_key(value, name))
    return value.state_dict() if hasattr(value, "state_dict") else value


def _refuse_sharded(value: object, label: str) -> None:
    if is_sharded(type(value)):
        raise TypeError(f"{label} is sharded; save it with torch.distributed.checkpoint")


def _plain(value: Any, label: str, tensors: dict[object, torch.Tensor]) -> Any:
    """`value` with its tensors on the CPU. Refuses what `weights_only=True` couldn't load."""
    _refuse_sharded(value, label)
    if type(value) in (dict, OrderedDict):
        if not all(type(key) is str for key in value):
            _check_loads(list(value), f"a key of {label}")
        result = copy.copy(value)
        result.update({k: _plain(v, f"{label}[{k!r}]", tensors) for k, v in value.items()})
        return result
    if type(value) in (list, tuple):
        return type(value)(_plain(v, f"{label}[{i}]", tensors) for i, v in enumerate(value))
    if type(value) in (torch.Tensor, torch.nn.Parameter) and not vars(value):
        if value.is_cpu or value.layout != torch.strided:
            return value.cpu()
        view = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        if view not in tensors:  # tied weights stay tied
            tensors[view] = value.detach().cpu()
        return tensors[view]
    small_int = type(value) is int and abs(value) < 2**63
    if not (small_int or type(value) in (str, float, bool, type(None))):
        _check_loads(value, label)
    return value


def _check_loads(value: object, label: str) -> None:
    try:
        torch.save(value, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception:
        raise TypeError(
            f"{label} can't go in a checkpoint: loading this {type(value).__name__} would run "
            "pickled code. Store tensors, numbers and strings, and lists and dicts of them"
        ) from None


def _write(target: Path, content: dict[str, Any]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    own = f".{target.name}.{get_rank()}-"
    for scrap in target.parent.glob(f".{glob.escape(target.name)}.*-{'?' * 32}.partial"):
        with suppress(OSError):
            if scrap.name.startswith(own) or time.time() - scrap.stat().st_mtime > _SCRAP_AGE:
                scrap.unlink()
    partial = target.with_name(f"{own}{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _together(target: Path, step: Callable[[], Any]) -> Any:
    """Run a step on every rank. If it fails on any, it fails on all."""
    result, failure = None, None
    try:
        result = step()
    except Exception as error:
        failure = error
    for reason in all_gather(failure and f"{type(failure).__name__}: {failure}"):
        if reason:
            raise RuntimeError(f"can't load the checkpoint {target}: {reason}") from failure
    return result


def _exists(target: Path) -> bool:
    try:
        target.lstat()
    except FileNotFoundError:  # any other failure must not look like a fresh start
        return False
    return True


def _read(target: Path) -> bytes:
    data = target.read_bytes()
    if data.startswith(b"PK"):  # torch.load checks no checksums
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            has_checksums = all(entry.CRC or not entry.file_size for entry in archive.infolist())
            if has_checksums and (bad := archive.testzip()):
                raise ValueError(f"its record {bad} is corrupt")
    return data


def _share(data: bytes, reader: int) -> bytes:
    """Broadcast in chunks, since under nccl they pass through the GPU's memory."""
    if not is_distributed():
        return data
    size, device = broadcast(len(data), reader), carrier(torch.device("cpu"))
    chunks = []
    for start in range(0, size, _CHUNK):
        raw = bytearray(data[start : start + _CHUNK] or min(_CHUNK, size - start))
        chunk = torch.frombuffer(raw, dtype=torch.uint8).to(device)
        dist.broadcast(chunk, reader)
        if not data:
            chunks.append(chunk.cpu().numpy().data)
    return data or b"".join(chunks)


def _restore(data: bytes, state: Mapping[str, Any]) -> dict[str, Any]:
    saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    if not isinstance(saved, dict):
        raise ValueError(f"it holds a {type(saved).__name__}, not a dict")
    targets = {key: value for key, value in state.items() if hasattr(value, "load_state_dict")}
    if missing := [key for key in targets if key not in saved]:
        raise ValueError(f"it lacks {missing}; it has {list(saved)[:20]}")
    for key, value in targets.items():
        is_model = isinstance(value, torch.nn.Module)
        value.load_state_dict(_fitted(value, saved[key]) if is_model else saved[key])
    return saved


def _fitted(model: torch.nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Saved weights under the names that `model` has, however either was wrapped."""
    layers = (name for name, _ in model.named_modules(remove_duplicate=False))
    names = {_unwrapped_key(model, name): name for name in (*layers, *model.state_dict())}
    weights = _renamed(
        weights, lambda key: re.sub(r"(?<![^.])_orig_mod(\.|$)", "", key).rstrip(".")
    )
    if not all(key in names for key in weights):
        weights = _renamed(weights, lambda key: re.sub(r"^module(\.|$)", "", key))
    return _renamed(weights, lambda key: names.get(key, key))
