"""This module recognizes a rank's tensor after it has moved to a GPU, or has been sharded.

`model.to(device)` gives each parameter a new storage, and replaces each buffer. `fully_shard`
replaces each parameter. The caller's tensors must stay where they are, so the new object takes over
the old one's `Handle`. From then on, only a change to its bytes counts as an edit.
"""

from typing import Any

import torch

from torchfoo._payload.state.parts import Members, Special
from torchfoo._payload.state.snapshot import Edit, Handle, Layout, Snapshot, layout_of, storage_of
from torchfoo._system.private import pytorch
from torchfoo._train.containers import is_dtensor


def follow(snapshot: Snapshot, edits: list[Edit], follows_shards: bool) -> bool:
    """Point handles at the tensors that have moved, and return whether there were any.

    If there were, the `edits` are out of date.
    """
    has_moved = False
    module_tables: set[int] | None = None
    for edit in edits if snapshot.ids_with_handles() else ():
        if edit.accessor is Special.DATA:
            has_moved |= _follow_storage(snapshot, edit.before, edit.target)
            continue
        for handle, tensor in _replacements(edit):
            if snapshot.handle_of(tensor) or handle.device.type == "meta":
                continue
            if module_tables is None:
                module_tables = _module_tables(snapshot)
            is_in_module = id(edit.target) in module_tables
            if not is_dtensor(tensor):
                has_moved |= _follow_tensor(snapshot, handle, tensor, is_in_module)
            elif follows_shards and is_in_module:
                snapshot.hand_over(handle, tensor)
                has_moved = True
    return has_moved


def _replacements(edit: Edit) -> list[tuple[Handle, torch.Tensor]]:
    """Return the tensors that have replaced known ones, each with the old one's handle."""
    pairs: Any = [(edit.before, edit.value)]
    if type(edit.before) is Members and type(edit.value) is list:
        pairs = zip(edit.before, edit.value, strict=False)
    return [
        (before, now)
        for before, now in pairs
        if type(before) is Handle and issubclass(type(now), torch.Tensor)
    ]


def _module_tables(snapshot: Snapshot) -> set[int]:
    modules = [obj for obj in snapshot.unbatched() if issubclass(type(obj), torch.nn.Module)]
    return {id(table) for module in modules for table in pytorch.tensor_tables(module)}


def _follow_tensor(snapshot: Snapshot, handle: Handle, tensor: Any, is_in_module: bool) -> bool:
    before = snapshot.layout_before(handle)
    old_storage = _storage_that_moved(snapshot, before, tensor)
    if old_storage is None:
        return False
    # Outside a module, `x = x.to(device) + 1` makes a new tensor, and leaves the old one alone.
    if not is_in_module and not snapshot.has_same_bytes(storage_of(tensor), of=old_storage):
        return False
    snapshot.hand_over(handle, tensor)
    snapshot.hand_over(old_storage, storage_of(tensor))
    return True


def _follow_storage(snapshot: Snapshot, before: object, tensor: torch.Tensor) -> bool:
    old_storage = _storage_that_moved(snapshot, before, tensor)
    if old_storage is not None:
        snapshot.hand_over(old_storage, storage_of(tensor))
    return old_storage is not None


def _storage_that_moved(snapshot: Snapshot, before: object, tensor: torch.Tensor) -> Handle | None:
    """Return the old storage's handle, if `tensor` has a matching new storage on another device."""
    storage = storage_of(tensor)
    if storage is None or snapshot.handle_of(storage):
        return None
    if type(before) is not Layout or type(before.storage) is not Handle:
        return None
    old = before.storage
    if old.device == storage.device or "meta" in (old.device.type, storage.device.type):
        return None
    is_alike = layout_of(tensor, old) == before and snapshot.size_before(old) == storage.nbytes()
    return old if is_alike else None
