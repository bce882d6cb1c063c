"""This module applies the other side's edits to the objects of the caller or of a rank."""

import copy
from array import ArrayType
from contextlib import suppress
from typing import Any

from torchfoo._errors import summarize
from torchfoo._payload.state import memory, parts
from torchfoo._payload.state.digests import Digest
from torchfoo._payload.state.parts import Special
from torchfoo._payload.state.snapshot import Edit


def write_all(edits: list[Edit]) -> list[tuple[Edit, str]]:
    """Apply the edits, and return those that have failed, each with the reason."""
    failed = []
    states = {}
    for edit in edits:  # read the old states first, since other edits may change their contents
        if edit.accessor is Special.STATE and not parts.traits_of(type(edit.target)).has_state_in_c:
            with suppress(Exception):  # a GradScaler can't be pickled in mid-step
                states[id(edit.target)] = _try_own_state(edit.target)
    for edit in sorted(edits, key=_order):
        try:
            if edit.accessor is Special.STATE and id(edit.target) in states:
                _write_state(edit.target, edit.value, *states[id(edit.target)])
            else:
                _write(edit.target, edit.accessor, edit.value)
        except Exception as error:
            failed.append((edit, summarize(error)))
    return failed


def _order(edit: Edit) -> int:
    """Put a tensor's data ahead of its gradient, and an object's parts ahead of its state."""
    if edit.accessor is Special.MEMORY or edit.accessor is Special.DATA:
        return 0
    if edit.accessor == "__class__":
        return 1
    return 3 if edit.accessor is Special.STATE or edit.accessor is Special.REBUILT else 2


def _write(obj: Any, accessor: Any, value: Any) -> None:
    if accessor is Special.MEMORY:
        memory.write(obj, value)
    elif accessor is Special.STATE:
        _set_state(obj, value)
    elif accessor is Special.REBUILT and type(obj) is ArrayType:
        obj[:] = value
    elif accessor is Special.REBUILT:
        _write_differences(obj, _copied_parts(obj, parts.read(copy.copy(obj))), parts.read(value))
    else:
        parts.write(obj, accessor, value)


def can_be_rebuilt_in_place(obj: object) -> bool:
    """Return whether the object can be updated in place from a changed copy of it."""
    return type(obj) is ArrayType or not parts.traits_of(type(obj)).has_state_in_c


def _try_own_state(obj: Any) -> tuple[Any, dict[Any, bytes]]:
    """Return the object's pickled state, and digests of the parts that setting it would change.

    Setting a state may wipe fields that pickling leaves out, like a cache or an open file.
    """
    state = parts.reduce(obj)[2]
    return state, _copied_parts(obj, _parts_with_state(obj, state, ()))


def _write_state(obj: Any, state: Any, old_state: Any, copied: dict[Any, bytes]) -> None:
    """Set the new state, but skip side effects that setting the old state would have too.

    In a state that is a dict, `Special.ABSENT` stands for an entry that couldn't be sent.
    """
    removed: Any = ()
    if type(state) is dict and type(old_state) is dict:
        removed = old_state.keys() - state.keys()
        state = {
            k: old_state.get(k) if each is Special.ABSENT else each for k, each in state.items()
        }
    _write_differences(obj, copied, _parts_with_state(obj, state, removed))


def _parts_with_state(obj: Any, state: Any, removed: Any) -> dict[Any, Any]:
    """Return the parts that the object would have with this state, and leave it unchanged."""
    original = parts.read(obj)
    try:
        for name in removed:
            parts.attributes_of(obj).pop(name, None)
        if state is not None:
            _set_state(obj, state)
        return parts.read(obj)
    finally:
        now = parts.read(obj)
        for accessor in {**now, **original}:
            if now.get(accessor, Special.ABSENT) is not original.get(accessor, Special.ABSENT):
                parts.write(obj, accessor, original.get(accessor, Special.ABSENT))


def _copied_parts(obj: Any, unpickled: dict[Any, Any]) -> dict[Any, bytes]:
    """Return a digest of each part that a pickle round trip replaces or removes."""
    own = parts.read(obj)
    found = {accessor: unpickled.get(accessor, Special.ABSENT) for accessor in {**own, **unpickled}}
    return {
        accessor: _digest(v)
        for accessor, v in found.items()
        if v is not own.get(accessor, Special.ABSENT)
    }


def _digest(value: Any) -> bytes:
    return Digest(value, memory.MappedFiles()).value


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


def _write_differences(obj: Any, copied: dict[Any, bytes], new: dict[Any, Any]) -> None:
    """Write the `new` parts, except those that equal the old ones after a pickle round trip."""
    own_parts = parts.read(obj)
    for accessor in {**own_parts, **new}:
        own, value = own_parts.get(accessor, Special.ABSENT), new.get(accessor, Special.ABSENT)
        if own is value or (accessor in copied and copied[accessor] == _digest(value)):
            continue
        # Pickling copies this container. Update the original, since others may refer to it.
        if accessor in copied and type(own) is type(value) and type(own) in (list, dict, set):
            own.clear()
            (own.extend if type(own) is list else own.update)(value)
        else:
            parts.write(obj, accessor, value)
