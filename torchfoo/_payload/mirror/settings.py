"""This module sends the caller's settings to the ranks, which don't run the script again."""

import functools
import logging
import multiprocessing
import operator
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch

from torchfoo._payload.mirror import log_records
from torchfoo._system import devices
from torchfoo._system.private import libraries, pytorch


class Setting(NamedTuple):
    """A setting's `get` runs in the caller and returns built-in values. Its `set` runs in ranks."""

    get: Callable[[], Any]
    set: Callable[[Any], object] | None = None  # left out, the rank's `Forwarding` sets it
    quick_get: Callable[[], Any] | None = None  # its result changes whenever that of `get` does


def _attribute(path: str) -> Setting:
    *parents, name = path.split(".")

    def put(value: Any) -> None:
        setattr(functools.reduce(getattr, parents, torch), name, value)

    return Setting(functools.partial(operator.attrgetter(path), torch), put, pytorch.backend_flags)


def _enter_directory(path: str) -> None:
    if not os.path.isdir(path):  # another host may lack it
        path = os.path.expanduser("~")
    os.chdir(path)


def _set_start_method(method: str | None) -> None:
    known = method in multiprocessing.get_all_start_methods()  # a joblib worker's is "loky"
    multiprocessing.set_start_method(method if known else None, force=True)


class Modes(NamedTuple):
    """These are torch's grad and autocast modes. A call starts with those of the caller."""

    inference: bool = False
    grad: bool = True
    autocast: tuple[bool, ...] = (False, False)  # on each of `_DEVICES`
    autocast_dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)
    autocast_cache: bool = True


_DEVICES = "cpu", "cuda"
PLAIN_MODES = Modes()


def get_modes() -> Modes:
    """Return the current inference, grad and autocast modes."""
    return Modes(
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")),
        torch.is_autocast_cache_enabled(),
    )


class _MatchesByName(type):
    """This metaclass matches a warning category by name, so a filter needn't import its library."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(f"{c.__module__}.{c.__qualname__}" == cls.__name__ for c in other.__mro__)


def _get_filters() -> list[tuple[Any, ...]]:
    return [
        (action, text, f"{category.__module__}.{category.__qualname__}", module, line)
        for action, text, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


def _set_filters(filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    for action, text, name, module, line in filters:
        warnings.filters.append((action, text, _MatchesByName(name, (Warning,), {}), module, line))  # type: ignore[attr-defined]


_LOGGING = Setting(dict)  # `LoggerSettings` gets these, all in one pass
_DETERMINISM = Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode)

# Applied before any of the user's modules is imported.
BEFORE_IMPORTS = {
    "directory": Setting(os.getcwd, _enter_directory),
    "sys.argv": Setting(lambda: list(sys.argv), lambda argv: setattr(sys, "argv", argv)),
    "recursion limit": Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    # Left alone, DataLoader workers would start the way that the rank itself did.
    "start method": Setting(
        lambda: multiprocessing.get_start_method(allow_none=True), _set_start_method
    ),
    "logger levels": _LOGGING,
    "warning filters": Setting(_get_filters, _set_filters, lambda: list(warnings.filters)),
    "log handlers": _LOGGING,
    "determinism": _DETERMINISM,  # nccl reads it as the group is made
}

# Applied after the imports, which may set them too, and in this order.
AFTER_IMPORTS = {
    "logger levels": _LOGGING,
    "logging.disable": Setting(lambda: logging.root.manager.disable, logging.disable),
    "loguru": Setting(libraries.loguru_state),
    "default dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": Setting(pytorch.default_device_type, torch.set_default_device),
    "anomaly detection": Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "determinism": _DETERMINISM,
    "sharing strategy": Setting(
        torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy
    ),
    "matmul precision": Setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    ),
    **{
        f"torch.backends.{path}": _attribute(f"backends.{path}")
        for path in (
            "cudnn.enabled",
            "cudnn.benchmark",
            "cudnn.deterministic",
            "cudnn.allow_tf32",
            "mkldnn.enabled",
            "cuda.matmul.allow_tf32",
            "cuda.matmul.allow_fp16_reduced_precision_reduction",
            "cuda.matmul.allow_bf16_reduced_precision_reduction",
            "fp32_precision",
            "cuda.matmul.fp32_precision",
            "cudnn.fp32_precision",
            "cudnn.conv.fp32_precision",
            "cudnn.rnn.fp32_precision",
        )
    },
}


_ALL = BEFORE_IMPORTS | AFTER_IMPORTS
_CHANGES_BY_RANKS = "how often ranks have changed the settings"
_TORCH_SETTINGS = {
    name: setting
    for name, setting in AFTER_IMPORTS.items()
    if name not in ("logger levels", "logging.disable", "loguru")
}


def _read(table: dict[str, Setting]) -> dict[str, Any]:
    values = {}
    for name, setting in table.items():
        # Older torch lacks `fp32_precision`. Once that is set, `allow_tf32` can't be read.
        with suppress(AttributeError, AssertionError, RuntimeError):
            values[name] = setting.get()
    return values


def torch_settings() -> dict[str, Any]:
    """Return the present values of torch's settings."""
    return _read(_TORCH_SETTINGS)


class _Reader:
    """This reads a table of settings at every call, and gives the same dict until one changes."""

    def __init__(self, table: dict[str, Setting]) -> None:
        self._table = table
        self._getters = list(dict.fromkeys(each.quick_get or each.get for each in table.values()))
        self._seen: list[Any] | None = None
        self._values: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        """Return the settings' values by name."""
        try:
            seen = [get() for get in self._getters]
        except (AttributeError, AssertionError, RuntimeError):
            seen = None
        if seen is None or seen != self._seen:
            self._seen, self._values = seen, _read(self._table)
        return self._values


class Capturer:
    """This pickles the caller's settings, so that a rank can quickly see if none has changed."""

    def __init__(self) -> None:
        self._values: tuple[Any, ...] = ()
        self._packed = b""
        self._changes_by_ranks = 0
        self._settings = _Reader(_ALL)
        self._loggers = log_records.LoggerSettings()

    def take_from_rank(self, packed: bytes) -> None:
        """Apply the settings that the function has changed in rank 0."""
        self._changes_by_ranks += 1
        for name, value in pickle.loads(packed).items():
            lacks_device = name == "default device" and value == "cuda" and not devices.count()
            setter = _TORCH_SETTINGS[name].set
            if (
                setter
                and not lacks_device
                and _read({name: _TORCH_SETTINGS[name]}) != {name: value}
            ):
                setter(value)

    def capture(self) -> bytes:
        """Return the pickled settings. While they stay the same, so does this object."""
        values = self._settings.read(), self._loggers.read(), get_modes(), self._changes_by_ranks
        if values != self._values:
            self._values = settings, loggers, modes, changes = values
            others = {"modes": modes, _CHANGES_BY_RANKS: changes}
            self._packed = pickle.dumps(settings | loggers | others)
        return self._packed


class SettingsApplier:
    """This applies, in a rank, the settings that the caller has changed since its last call."""

    def __init__(self, logs: log_records.Forwarding) -> None:
        self._values: dict[str, Any] = {}
        self._packed = b""
        self._pending: set[str] = set()
        self._applied: dict[str, Any] = {}  # torch's settings, as the caller knows them
        self._torch = _Reader(_TORCH_SETTINGS)
        self._inference = ExitStack()
        self._log_setters: dict[str, Callable[[Any], None]] = {
            "logger levels": logs.set_levels,
            "log handlers": logs.forward,
            "loguru": logs.forward_loguru,
        }

    @property
    def log_files(self) -> list[str]:
        """Return the paths of the caller's log files."""
        return self._values["log files"]

    def before_imports(self, packed: bytes | None) -> None:
        """Take the caller's settings, and apply the changed ones that must precede imports."""
        if packed and packed != self._packed:
            old = self._values
            self._values = pickle.loads(packed)
            self._packed = packed
            changed = {k for k, v in self._values.items() if k not in old or old[k] != v}
            self._apply(BEFORE_IMPORTS, changed)
            # The caller may have undone what an earlier call has changed here.
            self._pending |= (
                {*changed, *_TORCH_SETTINGS} if _CHANGES_BY_RANKS in changed else changed
            )

    def note_imports(self) -> None:
        """Mark all settings to be applied again, since a new import may have changed any."""
        self._pending.update(self._values)

    def after_imports(self) -> None:
        """Apply the pending settings that must follow imports, and the caller's modes."""
        torch.clear_autocast_cache()  # it may hold casts of weights that have changed
        if self._pending:
            self._apply(AFTER_IMPORTS, self._pending)
            self._pending.clear()
            self._applied = self._torch.read()
        self.set_modes(self._values["modes"])

    def take_changed(self) -> bytes | None:
        """Return the torch settings that have changed in this rank, pickled, or `None`.

        Changes count from when the settings were last applied, or this was last called.
        """
        before, self._applied = self._applied, self._torch.read()
        if not before or before == self._applied:
            return None
        return pickle.dumps({k: v for k, v in self._applied.items() if before.get(k) != v})

    def set_modes(self, modes: Modes) -> None:
        """Set the inference, grad and autocast modes."""
        if modes == get_modes():
            return
        self._inference.close()  # only a guard can switch this one
        if torch.is_inference_mode_enabled() != modes.inference:
            self._inference.enter_context(torch.inference_mode(modes.inference))
        torch.set_grad_enabled(modes.grad)
        for device, enabled, dtype in zip(_DEVICES, *modes[2:4], strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(modes.autocast_cache)
        torch.clear_autocast_cache()

    def _apply(self, table: dict[str, Setting], names: set[str]) -> None:
        for name, setting in table.items():
            if name not in names or name not in self._values:
                continue
            if not setting.set:
                self._log_setters[name](self._values[name])
            elif _read({name: setting}) != {name: self._values[name]}:  # setting has side effects
                setting.set(self._values[name])
