"""In the caller: what a rank is sent of an object that is updated in place, but isn't entered."""

import inspect
from typing import Any

from torchfoo._payload.mirror import outline
from torchfoo._payload.mirror.changes import Signal
from torchfoo._payload.mirror.outline import Node, Role
from torchfoo._payload.pickling import reducers
from torchfoo._payload.pickling.reducers import is_atom
from torchfoo._payload.state import memory, parts
from torchfoo._payload.state.parts import Kind, Mark
from torchfoo._payload.state.snapshot import value_to_send


def contents_of(node: Node) -> dict[Any, Any]:
    """By step, in the order in which they are to be written."""
    obj = node.obj
    if node.role is Role.CACHE:
        values = _cached_values(obj)
        if values:
            return {Signal.CACHED: values}
        return {}
    if node.role is Role.LARGE:
        members = {Mark.MEMBERS: list(outline.members_of(obj))}
        return members | dict(parts.attributes_of(obj))
    if parts.kind_of(obj) is Kind.ARRAY:
        return {Mark.MEMORY: memory.value_to_send(obj)}
    reading = outline.read(obj)
    others = {step: value_to_send(obj, step, reading) for step in reading}
    return {Mark.DATA: reducers.data_of(obj), **others}


def _cached_values(func: Any) -> dict[str, Any]:
    """The plain values in the one object that a function like a cached `get_config()` holds."""
    if func.cache_info().currsize != 1 or not _takes_nothing(func):
        return {}
    held = func()  # it can have been called in no other way, so this runs none of its code
    if type(held) is dict:
        values = held
    else:
        values = parts.attributes_of(held)
    return {name: value for name, value in values.items() if is_atom(value)}


def _takes_nothing(func: Any) -> bool:
    try:
        return not inspect.signature(func).parameters
    except (TypeError, ValueError, NameError):  # since Python 3.14, an annotation may be unknown
        return False
