"""This module fetches an object's state on first use, while a generator is paused.

A stale object's class is swapped for a subclass. Its first use puts every stale object of that call
back in its real class, and then fetches the state from rank 0. So later uses cost nothing.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchfoo._payload.state import parts
from torchfoo._train import containers

# An optimizer's other attributes are up to date at every `yield`.
_OPTIMIZER_STATE = ("state", "__reduce_ex__", "__getstate__", "__dict__")
# torch looks these up twice, to check for them and to call them. A fetch must not come in between.
_LOOKED_UP_TWICE = ("__torch_function__", "__torch_dispatch__")

_groups: dict[int, list["StaleObjects"]] = {}  # by the id of a stale object
_subclasses = weakref.WeakValueDictionary[int, type]()  # by the id of the real class
_fetches = 0


def can_be_stale(obj: object) -> bool:
    """Return whether the object is a tensor, a module or an optimizer."""
    return issubclass(type(obj), torch.Tensor | torch.nn.Module | torch.optim.Optimizer)


def count_fetches() -> int:
    """Return how many fetches this process has made."""
    return _fetches


class StaleObjects:
    """The stale objects of one call."""

    def __init__(self, fetch: Callable[[], None]) -> None:
        self._fetch = fetch
        self._objects: dict[int, Any] = {}
        self.is_marked = False

    def mark(self, objects: list[Any]) -> None:
        """Make the first use of any of these objects fetch the call's state."""
        self.is_marked = True
        for obj in objects:
            if id(obj) in self._objects:
                continue
            self._objects[id(obj)] = obj
            if id(obj) not in _groups:
                parts.write(obj, "__class__", _subclass_of(type(obj)))
            _groups.setdefault(id(obj), []).append(self)

    def unmark(self) -> None:
        """Put all objects back in their real classes."""
        self.is_marked = False
        for obj in list(self._objects.values()):
            self.release(obj)

    def release(self, obj: Any) -> None:
        """Put one object back in its real class, unless another generator has it too."""
        if self._objects.pop(id(obj), None) is None:
            return
        _groups[id(obj)].remove(self)
        if not _groups[id(obj)]:
            del _groups[id(obj)]
            parts.write(obj, "__class__", real_class(obj))

    def fetch(self) -> None:
        """Fetch the call's state, and count the fetch."""
        global _fetches
        _fetches += 1
        self._fetch()


def is_stale(obj: object) -> bool:
    """Return whether the object is marked stale."""
    return issubclass(type(obj), _Stale)


def real_class(obj: object) -> Any:
    """Return the object's own class, even while it is stale."""
    return type(obj).__bases__[-1] if is_stale(obj) else type(obj)


def refresh(obj: object) -> None:
    """Fetch the object's state from each paused generator that has it."""
    for group in list(_groups.get(id(obj), ())):
        group.fetch()


class _Stale:
    """A mixin that fetches an object's state when one of its attributes is used."""

    def __init_subclass__(cls) -> None:
        """Keep the real class's hook from running, since it might register the subclass."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Create an instance of the real class, as `type(model)(...)` expects."""
        return cls.__bases__[-1](*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # `isinstance` asks for it
            return real_class(self)
        if name in _LOOKED_UP_TWICE:
            return super().__getattribute__(name)
        is_optimizer = issubclass(type(self), torch.optim.Optimizer)
        if is_optimizer and name not in _OPTIMIZER_STATE:
            return super().__getattribute__(name)
        refresh(self)
        return real_class(self).__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not issubclass(type(self), torch.optim.Optimizer):
            refresh(self)
        real_class(self).__setattr__(self, name, value)


class _StaleTensor(_Stale):
    """A mixin that also fetches when the tensor is passed to a torch function."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in containers.leaves((args, kwargs)).values():
            refresh(argument)
        return func(*args, **kwargs)


def _subclass_of(cls: type) -> type:
    subclass = _subclasses.get(id(cls))
    if subclass is not None:
        return subclass
    body = {"__slots__": (), "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    metaclass: Any = type(cls)
    if issubclass(cls, torch.Tensor):  # torch's metaclass must run, to set up the memory layout
        subclass = metaclass(cls.__name__, (_StaleTensor, cls), body)
    else:  # bypass a user's metaclass, which might register the subclass
        subclass = type.__new__(metaclass, cls.__name__, (_Stale, cls), body)
    _subclasses[id(cls)] = subclass
    return subclass
