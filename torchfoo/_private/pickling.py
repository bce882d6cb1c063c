"""Private APIs of cloudpickle.

It decides by itself what goes by value, and has only a global switch to overrule it.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle.cloudpickle


def function_by_value(pickler: Any, func: FunctionType) -> tuple[Any, ...]:
    return pickler._dynamic_function_reduce(func)


def class_by_value(cls: type) -> tuple[Any, ...]:
    return cloudpickle.cloudpickle._dynamic_class_reduce(cls)


def with_globals(
    reduced: tuple[Any, ...], namespace: object, send: Callable[[dict[str, Any]], dict[str, Any]]
) -> tuple[Any, ...]:
    """Make a function live in a module's real namespace. `send` chooses what is put there."""
    make, (code, _, *rest), (attributes, slots), *tail = reduced
    attributes.pop("pytestmark", None)  # of no use in a rank, and it would import pytest
    slots = {**slots, "__globals__": send(slots["__globals__"])}
    return make, (code, namespace, *rest), (attributes, slots), *tail
