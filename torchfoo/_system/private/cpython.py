"""This module holds every use of a private API of CPython or its standard library."""

import _signal  # type: ignore[import-not-found]
import atexit
import concurrent.futures.thread
import ctypes
import functools
import gc
import io
import itertools
import logging
import multiprocessing
import multiprocessing.resource_tracker
import multiprocessing.spawn
import multiprocessing.util
import operator
import os
import pickle
import pickletools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torchfoo import _imports

_POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)
# What `lazy import` binds a name to until its first use, since Python 3.15.
LAZY_IMPORT: type = getattr(types, "LazyImportType", type("LazyImportType", (), {}))


def lazy_statement(lazy: object) -> str:
    """Return the statement that made a lazy import.

    The object's fields have no names, so they are read as its referents.
    """
    fields = {type(field): field for field in gc.get_referents(lazy)}
    name = fields[str]
    if LAZY_IMPORT not in fields:
        return f"lazy import {name}"
    while LAZY_IMPORT in fields:
        fields = {type(field): field for field in gc.get_referents(fields[LAZY_IMPORT])}
    if tuple in fields:  # the names after `from ... import`
        return f"lazy from {fields[str]} import {name}"
    return f"lazy import {fields[str]} as {name}"


def is_importing(module: ModuleType) -> bool:
    """Return whether the module is still being imported."""
    return getattr(module.__spec__, "_initializing", False)


# `signal.signal` and `getsignal` take ten times as long, trying to make an enum of each handler.
set_signal_handler = _signal.signal
get_signal_handler = _signal.getsignal
IGNORE = _signal.SIG_IGN
DEFAULT = _signal.SIG_DFL


def table_of_cache(func: Any) -> dict[Any, Any]:
    """Return the dict in which an `lru_cache` keeps its results. Only the collector shows it."""
    tables = [each for each in gc.get_referents(func) if type(each) is dict]
    return [each for each in tables if each is not vars(func)][-1]


def cached_arguments(func: Any) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """Give the positional and the keyword arguments of each result that an `lru_cache` holds.

    A key is a lone number or string, or else the positional arguments, a bare `object`, and the
    keywords' names and values by turns. With `typed=True` all arguments' classes follow.
    """
    for key in list(table_of_cache(func)):
        items = key if type(key) is tuple else (key,)
        args = tuple(itertools.takewhile(lambda each: type(each) is not object, items))
        rest = items[len(args) + 1 :]
        if func.cache_parameters()["typed"]:
            if rest:  # each keyword takes three places, and each positional argument's class one
                rest = rest[: (len(rest) - len(args)) // 3 * 2]
            else:
                args = args[: len(args) // 2]
        yield args, tuple(zip(rest[::2], rest[1::2], strict=False))


def newline_of(file: Any) -> str | None:
    """Return the `newline` that a text file was opened with. Call this right after `seek(0)`.

    No attribute has it. The file's only other strings are then its encoding and its `errors`.
    """
    strings = (each for each in gc.get_referents(file) if type(each) is str)
    return next((each for each in strings if each in ("", "\n", "\r", "\r\n")), None)


def addresses(objects: list[Any]) -> bytes:
    """Return the addresses of a list's members. No other thread may change the list meanwhile.

    Comparing these takes a tenth of the time of `is` on each member. A list ends with a pointer to
    them and their capacity:
    https://github.com/python/cpython/blob/v3.11.7/Include/cpython/listobject.h
    """
    start = ctypes.c_void_p.from_address(id(objects) + list.__basicsize__ - 2 * _POINTER_SIZE)
    return ctypes.string_at(start, len(objects) * _POINTER_SIZE) if objects else b""


def pickled_objects(pickler: pickle.Pickler) -> dict[int, Any]:
    """Return the pickled objects by their memo numbers, which are the unpickler's too."""
    with _imports.without_collections():  # the copy makes a tuple for each object
        return dict(pickler.memo.copy().values())


def index_in_memo(pickler: Any, obj: object) -> int | None:
    """Return the number of one object that the pickler has met, without a copy of its memo.

    Pickling the object again writes only a reference to it, which this reads back.
    """
    start = pickler.file.tell()
    pickle.Pickler.dump(pickler, obj)
    pickler.file.seek(start)
    codes = pickletools.genops(pickler.file.read())
    return next((number for code, number, _ in codes if code.name.endswith("BINGET")), None)


def unpickled_objects(unpickler: pickle.Unpickler) -> list[Any]:
    """Return the unpickled objects, in the order of their memo numbers."""
    if _gc_shows_memo():
        return _memo_among_referents(unpickler)
    return list(unpickler.memo.copy().values())


def _memo_among_referents(unpickler: pickle.Unpickler) -> list[Any]:
    """Read the memo without copying it to a dict, which takes half as long as unpickling.

    `Unpickler_traverse` in `_pickle.c` visits it backwards, after the iterator over the buffers.
    """
    found = gc.get_referents(unpickler)
    start = operator.indexOf(map(type, found), type(iter([])))
    return found[:start:-1]


@functools.cache
def _gc_shows_memo() -> bool:
    """Return whether `_memo_among_referents` works in this Python. In 3.10 it doesn't."""
    unpickler = pickle.Unpickler(io.BytesIO(pickle.dumps([["a"], {"b": ()}])), buffers=[])
    unpickler.load()
    with suppress(ValueError):
        return _memo_among_referents(unpickler) == list(unpickler.memo.copy().values())
    return False


def unreferenced(keys: Iterable[int], objects: Iterable[Any]) -> list[int]:
    """Return the keys of the objects that only their own list or dict keeps alive."""
    (alone,) = map(sys.getrefcount, [object()])
    is_alone = map(operator.eq, map(sys.getrefcount, objects), itertools.repeat(alone))
    return list(itertools.compress(keys, is_alone))


def drop_unreferenced(objects: list[Any]) -> None:
    """Put `None` for the objects that only this list keeps alive, be it by way of each other."""
    while True:
        unused = unreferenced(range(len(objects)), objects)
        for position in unused:
            objects[position] = None
        if len(unused) <= len(objects) // 10_000:  # in a long list, a few more aren't worth a pass
            return


def raw_environment() -> dict[Any, Any]:
    """Return an undecoded copy of the environment, for comparing.

    Decoding it, as `os.environ.copy` does, takes fifty times as long.
    """
    return os.environ._data.copy()  # type: ignore[attr-defined]


def calling_frame() -> FrameType:
    """Return the frame that called the function that calls this."""
    return sys._getframe(2)


def _frame_of(thread: threading.Thread) -> FrameType | None:
    """Return another thread's current frame, or `None` for this thread.

    A local that held this thread's own frame would make a cycle, and keep every frame alive.
    """
    if thread is threading.current_thread():
        return None
    return sys._current_frames().get(thread.ident or 0)


def main_frame() -> FrameType | None:
    """Return the main thread's current frame to another thread, and `None` to the main thread.

    While the frame is held, the locals of the user's function stay alive.
    """
    return _frame_of(threading.main_thread())


class Position(NamedTuple):
    """A position is the instruction that a thread is running."""

    module: str
    code: types.CodeType
    instruction: int


def position_of(thread: threading.Thread) -> Position | None:
    """Return where another thread is, in a form that keeps none of its objects alive."""
    frame = _frame_of(thread)
    if frame is None:
        return None
    return Position(str(frame.f_globals.get("__name__")), frame.f_code, frame.f_lasti)


def send_to_children(name: str, obj: object) -> None:
    """Have `obj` unpickled in each spawned child of this process, ahead of its target."""
    multiprocessing.current_process()._config[name] = obj  # type: ignore[attr-defined]


def edit_spawn_data(edit: Callable[[dict[str, Any]], None]) -> None:
    """Have `edit` change the preparation data of each child that multiprocessing spawns.

    A spawned child unpickles this dict first of all, even before it runs the script again.
    """
    original = multiprocessing.spawn.get_preparation_data

    def edited(name: str) -> dict[str, Any]:
        start = original(name)
        edit(start)
        return start

    multiprocessing.spawn.get_preparation_data = edited


def become_main_process() -> None:
    """Make multiprocessing report this as the main process.

    Scripts ask multiprocessing whether they are a worker, to skip their main part.
    """
    multiprocessing.current_process().name = "MainProcess"
    multiprocessing.process._parent_process = None  # type: ignore[attr-defined]


def stop_resource_tracker() -> None:
    """Stop multiprocessing's resource tracker.

    Spawning starts this helper process, which otherwise outlives its parent.
    """
    multiprocessing.resource_tracker._resource_tracker._stop()  # type: ignore[attr-defined]


def resource_tracker_pid() -> int | None:
    """Return the process id of multiprocessing's resource tracker, if it has started."""
    return multiprocessing.resource_tracker._resource_tracker._pid  # type: ignore[attr-defined]


def prepare_exit_hooks_for_forks() -> None:
    """Let forks inherit `atexit` handlers, but not the finalizers of this process's objects."""
    atexit._clear = lambda: None  # multiprocessing calls it in each fork, since 3.12.4
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def run_finalizers() -> None:
    """Run every pending `weakref.finalize`, ahead of an agent's quick exit.

    Importing torch 2.8's dynamo makes a temporary folder, which would otherwise stay.
    """
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        with suppress(Exception):
            finalizer()


def join_child_processes() -> None:
    """Run multiprocessing's exit hook now, which ends or joins this process's children."""
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]


def is_idle_pool_worker(thread: threading.Thread) -> bool:
    """Return whether this is an idle thread of a `ThreadPoolExecutor`.

    An executor keeps its threads until exit. One with a task is in a deeper frame.
    """
    position = position_of(thread)
    return position is not None and position.code is concurrent.futures.thread._worker.__code__


@contextmanager
def log_files_closed(paths: Collection[str]) -> Iterator[None]:
    """Have new handlers for these files write nowhere. Nothing public comes before their open."""
    original = logging.FileHandler._open

    def guarded(handler: logging.FileHandler) -> Any:
        return open(os.devnull, "w") if handler.baseFilename in paths else original(handler)

    logging.FileHandler._open = guarded  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        logging.FileHandler._open = original  # type: ignore[method-assign]
