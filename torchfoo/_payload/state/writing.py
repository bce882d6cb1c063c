"""The caller, or a rank, makes the other side's edits in its own objects here."""

import copy
from array import ArrayType
from contextlib import suppress
from typing import Any

from torchfoo._errors import summarize
from torchfoo._payload.state import memory, parts
from torchfoo._payload.state.digests import Digest
from torchfoo._payload.state.parts import Mark
from torchfoo._payload.state.snapshot import Edit


def write_all(edits: list[Edit]) -> list[tuple[Edit, str]]:
    """Make the edits, and return those that have failed, each with the reason."""
    failed = []
    for edit in sorted(edits, key=_order):
        try:
            write(edit.target, edit.step, edit.value)
        except Exception as error:
            failed.append((edit, summarize(error)))
    return failed


def _order(edit: Edit) -> int:
    """Put a tensor's data ahead of its gradient, and an object's parts ahead of its state."""
    if edit.step is Mark.MEMORY or edit.step is Mark.DATA:
        return 0
    if edit.step == "__class__":
        return 1
    return 3 if edit.step is Mark.STATE or edit.step is Mark.REBUILT else 2


def write(obj: Any, step: Any, value: Any) -> None:
    """Make one edit."""
    if step is Mark.MEMORY:
        memory.write(obj, value)
    elif step is Mark.STATE:
        _write_state(obj, value)
    elif step is Mark.REBUILT and type(obj) is ArrayType:
        obj[:] = value
    elif step is Mark.REBUILT:
        _write_differences(obj, parts.read(obj), parts.read(copy.copy(obj)), parts.read(value))
    else:
        parts.write(obj, step, value)


def can_be_rebuilt_in_place(obj: object) -> bool:
    """Return whether the object can take on the parts of a copy of it."""
    return type(obj) is ArrayType or not parts.traits_of(type(obj)).has_state_in_c


def _write_state(obj: Any, state: Any) -> None:
    """Give the object a new pickled state, but keep what its pickling leaves out.

    Setting a state may wipe other fields, like a cache or an open file. So the object's present
    state is set first, and only what the new one then changes beyond that is kept. In a state that
    is a dict, `Mark.ABSENT` stands for an entry that couldn't be sent.
    """
    if parts.traits_of(type(obj)).has_state_in_c:
        _set_state(obj, state)
        return
    original = parts.read(obj)
    present = None
    with suppress(Exception):  # a GradScaler refuses, if earlier edits show it in mid-step
        present = parts.reduce(obj)[2]
    try:
        if present is not None:
            _set_state(obj, present)
        baseline = parts.read(obj)
        if type(state) is dict:
            kept = present if type(present) is dict else {}
            for name in kept.keys() - state.keys():
                parts.attributes_of(obj).pop(name, None)
            state = {name: kept.get(name) if v is Mark.ABSENT else v for name, v in state.items()}
        _set_state(obj, state)
        changed = parts.read(obj)
    finally:
        _write_differences(obj, {}, parts.read(obj), original, by_identity=True)
    _write_differences(obj, original, baseline, changed)


def _set_state(obj: Any, state: Any) -> None:
    state = dict(state) if type(state) is dict else state  # it may be the object's own `__dict__`
    if hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
        return
    if not isinstance(state, dict | tuple | None):
        raise TypeError("it can't be changed in place")
    tables: Any = state if type(state) is tuple else [state]  # with slots, it is a pair
    for attributes in tables:
        for name, value in (attributes or {}).items():
            parts.write(obj, name, value)


def _write_differences(
    obj: Any,
    original: dict[Any, Any],
    old: dict[Any, Any],
    new: dict[Any, Any],
    by_identity: bool = False,
) -> None:
    """Write the parts in which `new` differs from `old`. `original` has the object's own."""
    files = memory.MappedFiles()
    for step in {**old, **new}:
        own, before, after = (each.get(step, Mark.ABSENT) for each in (original, old, new))
        if before is after:
            continue
        is_copied = before is not own and not by_identity
        if is_copied and Digest(before, files).value == Digest(after, files).value:
            continue
        # Its pickling copies this container, but others may refer to the object's own.
        if is_copied and type(own) is type(after) and type(own) in (list, dict, set):
            own.clear()
            (own.extend if type(own) is list else own.update)(after)
        else:
            parts.write(obj, step, after)
