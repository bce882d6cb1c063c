"""Finding the part of an object that can't be pickled, to name it."""

import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torchfoo._packing import scripts
from torchfoo._packing.pickler import Pickler
from torchfoo._packing.reducers import is_sharded

_SYNCHRONISERS = ("_thread", "threading", "queue", "_queue", "multiprocessing")
_USE_A_MANAGER = (
    "To share a queue, lock or event with the ranks, make it with multiprocessing.Manager(); "
    "otherwise create it inside the function."
)


class _Probe(Pickler):
    """Pickles an object, less the ones that hold it, so that a cycle points at no one."""

    holders: set[int]

    def persistent_id(self, obj: object) -> int | None:
        return 0 if id(obj) in self.holders else None


def unpicklable(parts: Iterable[tuple[str, Any]], error: Exception) -> TypeError:
    """The error for a failed pickle of the labelled `parts`."""
    holders: list[Any] = []
    label, hint = "", ""
    while len(holders) < 30 and (found := _first_failing(parts, holders)):
        step, obj, error = found
        label = label + step if step[:1] in ".[" else f"{step} (used by {label})" if label else step
        holders.append(obj)
        if type(obj).__module__.partition(".")[0] in _SYNCHRONISERS:
            hint = _USE_A_MANAGER
            break
        parts = () if is_sharded(type(obj)) else _parts(obj)
    return TypeError(f"{label or 'the call'} can't be pickled: {error}. {hint}".strip())


def _first_failing(
    parts: Iterable[tuple[str, Any]], holders: list[Any]
) -> tuple[str, Any, Exception] | None:
    for label, obj in parts:
        probe = _Probe(io.BytesIO(), None)
        probe.holders = set(map(id, holders))
        try:
            probe.dump(obj)
        except Exception as error:
            return label, obj, error
    return None


def _parts(obj: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, Mapping):
        yield from ((f"[{key!r}]", value) for key, value in obj.items())
    elif isinstance(obj, list | tuple):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj))
    elif isinstance(obj, MethodType):
        yield from (("self", obj.__self__), (f"method {obj.__name__}", obj.__func__))
    elif isinstance(obj, FunctionType):
        if scripts.is_script(obj.__globals__.get("__name__", "__main__")):
            yield from ((f"global {n!r}", value) for n, value in scripts.used_globals(obj).items())
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                yield f"variable {name!r}", cell.cell_contents
        yield "a default argument", (obj.__defaults__, obj.__kwdefaults__)
    elif not isinstance(obj, ModuleType):
        yield from ((f".{name}", value) for name, value in getattr(obj, "__dict__", {}).items())
        yield f"class {type(obj).__name__}", type(obj)
