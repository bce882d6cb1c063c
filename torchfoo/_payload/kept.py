"""This module defines `Kept`, and stores the objects that it refers to."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from torchfoo._payload.call import is_running
from torchfoo._train import training_state

R = TypeVar("R", covariant=True)

_kept: dict[int, Any] = {}  # what this process holds as a rank, by the number of its call


def hold(number: int, value: Any) -> None:
    """Keep a value in this rank, under the number of the call that made it."""
    _kept[number] = value


def forget(number: int | None = None) -> None:
    """Free one kept object, or all."""
    for key in list(_kept) if number is None else [number]:
        _kept.pop(key, None)


class Kept(Generic[R]):
    """A `Kept` refers to an object that each rank holds. Dropping it frees those objects.

    Pass it as an argument of `Ranks.run`, `keep` or `map`, and each rank gets its own object.
    """

    __module__ = "torchfoo"

    def __init__(
        self, number: int, label: str = "", fetch: Callable[["Kept[R]"], R] | None = None
    ) -> None:
        self._number = number
        self._label = label
        self._fetch = fetch
        _handles[number] = self

    def get(self) -> R:
        """Return this rank's own object or, in the caller, a copy of rank 0's."""
        if self._fetch and not (is_running() and self._number in _kept):
            return self._fetch(self)
        return resolve_kept(self)

    def __repr__(self) -> str:
        return f"<Kept: {self._label}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _handle, (self._number, self._label)

    if not TYPE_CHECKING:  # a type checker should go on refusing these

        def __call__(self, *_: Any, **__: Any) -> NoReturn:
            raise TypeError(_ONLY_A_HANDLE)

        __getitem__ = __iter__ = __call__

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a Kept has no {name!r}: {_ONLY_A_HANDLE}")


_ONLY_A_HANDLE = (
    "a Kept only stands for the ranks' objects. Pass it as an argument, as in "
    "ranks.run(func, kept), or take the object with its .get()"
)
_handles: "weakref.WeakValueDictionary[int, Kept[Any]]" = weakref.WeakValueDictionary()


def _handle(number: int, label: str) -> Kept[Any]:
    return _handles.get(number) or Kept(number, label)


def resolve_kept(argument: Any) -> Any:
    """Return this rank's object if the argument is a `Kept`, or else the argument itself."""
    if type(argument) is not Kept:
        return argument
    if argument._number not in _kept:
        raise RuntimeError("this Kept was dropped, or belongs to other ranks; pass its .get()")
    training_state.current().keep_models()
    return _kept[argument._number]
