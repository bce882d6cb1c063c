"""In the caller: what its loop has changed in a paused generator's tensors, models and optimizers.

Those changes reach the ranks as they go on. Any other stays the caller's own.
"""

from typing import Any

import numpy
import torch

from torchfoo._payload.pickling.reducers import data_of
from torchfoo._payload.state import memory, parts
from torchfoo._payload.state.ledger import Path
from torchfoo._payload.state.parts import Kind, Mark
from torchfoo._payload.state.snapshot import Edit, Snapshot, by_class, storage_of


class Paths:
    """The keys of a pickle for all ranks. Only rank 0 knows the numbers of later objects."""

    def __init__(self, numbers: dict[int, int], paths: dict[int, Path]) -> None:
        self._numbers = numbers
        self._paths = paths

    def key_of(self, obj: Any) -> Path | None:
        number = self._numbers.get(id(obj))
        if number is None or parts.kind_of(obj) not in (Kind.TENSOR, Kind.PLAIN):
            return None
        return self._paths.get(number, (number,))

    def for_a_probe(self) -> "Paths":
        return self


def groups_of(optimizers: list[Any]) -> list[Any]:
    """Reading these fetches nothing."""
    return [each for one in optimizers for each in (one.param_groups, *one.param_groups)]


def of_models_and_optimizers(snapshot: Snapshot, objects: list[Any]) -> list[Edit]:
    """And of tensors, but for their bytes."""
    wanted = []
    for obj in objects:
        if parts.kind_of(obj) is Kind.TENSOR:
            wanted.append(obj)
        elif isinstance(obj, torch.optim.Optimizer):
            wanted += [obj, obj.state, *obj.state.values(), *groups_of([obj])]
        elif isinstance(obj, torch.nn.Module):
            # These are its tables of parameters, buffers, layers and hooks.
            tables = (value for name, value in vars(obj).items() if name in _TABLES)
            wanted += [obj, *tables]
    return snapshot.edits(wanted)


_TABLES = {name for name, value in vars(torch.nn.Module()).items() if isinstance(value, dict | set)}


def of_memory(snapshot: Snapshot, objects: list[Any], edits: list[Edit]) -> list[Edit]:
    """Of the tensors among the `objects`. Their `edits` may have given them new storages."""
    replaced = [storage_of(edit.target) for edit in edits if edit.step is Mark.DATA]
    new = [each for each in replaced if each is not None and not snapshot.handle_of(each)]
    snapshot.add(by_class(new))  # so that later changes to them show
    tensors = (obj for obj in objects if parts.kind_of(obj) is Kind.TENSOR)
    storages = {id(storage): storage for storage in map(storage_of, tensors)}
    return snapshot.memory_edits(storages.values())


def of_tied_arrays(snapshot: Snapshot, memory_edits: list[Edit]) -> list[Edit]:
    """An array on a tensor's memory changes with it, in the ranks too."""
    storages = (edit.target for edit in memory_edits)
    lent = [each for each in storages if each.device.type == "cpu" and not each.resizable()]
    if not lent:
        return []
    arrays = [obj for obj in snapshot.compared_singly() if parts.kind_of(obj) is Kind.ARRAY]
    tied = []
    for data in map(memory.bytes_of, lent):
        tied += [each for each in arrays if numpy.may_share_memory(parts.plain_view(each), data)]
    return snapshot.memory_edits(tied)


def as_tensors_values(snapshot: Snapshot, memory_edits: list[Edit]) -> list[Edit]:
    """Each rank has its own storages, so the bytes go as the values of each tensor on them."""
    rewritten = {id(edit.target) for edit in memory_edits}
    if rewritten:
        objects = snapshot.compared_singly()
    else:
        objects = []
    tensors = (obj for obj in objects if parts.kind_of(obj) is Kind.TENSOR)
    return [Edit(t, Mark.DATA, data_of(t)) for t in tensors if id(storage_of(t)) in rewritten]
