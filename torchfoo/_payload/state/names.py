"""This module names objects for warnings as the user would write them, such as `self.history`."""

from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import parts
from torchfoo._payload.state.parts import Kind
from torchfoo._payload.state.snapshot import storage_of

_MAX_VISITS = 100_000


def names_of(places: Collection[tuple[Any, Any]], roots: Iterable[tuple[str, Any]]) -> list[str]:
    """Name each `(object, accessor)`. `roots` are the call's arguments and globals, with names."""
    found: dict[int, str] = {}
    wanted = {id(obj) for obj, _ in places}
    pending = deque(roots)
    seen: dict[int, Any] = {}
    while pending and not wanted <= found.keys() and len(seen) < _MAX_VISITS:
        name, obj = pending.popleft()
        if is_atom(obj) or id(obj) in seen:
            continue
        seen[id(obj)] = obj
        found[id(obj)] = name
        if parts.kind_of(obj) is Kind.TENSOR:
            found.setdefault(id(storage_of(obj)), name)
        elif parts.kind_of(obj) not in (Kind.MODULE, Kind.CLASS) or id(obj) in wanted:
            pending += [(_join(name, child_key), each) for child_key, each in parts.children(obj)]
    # A dict is named as a whole, since each rank may have filled in many items.
    return [
        _join(
            found.get(id(obj), f"a {type(obj).__name__}"),
            None if type(accessor) is tuple else accessor,
        )
        for obj, accessor in places
    ]


def _join(name: str, child_key: Any) -> str:
    if type(child_key) is parts.Variable:
        return child_key.name
    if type(child_key) is str:
        return f"{name}.{child_key}"
    if type(child_key) is tuple or type(child_key) is int:
        return f"{name}[{child_key[0] if type(child_key) is tuple else child_key!r}]"
    return name
