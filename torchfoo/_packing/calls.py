"""Packing a call in the caller, and opening it in a rank."""

import inspect
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import torch

from torchfoo._packing import caller_settings, log_records, module_state, random_state, scripts
from torchfoo._packing.parcel import pack, to_bytes, unpack
from torchfoo._packing.pickler import can_pickle
from torchfoo._packing.unpicklable import unpicklable
from torchfoo._private import cpython
from torchfoo._protocol.messages import PackedCall, Parcel, Record


class Call(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Unsent(NamedTuple):
    """A global that can't be pickled, a lock say. The rank's own import must make its like."""

    kind: str


class CallPacker:
    """The caller's half: it packs the calls of one set of ranks, and opens their answers.

    Fresh ranks can open its first call, so a restart sends that again.
    """

    def __init__(self, same_host: bool) -> None:
        self._same_host = same_host
        self._definitions: list[Any] = []  # sent by value, and so answered by reference

    def pack_call(self, call: Call) -> PackedCall:
        parcel, self._definitions = _pack_call(call, self._same_host)
        return PackedCall(
            parcel,
            caller_settings.capture(),
            scripts.side_effect_imports(),
            log_records.handler_levels(),
            log_records.files(),
            random_state.capture() if random_state.is_seeded() else None,
            bytes(multiprocessing.current_process().authkey) if self._same_host else None,
        )

    def unpack(self, parcel: Parcel) -> Any:
        return unpack(parcel, self._definitions)[0]


class CallOpener:
    """A rank's half: it takes on the caller's state, opens each call, and packs the answers."""

    def __init__(self, rank: int, send: Callable[[Record], object]) -> None:
        self._rank, self._send = rank, send
        self._definitions: list[Any] = []
        scripts.enter_rank()

    def prepare(self, packed: PackedCall, imports_first: bool) -> None:
        """Do what must come before the group is made. An import may register its backend."""
        if packed.authkey:
            multiprocessing.current_process().authkey = packed.authkey
        caller_settings.apply(caller_settings.BEFORE_IMPORTS, packed.settings)
        log_records.forward(packed.log_levels, self._rank, self._send)
        if imports_first:
            caller_settings.import_modules(packed.imports)

    def open(self, packed: PackedCall, device: torch.device) -> Call:
        with cpython.log_files_closed(packed.log_files):
            caller_settings.import_modules(packed.imports)
            call, self._definitions = _open_call(packed.parcel, device)
        caller_settings.apply(caller_settings.AFTER_IMPORTS, packed.settings)
        random_state.start_from(packed.random)
        return call

    def pack(self, value: Any) -> Parcel:
        return pack_result(value, self._definitions)


def _pack_call(call: Call, share: bool) -> tuple[Parcel, list[Any]]:
    """Pack everything in one go, so that an optimizer keeps its model."""
    plain = isinstance(call.func, FunctionType) and not hasattr(call.func, "__wrapped__")
    if plain and (signature := _signature(call.func)):
        try:
            signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise TypeError(f"{call.func.__name__}() can't take these arguments: {error}") from None
    changed = [*module_state.used_by(call.func, call.args), *module_state.assigned_by_script()]
    carried = [
        (owner, name, v if can_pickle(v) else _Unsent(type(v).__name__))
        for owner, name, v in changed
    ]
    try:
        return pack((sys.modules["__main__"], call, carried), share=share)
    except OSError:
        raise
    except Exception as error:
        raise unpicklable(_labelled(call), error) from None


def _signature(func: Callable[..., Any]) -> inspect.Signature | None:
    # A built-in may have none, and since Python 3.14 an annotation may name what isn't there.
    with suppress(TypeError, ValueError, NameError):
        return inspect.signature(func)
    return None


def _labelled(call: Call) -> Iterator[tuple[str, Any]]:
    parameters = (_signature(call.func) or inspect.Signature()).parameters.values()
    names = [repr(p.name) for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    for index, value in enumerate(call.args):
        yield f"argument {names[index] if index < len(names) else index}", value
    for name, value in call.kwargs.items():
        yield f"argument {name!r}", value
    yield f"function {getattr(call.func, '__name__', call.func)}", call.func


def _open_call(parcel: Parcel, device: torch.device) -> tuple[Call, list[Any]]:
    (_, call, carried), definitions = unpack(parcel, device=device)
    for owner, name, value in carried:
        own = vars(owner).get(name)
        if not isinstance(value, _Unsent):
            setattr(owner, name, module_state.adopt(own, value))
        elif type(own).__name__ != value.kind:
            raise TypeError(f"{owner.__name__}.{name} is a {value.kind}, which can't be pickled")
    cpython.hand_to_children("torchfoo", _Definitions())
    return call, definitions


class _Definitions:
    """Gives a rank's spawned children, such as DataLoader workers, the script's definitions."""

    def __reduce__(self) -> tuple[Any, ...]:
        definitions = [
            (module, name, value)
            for module in scripts.stand_ins.values()
            for name, value in vars(module).items()
            if isinstance(value, type | FunctionType) and can_pickle(value)
        ]
        return _install_definitions, (to_bytes(pack(definitions)[0]),)


def _install_definitions(data: bytes) -> _Definitions:
    for module, name, value in unpack(Parcel(data))[0]:
        setattr(module, name, value)
    return _Definitions()


def pack_result(value: Any, known: list[Any]) -> Parcel:
    try:
        return pack(value, known)[0]
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise unpicklable([("the result", value)], error) from None
