"""The caller's settings. The script isn't run again, so what it set has to travel."""

import functools
import logging
import multiprocessing
import operator
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from torchfoo._mirror import log_records
from torchfoo._private import libraries, pytorch


class Setting(NamedTuple):
    """`get` runs in the caller and gives built-in values; `set` runs in each rank."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _attribute(path: str) -> Setting:
    *parents, name = path.split(".")

    def put(value: Any) -> None:
        setattr(functools.reduce(getattr, parents, torch), name, value)

    return Setting(functools.partial(operator.attrgetter(path), torch), put)


def _enter_directory(path: str) -> None:
    os.chdir(path if os.path.isdir(path) else os.path.expanduser("~"))  # another host may lack it


def _set_start_method(method: str | None) -> None:
    known = method in multiprocessing.get_all_start_methods()  # a joblib worker's is "loky"
    multiprocessing.set_start_method(method if known else None, force=True)


def _autocast(device: str) -> Setting:
    def get() -> tuple[bool, torch.dtype]:
        return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)

    def put(state: tuple[bool, torch.dtype]) -> None:
        torch.set_autocast_enabled(device, state[0])
        torch.set_autocast_dtype(device, state[1])

    return Setting(get, put)


_UNTOUCHED = (logging.NOTSET, True, False)
_levels_set: set[str] = set()  # in a rank: the loggers that earlier calls have set


def _get_levels() -> dict[str, tuple[int, bool, bool]]:
    return {
        name: (log.level, log.propagate, log.disabled)
        for name, log in log_records.loggers().items()
        if log.level or log.disabled or not log.propagate or not name
    }


def _set_levels(levels: dict[str, tuple[int, bool, bool]]) -> None:
    _levels_set.update(levels)
    for name in _levels_set:
        level, propagate, disabled = levels.get(name, _UNTOUCHED)
        logger = logging.getLogger(name)
        logger.propagate, logger.disabled = propagate, disabled
        if logger.level != level:
            logger.setLevel(level)


class _Named(type):
    """Matches a warning category by name, so that a filter doesn't import its library."""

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
        warnings.filters.append((action, text, _Named(name, (Warning,), {}), module, line))  # type: ignore[attr-defined]


_LEVELS = Setting(_get_levels, _set_levels)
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
    "logger levels": _LEVELS,
    "warning filters": Setting(_get_filters, _set_filters),
    "log handlers": Setting(log_records.handler_levels, log_records.forward),
    "determinism": _DETERMINISM,  # nccl reads it as the group is made
}

# Applied after the imports, which may set them too, and in this order.
AFTER_IMPORTS = {
    "logger levels": _LEVELS,
    "logging.disable": Setting(lambda: logging.root.manager.disable, logging.disable),
    "loguru": Setting(libraries.loguru_state, log_records.forward_loguru),
    "default dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": Setting(pytorch.default_device_type, torch.set_default_device),
    "grad mode": Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "autocast": _autocast("cpu"),
    "autocast on GPUs": _autocast("cuda"),
    "autocast's cache": Setting(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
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
# For these, what a rank reads isn't what `set` has done, so equal values don't make it needless.
_ALWAYS_SET = ("log handlers", "loguru")


def _read(table: dict[str, Setting]) -> dict[str, Any]:
    values = {}
    for name, setting in table.items():
        try:  # noqa: SIM105, since `suppress` would take longer than most settings
            values[name] = setting.get()
        except (AttributeError, AssertionError, RuntimeError):
            pass  # older torch lacks `fp32_precision`; once that is set, `allow_tf32` can't be read
    return values


_last: tuple[dict[str, Any], bytes] = ({}, b"")


def capture() -> bytes:
    """Pickled, so that a rank sees at a glance that nothing has changed."""
    global _last
    values = _read(_ALL)
    values["inference mode"] = torch.is_inference_mode_enabled()
    values["log files"] = log_records.files(values["log handlers"])
    last_values, packed = _last  # in one read, since other threads make calls too
    if values != last_values:
        packed = pickle.dumps(values)
        _last = values, packed
    return packed


class Follower:
    """In a rank: applies the settings that the caller has changed since its last call."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._packed = b""
        self._due: set[str] = set()
        self._inference = ExitStack()

    def before_imports(self, packed: bytes) -> None:
        self._inference.close()  # or the next arguments would become inference tensors
        if packed != self._packed:
            values = pickle.loads(packed)
            changed = {k for k, v in values.items() if k not in self.values or self.values[k] != v}
            _apply(BEFORE_IMPORTS, values, changed)
            self.values, self._packed = values, packed
            self._due |= changed

    def note_imports(self) -> None:
        """A new import may have changed any setting."""
        self._due.update(self.values)

    def after_imports(self) -> None:
        if self._due:
            _apply(AFTER_IMPORTS, self.values, self._due)
            self._due.clear()
        torch.clear_autocast_cache()  # it may hold casts of weights that have changed
        if self.values["inference mode"]:
            self._inference.enter_context(torch.inference_mode())


def _apply(table: dict[str, Setting], values: dict[str, Any], names: set[str]) -> None:
    for name, setting in table.items():
        if name not in names or name not in values:
            continue
        # Only what differs: setting a default can have effects of its own.
        if name in _ALWAYS_SET or _read({name: setting}) != {name: values[name]}:
            setting.set(values[name])
