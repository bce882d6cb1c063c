"""`on_caller` keeps a function in the caller, and sends the ranks only a token for it."""

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar

from torchfoo._payload.call import new_number
from torchfoo._rank import silence

P = ParamSpec("P")
R = TypeVar("R")
Token = tuple[str, int]

# In a rank that torchfoo started, this sends a call to the caller.
forward: Callable[[Token, tuple[Any, ...], dict[str, Any]], Any] | None = None
by_token: "weakref.WeakValueDictionary[Token, OnCaller]" = weakref.WeakValueDictionary()
_made_by_import: dict[str, tuple[object, int]] = {}  # by module: its spec, and how many so far


class OnCaller:
    """This wrapper pickles as a token, and forwards a rank's calls of it to the caller."""

    # Slots, since `functools.wraps` would copy `func` from a `__dict__`, and it would be pickled.
    __slots__ = ("__dict__", "__weakref__", "func", "token")

    def __init__(self, token: Token, name: str, func: Callable[..., Any] | None) -> None:
        self.token = token
        self.func = func
        self.__name__ = name
        by_token[token] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if forward:
            return forward(self.token, args, kwargs)
        if self.func is None:
            raise RuntimeError(f"{self.__name__} runs in the caller, which only a rank can reach")
        with silence.lifted():
            return self.func(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.token, self.__name__)


def _arrive(token: Token, name: str) -> OnCaller:
    return by_token.get(token) or OnCaller(token, name, None)


def on_caller(func: Callable[P, R]) -> Callable[P, R]:
    """Wrap `func`, so that a rank's call of it runs in the caller, on the caller's own objects.

    The rank waits for the value or the exception. Such a call is not a collective.

    Args:
        func: Any callable. It needn't be picklable, but its arguments and its value must be.

    Returns:
        A callable that takes the arguments of `func`, and that can be sent to the ranks.

    Raises:
        TypeError: If `func` isn't callable.

    Example:
        >>> losses = []
        >>> log = tfoo.rank_zero_only(tfoo.on_caller(losses.append))
        >>> tfoo.parallelize(2)(lambda: log(0.5))()
        >>> losses
        [0.5]
    """
    if not callable(func):
        raise TypeError(f"on_caller takes a function, not {func!r}")
    wrapper = OnCaller(_new_token(), getattr(func, "__name__", type(func).__name__), func)
    wrapper.__doc__ = func.__doc__
    return wrapper


def _new_token() -> Token:
    """Return a token that identifies a new wrapper across processes.

    A rank imports the user's modules again, so the n-th wrapper of an import gets the same token.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    namespace = frame.f_globals if frame else {}
    name = namespace.get("__name__")
    spec = namespace.get("__spec__")
    if not (name and spec) or name == "__main__":
        return "", new_number()
    last_spec, count = _made_by_import.get(name, (None, 0))
    is_same_import = last_spec is spec  # a reload has a new spec
    _made_by_import[name] = spec, (count + 1 if is_same_import else 0)
    return name, _made_by_import[name][1]


def find(token: Token) -> Callable[..., Any]:
    """Return the wrapper for a token, or raise if this process has none."""
    wrapper = by_token.get(token)
    if wrapper is None:
        raise RuntimeError(
            "this on_caller was made in a rank, where its function is only a copy. Make it in the "
            "caller, outside the function that the ranks run"
        )
    return wrapper
