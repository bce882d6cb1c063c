"""This module finds the caller's changes to a paused generator's tensors, models and optimizers.

The ranks get those changes when they resume, along with the changes to small plain objects.
"""

from types import FunctionType
from typing import Any

import numpy
import torch

from torchfoo._payload.pickling.pickler import Pickler
from torchfoo._payload.pickling.reducers import data_of
from torchfoo._payload.state import memory, parts
from torchfoo._payload.state.object_numbers import Path
from torchfoo._payload.state.parts import Kind, Special
from torchfoo._payload.state.snapshot import Edit, Snapshot, by_class, is_same, storage_of
from torchfoo._system.private import pytorch

_BY_PATH = Kind.TENSOR, Kind.PLAIN, Kind.CUSTOM_PICKLE, Kind.ARRAY


class Paths:
    """Pickle keys that all ranks can resolve: paths, since only rank 0 numbers new objects."""

    def __init__(self, numbers: dict[int, int], paths: dict[int, Path]) -> None:
        self._numbers = numbers
        self._paths = paths

    def key_of(self, obj: Any) -> Path | None:
        """Return the object's path, or `None` if the object has to be pickled."""
        number = self._numbers.get(id(obj))
        if number is None or parts.kind_of(obj) not in _BY_PATH:
            return None
        return self._paths.get(number, (number,))

    def for_probe(self) -> "Paths":
        """Return this object itself, since it records nothing."""
        return self


def groups_of(optimizers: list[Any]) -> list[Any]:
    """Return each optimizer's `param_groups` list and its groups. This triggers no fetch."""
    return [each for one in optimizers for each in (one.param_groups, *one.param_groups)]


def of_models_and_optimizers(snapshot: Snapshot, objects: list[Any]) -> list[Edit]:
    """Return the edits of the models, optimizers and tensors in `objects`, but not of bytes."""
    wanted = []
    for obj in objects:
        if parts.kind_of(obj) is Kind.TENSOR:
            wanted.append(obj)
        elif isinstance(obj, torch.optim.Optimizer):
            wanted += [obj, obj.state, *obj.state.values(), *groups_of([obj])]
        elif isinstance(obj, torch.nn.Module):
            wanted += [obj, *pytorch.module_tables(obj)]
    return snapshot.edits(wanted)


def of_memory(snapshot: Snapshot, objects: list[Any], edits: list[Edit]) -> list[Edit]:
    """Return the edits of the bytes of the tensors in `objects`.

    If `edits` gave a tensor a new storage, that storage is added to the snapshot.
    """
    replaced = [storage_of(edit.target) for edit in edits if edit.accessor is Special.DATA]
    new = [each for each in replaced if each is not None and not snapshot.handle_of(each)]
    snapshot.add(by_class(new))  # so that later changes to them show
    tensors = (obj for obj in objects if parts.kind_of(obj) is Kind.TENSOR)
    storages = {id(storage): storage for storage in map(storage_of, tensors)}
    return snapshot.memory_edits(storages.values())


def of_shared_arrays(snapshot: Snapshot, memory_edits: list[Edit]) -> list[Edit]:
    """Return edits of arrays that share a changed storage. The ranks' arrays change with it too."""
    storages = [edit.target for edit in memory_edits if memory.may_back_an_array(edit.target)]
    if not storages:
        return []
    arrays = [obj for obj in snapshot.unbatched() if parts.kind_of(obj) is Kind.ARRAY]
    tied = []
    for data in map(memory.bytes_of, storages):
        tied += [each for each in arrays if numpy.may_share_memory(parts.plain_view(each), data)]
    return snapshot.memory_edits(tied)


def as_tensor_edits(snapshot: Snapshot, memory_edits: list[Edit]) -> list[Edit]:
    """Turn edits of storages into edits of their tensors, as each rank has its own storages."""
    rewritten = {id(edit.target) for edit in memory_edits}
    objects = snapshot.unbatched() if rewritten else []
    tensors = (obj for obj in objects if parts.kind_of(obj) is Kind.TENSOR)
    return [Edit(t, Special.DATA, data_of(t)) for t in tensors if id(storage_of(t)) in rewritten]


class ScriptGlobals:
    """The script's globals that a generator reads, which the caller's loop may rebind."""

    def __init__(self, pickler: Pickler) -> None:
        functions = [each for each in pickler.definitions if type(each) is FunctionType]
        by_script = {each.__globals__.get("__name__"): each for each in functions}
        self._values = {
            (by_script[script], name): by_script[script].__globals__.get(name)
            for script, name in pickler.globals - pickler.assigned
            if script in by_script
        }

    def take_edits(self) -> list[Edit]:
        """Return an edit for each global that has been rebound since this was last called."""
        edits = []
        for (func, name), before in self._values.items():
            value = self._values[func, name] = func.__globals__.get(name, before)
            if not is_same(before, value):
                edits.append(Edit(func, parts.Variable(parts.Scope.GLOBAL, name), value))
        return edits
