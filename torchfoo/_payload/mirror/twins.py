"""In a rank: giving the objects that its own imports have made the caller's values."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from torchfoo._errors import debug
from torchfoo._payload.mirror import outline
from torchfoo._payload.mirror.changes import Key, ModuleEdit, Reference, Signal, Twin, name_of
from torchfoo._payload.mirror.outline import Global, Path
from torchfoo._payload.mirror.own_values import Cause, OwnValues
from torchfoo._payload.state import memory, parts
from torchfoo._payload.state.parts import Kind, Mark

# If a rank's import has made no such container, as with keys drawn at random, a new one will do.
_CONTAINERS = {"dict": dict, "list": list, "set": set}


class Twins:
    def __init__(self, own_values: OwnValues) -> None:
        self._own_values = own_values
        # A path describes the modules as imported, so it is followed once, before they change.
        self._by_path: dict[Path, Any] = {}
        self._by_number: dict[int, Any] = {}
        self._displaced: dict[Path, Any] = {}  # what the import had put where an edit has written

    def find(self, key: Key) -> Any:
        if not isinstance(key, Twin):
            return self._by_number[key]
        obj = self._follow(key.path)
        if type(obj).__name__ == key.class_name or key.class_name == "module":
            return obj
        if key.class_name not in _CONTAINERS:
            raise LookupError(f"this rank's import has made no such {name_of(key.path)}")
        self._by_path[key.path] = _CONTAINERS[key.class_name]()
        return self._by_path[key.path]

    def _follow(self, path: Path) -> Any:
        if path in self._by_path:
            return self._by_path[path]
        if path in self._displaced:
            return self._displaced[path]
        if len(path) == 1:
            return importlib.import_module(path[0])
        try:
            obj = outline.child(self._follow(path[:-1]), path[-1])
        except ImportError:  # another host needn't have all that the caller has
            return Mark.ABSENT
        if obj is not Mark.ABSENT:
            self._by_path[path] = obj
        return obj

    def depends_on_rank(self, key: Key) -> bool:
        if not isinstance(key, Twin) or len(key.path) == 1:
            return False
        if "_parameters" in key.path or "_buffers" in key.path:  # DDP makes them rank 0's anyway
            return False
        return self._own_values.cause_of(key.path) is Cause.RANK

    def introduce(self, objects: Iterable[tuple[int, Any]]) -> None:
        self._by_number.update(objects)

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self._by_number.pop(number, None)

    def forget_module(self, name: str) -> None:
        """It is about to be imported again."""
        for table in (self._by_path, self._displaced):
            for path in [path for path in table if path[0] == name]:
                del table[path]

    @contextmanager
    def as_before_an_import(self, values: dict[tuple[Path, Any], Any]) -> Iterator[None]:
        """Set the plain values that the caller's import saw, for this rank's to see."""
        undo = []
        for (path, step), value in values.items():
            with suppress(Exception):
                owner = self._follow(path)
                undo.append((owner, step, outline.child(owner, step)))
                parts.write(owner, step, value)
        try:
            yield
        finally:
            for owner, step, value in undo:
                with suppress(Exception):
                    parts.write(owner, step, value)

    def apply(self, edits: Iterable[ModuleEdit]) -> dict[Global, Exception]:
        """Returns why some of them can't be made here."""
        failures: dict[Global, Exception] = {}
        resolved = []
        for edit in edits:
            with self._noting_failure(edit, failures):
                resolved.append((edit, *self._resolve(edit)))
        for edit, owner, value in resolved:
            with self._noting_failure(edit, failures):
                self._write(edit, owner, value)
        return failures

    @contextmanager
    def _noting_failure(
        self, edit: ModuleEdit, failures: dict[Global, Exception]
    ) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            debug("can't set a part of %s", name_of(edit.root), exc_info=True)
            if not (edit.as_imported and self._cause(edit)):
                failures[edit.root] = error

    def _cause(self, edit: ModuleEdit) -> Cause | None:
        """Why this rank's import may have put something else there than the caller's."""
        if not isinstance(edit.key, Twin):
            return None
        return self._own_values.cause_of((*edit.key.path, edit.step))

    def _resolve(self, edit: ModuleEdit) -> tuple[Any, Any]:
        owner = self.find(edit.key)
        if type(edit.value) is Reference:
            return owner, self.find(edit.value.key)
        return owner, edit.value

    def _write(self, edit: ModuleEdit, owner: Any, value: Any) -> None:
        step = edit.step
        cause = None
        if edit.as_imported:
            cause = self._cause(edit)
        if parts.kind_of(owner) in (Kind.TENSOR, Kind.ARRAY):
            if cause is not Cause.RANK:
                _write_data(owner, step, value, keeps_device=cause is not None)
            return
        place = None
        if isinstance(edit.key, Twin):
            place = (*edit.key.path, step)
        if place and (cause or value is Signal.AS_IMPORTED):
            if place in self._displaced:
                parts.write(owner, step, self._displaced.pop(place))
            return
        if place and place not in self._displaced:
            self._keep_own(edit, place, owner)
        if step is Signal.CACHED:
            held = owner()
            (held if type(held) is dict else vars(held)).update(value)
            return
        if step is Mark.ORDER and edit.as_imported:
            for key in dict.keys(owner) - set(value):  # the import has drawn other keys here
                parts.write(owner, (key,), Mark.ABSENT)
        parts.write(owner, step, value)

    def _keep_own(self, edit: ModuleEdit, place: Path, owner: Any) -> None:
        """The caller may undo its change. What it couldn't send then has to come from here."""
        if edit.as_imported or edit.step in (Mark.ORDER, Signal.CACHED):
            return
        if edit.step is not Mark.MEMBERS:
            self._displaced[place] = outline.child(owner, edit.step)
        elif self._cause(edit):
            self._displaced[place] = list(outline.members_of(owner))


def _write_data(owner: Any, step: Any, value: Any, keeps_device: bool) -> None:
    if step is Mark.MEMORY and parts.holds_objects(owner) is False:
        if not isinstance(owner, bytearray) and memory.outline(owner) != memory.outline(value):
            raise ValueError(f"the rank's own is {owner.dtype} of shape {owner.shape}")
        memory.write(owner, value)
        return
    if isinstance(value, torch.Tensor) and step in (Mark.DATA, "grad") and keeps_device:
        value = value.to(owner.device)
    parts.write(owner, step, value)
