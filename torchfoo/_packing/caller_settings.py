"""The caller's settings. The script isn't run again, so what it set has to travel."""

import functools
import importlib
import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch


class Setting(NamedTuple):
    """`get` runs in the caller and gives built-in values; `set` runs in each rank."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _attribute(path: str) -> Setting:
    *parents, name = path.split(".")

    def owner() -> Any:
        return functools.reduce(getattr, parents, torch)

    return Setting(lambda: getattr(owner(), name), lambda value: setattr(owner(), name, value))


def _enter_directory(path: str) -> None:
    os.chdir(path if os.path.isdir(path) else os.path.expanduser("~"))  # another host may lack it


def import_modules(names: list[str]) -> None:
    for name in names:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # if the call needs it, it will say so
                raise


def loggers() -> dict[str, logging.Logger]:
    known = {"": logging.root, **logging.root.manager.loggerDict}
    return {name: logger for name, logger in known.items() if isinstance(logger, logging.Logger)}


def _get_levels() -> dict[str, tuple[int, bool, bool]]:
    levels = {name: (log.level, log.propagate, log.disabled) for name, log in loggers().items()}
    return {name: state for name, state in levels.items() if not name or state != (0, True, False)}


def _set_levels(levels: dict[str, tuple[int, bool, bool]]) -> None:
    for name, (level, propagate, disabled) in levels.items():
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

# Applied before any of the user's modules is imported.
BEFORE_IMPORTS = {
    "directory": Setting(os.getcwd, _enter_directory),
    "sys.argv": Setting(lambda: list(sys.argv), lambda argv: setattr(sys, "argv", argv)),
    "recursion limit": Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    # Left alone, DataLoader workers would start the way that the rank itself did.
    "start method": Setting(
        lambda: multiprocessing.get_start_method(allow_none=True),
        lambda method: multiprocessing.set_start_method(method, force=True),
    ),
    "logger levels": _LEVELS,
    "warning filters": Setting(_get_filters, _set_filters),
}

# Applied after the imports, which may set them too, and in this order.
AFTER_IMPORTS = {
    "logger levels": _LEVELS,
    "logging.disable": Setting(lambda: logging.root.manager.disable, logging.disable),
    "default dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
    "default device": Setting(lambda: torch.get_default_device().type, torch.set_default_device),
    "grad mode": Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly detection": Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "determinism": Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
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


def _read(table: dict[str, Setting]) -> dict[str, Any]:
    values = {}
    for name, setting in table.items():
        # Older torch lacks `fp32_precision`; once that is set, `allow_tf32` refuses to be read.
        with suppress(AttributeError, AssertionError, RuntimeError):
            values[name] = setting.get()
    return values


def capture() -> dict[str, Any]:
    return _read(BEFORE_IMPORTS | AFTER_IMPORTS)


def apply(table: dict[str, Setting], values: dict[str, Any]) -> None:
    for name, setting in table.items():
        # Only what differs: setting a default can have effects of its own.
        if name in values and _read({name: setting}) != {name: values[name]}:
            setting.set(values[name])
