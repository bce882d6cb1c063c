"""These functions check single values, and return them in normalized form."""

import math
import operator
import os
from datetime import timedelta
from typing import Any

import torch

_MAX_SECONDS = 365 * 86400.0  # longer waits overflow torch's clocks


def variable(name: str) -> str | None:
    """Return an environment variable, or `None` if it is unset or empty."""
    return os.environ.get(name, "").strip() or None


def integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """Return `value` as an integer from `least` to `most`, or raise."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    return number


def seconds(name: str, value: Any, allow_zero: bool = False) -> float:
    """Return a number or a `timedelta` as seconds, capped at a year, or raise."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be seconds or a timedelta, not {value!r}") from None
    if not (number > 0 or (allow_zero and number == 0)):
        allowed = "zero or positive" if allow_zero else "positive"
        raise ValueError(f"{name} must be {allowed}, not {value!r}")
    return min(number, _MAX_SECONDS)


def text(name: str, value: Any) -> str:
    """Return a string or a path as a string, or raise if it is blank or holds a NUL."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if not value.strip() or "\0" in value:
        raise ValueError(f"{name} must not be blank or hold a NUL: {value!r}")
    return value


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return `value` in lower case, or raise if it isn't among `choices`."""
    chosen = text(name, value).strip().lower()
    if chosen not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return chosen


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool, or raise if it equals neither `True` nor `False`."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def address(name: str, value: Any) -> str:
    """Return a host name or address without brackets, or raise if it has a port or a path."""
    host = text(name, value).strip().strip("[]")
    if host.count(":") == 1 or "/" in host or len(host.split()) != 1:
        raise ValueError(f"{name} must be a host name or address alone, not {value!r}")
    return host


def port(name: str, value: Any) -> int:
    """Return `value` as a port number, or raise."""
    return integer(name, value, 0, 65535)


def backend(name: str, value: Any, ours: tuple[str, ...] = ("auto",)) -> str:
    """Return a checked backend: one of `ours` or of torch's, or the `cpu:gloo,cuda:nccl` form."""
    chosen = text(name, value).replace(" ", "").lower()
    if chosen not in ours:
        known = tuple(b for b in torch.distributed.Backend.backend_list if b != "undefined")
        for part in chosen.split(","):
            is_alone = part == chosen  # ours can't be one device's backend
            choices = (*ours, *known) if is_alone else known
            choice(name, part.rpartition(":")[2], choices)
    return chosen
