"""Private APIs of cloudpickle and `enum`, for classes that go by value.

cloudpickle's public way builds a class with no slots, and runs its bases' hooks again.
"""

from enum import Enum
from typing import Any

import cloudpickle.cloudpickle

set_class_state = cloudpickle.cloudpickle._class_setstate


def class_state(cls: type) -> tuple[dict[str, Any], Any]:
    attributes, rest = cloudpickle.cloudpickle._class_getstate(cls)
    attributes.pop("pytestmark", None)  # of no use in a rank, and it would import pytest
    if issubclass(cls, Enum):
        for name in list(attributes):
            bookkeeping = name[0] == name[-1] == "_" and name[:2] != "__"
            if name in cls.__members__ or (bookkeeping and name not in ("_missing_", "_boundary_")):
                del attributes[name]
    return attributes, rest


def member_recipe(member: Any) -> tuple[type, tuple[Any, ...], Any]:
    """What makes an enum's member without its own `__new__`: a type, its arguments, the value."""
    mixin = member._member_type_
    if mixin.__new__ is object.__new__:
        return object, (), member._value_
    if hasattr(mixin, "__getnewargs__"):
        return mixin, mixin.__getnewargs__(member), member._value_
    return mixin, mixin.__reduce__(member)[1], member._value_


def new_member(cls: Any, *recipe: Any) -> Any:
    # An enum of tuples gets its arguments in one more tuple.
    mixin, args, value = recipe if len(recipe) == 3 else recipe[0]
    member = mixin.__new__(cls, *args)
    member._value_ = value
    return member
