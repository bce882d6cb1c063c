"""This module detects that ranks have changed the same object in different ways.

Only rank 0's changes come back, so the caller could silently get a partial result, or one rank's
share of its own data. Each rank therefore sends digests of its edits, which the caller compares.
"""

import random
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Sampler

from torchfoo._payload.pickling.reducers import data_of, is_atom
from torchfoo._payload.state import object_numbers, parts
from torchfoo._payload.state.digests import Digest
from torchfoo._payload.state.known import KnownObjects
from torchfoo._payload.state.memory import MappedFiles
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._payload.state.snapshot import Edit, as_sent, storage_of
from torchfoo._protocol.messages import EditDigests
from torchfoo._system.private import pytorch
from torchfoo._train import per_rank
from torchfoo._train.containers import is_dtensor

# Ranks may differ in objects of these classes. Models are compared separately, during training.
_NOT_COMPARED = (
    *(torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, torch.device),
    *(torch.Generator, random.Random, numpy.random.Generator, numpy.random.BitGenerator),
    *(numpy.random.RandomState, DataLoader, Sampler),
)


_PICKLED_ACCESSORS = {repr(Special.STATE), repr(Special.REBUILT)}


def is_compared(obj: Any) -> bool:
    """Return whether ranks are expected to agree on an object of this class."""
    is_ours = str(parts.class_dict(type(obj)).get("__module__")).startswith("torchfoo")
    return not (is_ours or issubclass(type(obj), _NOT_COMPARED) or is_dtensor(obj))


def training_state_in(objects: Iterable[Any]) -> set[int]:
    """Return the ids of these objects' parameters, buffers, gradients and optimizer state.

    The dicts that hold them count too, and so do their storages.
    """
    found: list[Any] = []
    for obj in objects:
        if issubclass(type(obj), torch.nn.Module):
            tables = pytorch.module_tables(obj)
            found += [
                *tables,
                *(each for table in pytorch.tensor_tables(obj) for each in table.values()),
            ]
            found += [each for each in vars(obj).values() if parts.kind_of(each) is Kind.TENSOR]
        elif issubclass(type(obj), torch.optim.Optimizer):
            state = vars(obj).get("state", {})
            found += [obj, state, *state.values()]
            found += [each for one in state.values() if type(one) is dict for each in one.values()]
        elif issubclass(type(obj), torch.amp.GradScaler):  # its state is keyed by optimizer ids
            found += [obj, *vars(obj).values()]
        elif parts.kind_of(obj) is Kind.TENSOR and obj.requires_grad and obj.is_leaf:
            found += [obj, obj.grad]
    found += [storage_of(each) for each in found if parts.kind_of(each) is Kind.TENSOR]
    return set(map(id, found))


def describe(edits: list[Edit], known: KnownObjects, shares: per_rank.ShardResults) -> EditDigests:
    """Return a digest of each edit of an object that came with the call."""

    def stand_in(obj: Any) -> object:
        number = known.number_of(obj)
        if number is not None and object_numbers.came_with_call(number):
            return (number,)
        return None if is_compared(obj) and not shares.is_share(obj) else ()

    files = MappedFiles()
    digests: EditDigests = {}
    for edit in edits:
        target, accessor, value, _ = as_sent(edit)
        number = known.number_of(target)
        is_module = issubclass(type(target), torch.nn.Module)
        if number is None or not object_numbers.came_with_call(number) or accessor == "grad":
            continue
        if parts.kind_of(value) is Kind.TENSOR if is_module else not is_compared(target):
            continue
        # `self.writer = Writer() if rank == 0 else None` is a change that only rank 0 makes.
        if value is None and edit.before is Special.ABSENT:
            continue
        digest = repr(value) if is_atom(value) else Digest(value, files, stand_in).value
        digests.setdefault(number, {})[key_of(edit.accessor)] = digest
    return digests


def key_of(accessor: Any) -> str:
    """Return a name for an edit's accessor that is the same in every process."""
    if type(accessor) is tuple and not is_atom(accessor[0]):
        return Digest(accessor, MappedFiles()).value.hex()
    return repr(Special.MEMBERS if accessor is Special.APPENDED else accessor)


def disputed(first: EditDigests, others: list[EditDigests]) -> dict[int, set[str]]:
    """Return the accessors, by object number, where another rank's edit differs from rank 0's."""
    found: dict[int, set[str]] = {}
    for digests in others:
        for number, by_accessor in digests.items():
            own = first.get(number, {})
            accessors = {
                key
                for key, digest in by_accessor.items()
                if own.get(key, b"") not in (digest, None)
            }
            # In a generator, only rank 0 numbers new objects. Other ranks see a change in one as
            # a change in the pickled state of the object that holds it.
            accessors -= _PICKLED_ACCESSORS - own.keys()
            if accessors:  # rank 0's other edits of this object, like deletions, are suspect too
                found.setdefault(number, set()).update(accessors, own.keys() - by_accessor.keys())
    return found


def loses_data(edit: Edit) -> bool:
    """Return whether the edit would replace the caller's data with a subset of it."""
    target, accessor, value, _ = edit
    if accessor is Special.DATA:
        return _is_partial(value, data_of(target))
    if accessor is Special.STATE or accessor is Special.REBUILT:
        return _is_partial(value, parts.reduce(target)[2] if accessor is Special.STATE else target)
    old = parts.read(target).get(accessor, Special.ABSENT)
    return type(accessor) is tuple if value is Special.ABSENT else _is_partial(value, old)


def _is_partial(new: Any, old: Any, depth: int = 3) -> bool:
    """Return whether `new` is a strict subset of `old`, or contains such a subset of its data."""
    if new is old or is_atom(old) or not depth:
        return False
    with suppress(TypeError, RuntimeError):  # one of them has no length
        if len(new) < len(old):
            is_subset = any(each is old for each in parts.attributes_of(new).values())
            if is_subset or (_has_items(old) and _items_of(new) <= _items_of(old)):
                return True
    if type(new) is not type(old) or parts.kind_of(old) is Kind.TENSOR:
        return False
    inside = dict(parts.children(old))
    return any(
        _is_partial(each, inside.get(child_key), depth - 1)
        for child_key, each in parts.children(new)
    )


def _has_items(obj: Any) -> bool:
    """Return whether the object is safe to iterate over. A dataset might load its items."""
    is_data = parts.kind_of(obj) in (Kind.TENSOR, Kind.ARRAY)
    return is_data or bool(parts.traits_of(type(obj)).base) or hasattr(type(obj), "iloc")


def _items_of(obj: Any) -> set[object]:
    if parts.kind_of(obj) is Kind.TENSOR:
        obj = data_of(obj).cpu().contiguous().reshape(len(obj), -1).view(torch.uint8).numpy()
    if parts.kind_of(obj) is Kind.ARRAY and not parts.holds_objects(obj):
        return {row.tobytes() for row in parts.plain_view(obj)}
    items = obj.index if hasattr(type(obj), "iloc") else obj  # a DataFrame iterates over columns
    files = MappedFiles()
    return {each if is_atom(each) else Digest(each, files).value for each in items}
