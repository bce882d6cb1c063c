"""In a rank: taking on the caller's state, opening each call, and packing the answers."""

import importlib
import inspect
import multiprocessing
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any

import numpy
import torch

from torchfoo._cluster import devices, environment
from torchfoo._errors import debug, summarize
from torchfoo._mirror import changes, log_records, random_state, settings, spares
from torchfoo._mirror.changes import Change, Mark
from torchfoo._mirror.mirror import MIRROR
from torchfoo._pickling import parcel, scripts
from torchfoo._private import cpython, pytorch
from torchfoo._protocol.messages import Caution, PackedCall, Parcel
from torchfoo._world.invocation import Call

Slot = tuple[Any, Any, Any]  # an object, a step into it, and a value for that place
_VARIABLES_OF_A_RANK = {*environment.PER_RANK, devices.VISIBLE, "OMP_NUM_THREADS"}


class CallState:
    """What a call has of its own while it is paused, and other calls run."""

    def __init__(self, names: list[tuple[str, str]]) -> None:
        self.globals = [(scripts.stand_ins[script], name) for script, name in names]
        self.slots: list[Slot] = []
        self.modes: settings.Modes | None = None


class CallOpener:
    """Owns all of the caller's state that this rank has applied. `send` reaches the caller."""

    def __init__(self, rank: int, send: Callable[[Any], object]) -> None:
        self._send = send
        self._settings = settings.Follower(log_records.Forwarding(rank, send))
        # Each call brings all of its changes, so the last call's are undone first.
        self._undo: list[Slot] = []
        self.current: CallState | None = None
        self._imports, self._import_numbers = b"", dict[str, int]()
        self._asked_for_rank: set[str] = set()  # the modules whose import did
        self._receivers: dict[str, spares.Receiver] = {}
        self._random_number: int | None = None
        # What the caller has too, and gets back by token: its classes, and this call's functions.
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._definitions: list[Any] = []
        scripts.enter_rank()
        MIRROR.stop_watching()
        cpython.hand_to_children("torchfoo", spares.ForChildren())

    def prepare(self, packed: PackedCall, imports_first: bool) -> None:
        """Do what must come before the group is made. An import may register its backend."""
        if packed.authkey:
            multiprocessing.current_process().authkey = packed.authkey
        self._leave_call()
        self._settings.before_imports(packed.settings)
        if imports_first:
            self._import(packed)

    def open(self, packed: PackedCall, device: torch.device, may_pause: bool = False) -> Call:
        self._import(packed)
        with cpython.log_files_closed(self._settings.log_files):
            for script, spare in packed.spares.items():
                if script in self._receivers or packed.needs_spares:
                    self._receiver(script, device).update(spare, packed.needs_spares)
            found, sent = [], []
            for other in packed.other_changes:  # first, so that the call's own globals win
                try:
                    unpacked = parcel.unpack(other, device, refill=True)
                    found += unpacked.parts[0]
                    sent += unpacked.definitions
                except Exception:
                    debug("can't unpickle a change that the call doesn't use", exc_info=True)
            unpacked = parcel.unpack(packed.parcel, device, refill=True)
            _, func, args, kwargs = unpacked.parts[0]
            found += [each for part in unpacked.parts[2:] for each in part]
            self._tell_of_missed(packed.used_changes, self._apply(found), found, unpacked.error)
        for script, spare in packed.spares.items():
            self._receiver(script, device).update(spare, needed=False)
        self._known.difference_update([d for d in self._definitions if type(d) is FunctionType])
        self._definitions = sent + unpacked.definitions
        self._known.update(self._definitions)
        self._settings.after_imports()
        if packed.random_number != self._random_number:
            random_state.start_from(packed.random)
            self._random_number = packed.random_number
        if packed.authkey:  # on another host, paths may well differ
            self._compare_texts(pickle.loads(packed.texts))
        self.current = CallState(unpacked.globals) if may_pause else None
        return Call(func, args, kwargs)

    def resume(self, state: CallState | None) -> None:
        """Give a paused generator its own globals and modes back, if other calls have run."""
        if state and state is not self.current and state.modes:
            self._leave_call()
            for owner, step, value in state.slots:
                self._write(owner, step, value)
            self._settings.set_modes(state.modes)
            self.current, state.slots = state, []

    def _leave_call(self) -> None:
        if state := self.current:
            owners = {(id(each[0]), each[1]): each[0] for each in (*self._undo, *state.globals)}
            state.slots = [
                (owner, step, _saved(owner, step)) for (_, step), owner in owners.items()
            ]
            state.modes, self.current = settings.get_modes(), None
        self._settings.set_modes(settings.PLAIN_MODES)  # or arguments might be inference tensors
        while self._undo:
            with suppress(Exception):  # the function may have reshaped an array, say
                changes.write(*self._undo.pop())

    def _write(self, owner: Any, step: Any, value: Any) -> None:
        before = _saved(owner, step)
        changes.write(owner, step, value)
        self._undo.append((owner, step, before))

    def _apply(self, found: Iterable[tuple[Change, bool]]) -> dict[str, BaseException]:
        """Returns the changes that can't be made here, by name."""
        failures: dict[str, BaseException] = {}
        # Paths describe the modules as imported, so all are followed before anything changes.
        for owner, change, is_certain in [(changes.find(c.path, None), c, u) for c, u in found]:
            own, value = changes.read(owner, change.step), change.value
            same_code = type(own) is type(value) is FunctionType and own.__code__ == value.__code__
            if same_code and not scripts.is_own(change.path[0]):
                continue  # the rank's own imports made the same patch
            try:
                if owner is None:
                    raise LookupError("the rank's import made no such object")
                (self._write if is_certain else changes.write)(owner, change.step, value)
            except Exception as error:
                debug("can't set %s", change.name, exc_info=True)
                if is_certain:
                    failures[change.name] = error
        return failures

    def _tell_of_missed(
        self,
        used: list[str],
        failures: dict[str, BaseException],
        arrived: list[tuple[Change, bool]],
        unpickling: Exception | None,
    ) -> None:
        if unpickling:
            lost = set(used) - {change.name for change, _ in arrived}
            failures |= dict.fromkeys(lost or ["the script's patches"], unpickling)
            used = list(failures)
        for name in failures.keys() & used:
            text = f"the caller has changed {name}, but a rank can't, and keeps its own"
            self._send(Caution(f"{text}: {summarize(failures[name])}"))

    def _compare_texts(self, texts: list[Change]) -> None:
        differing = [
            text
            for text in texts
            if type(own := changes.find((*text.path, text.step), None)) is type(text.value)
            and own != text.value
            and not self._depends_on_rank(text.path[0], set())
        ]
        if differing:
            names = ", ".join(sorted(text.name for text in differing))
            self._send(
                Caution(
                    f"each rank's import works out its own {names}, which differs from the "
                    "caller's. Pass it as an argument, or assign it in the script"
                )
            )

    def _depends_on_rank(self, name: str, visited: set[str]) -> bool:
        """Whether its import asked for the rank, or imports a module of the user's that did."""
        if name in self._asked_for_rank:
            return True
        visited.add(name)
        loader: Any = sys.modules[name].__loader__
        words = {word.rpartition(".")[2] for word in loader.get_code(name).co_names}
        own = filter(scripts.is_own_module, self._import_numbers.keys() - visited)
        imported = [other for other in own if other.rpartition(".")[2] in words]
        return any(self._depends_on_rank(other, visited) for other in imported)

    def _import(self, packed: PackedCall) -> None:
        if packed.imports == self._imports:
            return
        importlib.invalidate_caches()
        with cpython.log_files_closed(self._settings.log_files), self._noting_who_asks():
            for name, number, preceded_by in pickle.loads(packed.imports):
                known = self._import_numbers.get(name)
                if known != number:
                    self._apply((change, True) for change in preceded_by)
                    _import(name, again=known is not None)
                    self._import_numbers[name] = number
        self._leave_call()  # the changes that still hold come with the call
        self._settings.note_imports()
        self._imports = packed.imports

    @contextmanager
    def _noting_who_asks(self) -> Iterator[None]:
        def note(variable: str = "RANK") -> None:
            frame = inspect.currentframe() if variable in _VARIABLES_OF_A_RANK else None
            while frame and frame.f_code.co_name not in ("<module>", "parallelize"):
                frame = frame.f_back  # the decorator reads the variables, and tells nobody
            if frame:
                self._asked_for_rank.add(frame.f_globals.get("__name__", ""))

        with environment.watching_reads(note), pytorch.watching_default_group(note):
            yield

    def _receiver(self, script: str, device: torch.device) -> spares.Receiver:
        if script not in self._receivers:
            self._receivers[script] = spares.Receiver(script, device, self._note_classes)
        return self._receivers[script]

    def _note_classes(self, sent: list[Any]) -> None:
        self._known.update(filter(inspect.isclass, sent))

    def pack(self, value: Any, cuts_views: bool = False) -> Parcel:
        return parcel.pack_result(value, self._known, cuts_views)

    def unpack(self, sent: Parcel, device: torch.device) -> Any:
        """A value from `CallPacker.pack`."""
        unpacked = parcel.unpack(sent, device)
        self._note_classes(unpacked.definitions)
        return unpacked.parts[0]


def _saved(owner: Any, step: Any) -> Any:
    """A value that later writes leave alone. Only an array is overwritten in place."""
    value = changes.read(owner, step)
    return value.copy() if step is Mark.CONTENTS and type(value) is numpy.ndarray else value


def _import(name: str, again: bool) -> None:
    try:
        module = importlib.import_module(name)
        if again:
            importlib.reload(module)
    except Exception as error:
        # A host needn't have all that the caller uses. If the call needs it, it will say so.
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if not any(
            f"{name}.".startswith(f"{each}.") for each in (missing, *scripts.only_in_caller)
        ):
            raise
        debug("passing over the module %s", name, exc_info=True)
