"""The state of the user's modules. A rank's own import would miss what the caller has changed."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torchfoo._packing import scripts


def used_by(func: object, args: Iterable[object]) -> Iterator[tuple[object, str, Any]]:
    """The globals that an importable function uses, itself or through its module's other code."""
    pending: list[Any] = list(args)
    while isinstance(func, functools.partial) or inspect.ismethod(func):
        pending.append(getattr(func, "__self__", None))
        func = func.func if isinstance(func, functools.partial) else func.__func__
    root = inspect.unwrap(func) if isinstance(func, FunctionType) else None
    module = scripts.home(root) if isinstance(root, FunctionType) else None
    if module is None or scripts.is_script(module.__name__):
        return
    seen: set[object] = set()
    pending.append(root)
    while pending:
        item = pending.pop()
        if isinstance(item, FunctionType) and scripts.home(item := inspect.unwrap(item)) is module:
            for name, value in scripts.used_globals(item).items():
                if name not in seen:
                    seen.add(name)
                    pending.append(value)
                    yield module, name, value
        for cls in (item if isinstance(item, type) else type(item)).__mro__:
            if cls.__module__ == module.__name__ and cls not in seen:
                seen.add(cls)
                pending += vars(cls).values()


def assigned_by_script() -> Iterator[tuple[object, str, Any]]:
    """What lines like `config.LR = 1` or `Config.lr = 1` have set in the user's other modules."""
    for first, *steps in scripts.assignments():
        owner = vars(sys.modules["__main__"]).get(first)
        for step in steps:
            if not isinstance(owner, ModuleType | type) or step not in vars(owner):
                break
            name = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
            value = vars(owner)[step]
            if scripts.is_users(name) and not isinstance(value, ModuleType):
                yield owner, step, value
            owner = value


def importable() -> dict[int, str]:
    """The names of the objects in the user's modules that `adopt` can update, by their ids."""
    return {
        id(value): f"{module}:{name}"
        for module in filter(scripts.is_users, list(sys.modules))
        for name, value in vars(sys.modules[module]).items()
        if is_updatable(value)
    }


def is_updatable(obj: object) -> bool:
    """Whether all of an object's state is in its items and its `__dict__`."""
    kind: Any = type(obj)
    if issubclass(kind, dict | list | set | SimpleNamespace):
        return True
    hidden = any(vars(cls).get("__slots__") or "__del__" in vars(cls) for cls in kind.__mro__)
    return kind.__new__ is object.__new__ and not hidden


def adopt(own: Any, sent: Any) -> Any:
    """Give a rank's own object the caller's state, in place: other modules hold it too."""
    if own is sent or type(own) is not type(sent) or not is_updatable(own):
        return sent
    if isinstance(own, list):
        own[:] = sent
    elif isinstance(own, dict | set):
        own.clear()
        own.update(sent)
    with suppress(TypeError):  # it has no `__dict__`
        state = {} if vars(sent) is sent else dict(vars(sent))
        vars(own).update(state)
    return own


def rejoin(name: str, sent: Any) -> Any:
    """For a script's `from config import cfg`, which must stay the module's own object."""
    try:
        return adopt(pkgutil.resolve_name(name), sent)
    except (ImportError, AttributeError):  # another host may lack the module
        return sent
