"""This module forwards log records from a rank to the handlers that the caller configured.

Each logger that has handlers in the caller gets one forwarding handler in the rank. So logging
sees the same tree in both, and `basicConfig` does in a rank what it would do in the caller.
loguru's sinks are one more such logger, named None.
"""

import importlib
import logging
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchfoo._payload.pickling import payloads
from torchfoo._protocol.messages import Record

_NEVER = logging.CRITICAL + 1000
_LOGURU_FIELDS = ("file", "function", "line", "module", "process", "thread", "time")
_PLAIN = {str, int, float, bool, type(None)}
_DEFAULTS_OF_LOGGER = (logging.NOTSET, True, False)
_STATE = operator.attrgetter("level", "propagate", "disabled", "handlers")
_LEVEL = operator.attrgetter("level")
Levels = dict[str, tuple[int, bool, bool]]  # by logger: its level, `propagate` and `disabled`


class LoggerSettings:
    """This reads the caller's loggers at every call, and gives the same dict until one changes."""

    def __init__(self) -> None:
        self._known: list[Any] | None = None  # with the placeholders for parents
        self._loggers: list[logging.Logger] = []
        self._handlers: list[logging.Handler] = []
        self._states: list[tuple[Any, ...]] = []
        self._levels: list[int] = []
        self._values: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        """Return the settings of the loggers that the caller has configured."""
        known = list(logging.root.manager.loggerDict.values())
        is_unchanged = (
            known == self._known
            and list(map(_STATE, self._loggers)) == self._states
            and list(map(_LEVEL, self._handlers)) == self._levels
        )
        if not is_unchanged:
            self._known = known
            loggers = [each for each in known if isinstance(each, logging.Logger)]
            self._loggers = [logging.root, *loggers]
            self._states = [(*rest, list(own)) for *rest, own in map(_STATE, self._loggers)]
            self._handlers = [each for logger in self._loggers for each in logger.handlers]
            self._levels = list(map(_LEVEL, self._handlers))
            self._values = _settings_of(loggers)
        return self._values


def _settings_of(known: list[logging.Logger]) -> dict[str, Any]:
    used = {g.name: g for g in known if g.handlers or g.level or g.disabled or not g.propagate}
    used[""] = logging.root
    used.pop("torch.__trace", None)  # any handler there turns tracing on
    handlers = {name: logger.handlers for name, logger in used.items() if logger.handlers}
    return {
        "logger levels": {name: (g.level, g.propagate, g.disabled) for name, g in used.items()},
        "log handlers": {name: _lowest_level(each) for name, each in handlers.items()},
        # A rank's import of the module that opens one of these would empty it.
        "log files": [
            handler.baseFilename
            for each in handlers.values()
            for handler in each
            if isinstance(handler, logging.FileHandler)
        ],
    }


def _lowest_level(handlers: list[logging.Handler]) -> int:
    lowest = _NEVER
    for handler in handlers:
        if handler.level < lowest and type(handler) is not logging.NullHandler:
            lowest = handler.level
    return lowest


def _signature(handler: logging.Handler) -> tuple[str, str]:
    file = handler.stream if isinstance(handler, logging.FileHandler) else None
    return type(handler).__name__, getattr(file, "name", "")


class Forwarder(logging.Handler):
    """This handler sends a rank's records to the caller's handlers of one logger."""

    def __init__(self, logger: str | None, rank: int, send: Callable[[Record], object]) -> None:
        super().__init__()
        self._rank = rank
        self._send = send
        self._callers_logger = logger
        self._logger = logging.getLogger(logger)

    def emit(self, record: logging.LogRecord) -> None:
        """Send the record to the caller, with its message and exception already formatted."""
        try:
            fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            extras = {}
            own = []
            if not _PLAIN.issuperset(map(type, fields.values())):
                extras = {k: _serialized(v) for k, v in fields.items() if type(v) not in _PLAIN}
                fields = {k: v for k, v in fields.items() if k not in extras}
            if len(self._logger.handlers) > 1 and self._callers_logger is not None:
                own = [_signature(h) for h in self._logger.handlers if h is not self]
            self._send(Record(self._rank, self._callers_logger, fields, extras, own))
        except Exception:
            self.handleError(record)


def _serialized(value: Any) -> tuple[bytes, str]:
    with suppress(Exception):
        return payloads.serialize(value), repr(value)
    return b"", repr(value)


class Forwarding:
    """This gives a rank's loggers the caller's levels, and forwarders to the caller's handlers."""

    def __init__(self, rank: int, send: Callable[[Record], object]) -> None:
        self._rank_and_send = rank, send
        self._forwarders: dict[str, logging.Handler] = {}
        self._configured: set[str] = set()  # the loggers whose levels a call has set

    def set_levels(self, levels: Levels) -> None:
        """Apply the caller's logger settings, and reset loggers that it no longer configures."""
        self._configured.update(levels)
        for name in self._configured:
            level, propagate, disabled = levels.get(name, _DEFAULTS_OF_LOGGER)
            logger = logging.getLogger(name)
            logger.propagate = propagate
            logger.disabled = disabled
            if logger.level != level:
                logger.setLevel(level)

    def forward(self, levels: dict[str, int]) -> None:
        """Keep a `Forwarder` on each logger that has handlers in the caller."""
        for name in self._forwarders.keys() - levels.keys():
            logging.getLogger(name).removeHandler(self._forwarders.pop(name))
        for name, level in levels.items():
            if name not in self._forwarders:
                self._forwarders[name] = Forwarder(name, *self._rank_and_send)
            self._forwarders[name].setLevel(level)
            logging.getLogger(name).addHandler(self._forwarders[name])

    def forward_loguru(
        self, state: tuple[float, dict[str, int], list[tuple[str, bool]]] | None
    ) -> None:
        """Apply the caller's loguru settings, and replace this rank's sinks with a forwarder."""
        if state is None:
            return
        lowest, levels, activation = state
        logger = importlib.import_module("loguru").logger
        forwarder = Forwarder(None, *self._rank_and_send)

        def sink(message: Any) -> None:
            entry = message.record
            fields = {
                "name": entry["name"],
                "msg": entry["message"],
                "levelname": entry["level"].name,
            }
            fields |= {k: entry[k] for k in _LOGURU_FIELDS} | {"levelno": entry["level"].no}
            fields["extra"] = {
                k: v if _serialized(v)[0] else repr(v) for k, v in entry["extra"].items()
            }
            forwarder.emit(logging.makeLogRecord({**fields, "exc_info": entry["exception"]}))

        logger.remove()
        for name, number in levels.items():
            with suppress(TypeError, ValueError):  # it has that level already
                logger.level(name, number)
        logger.configure(activation=[("", True), *activation])
        if lowest < math.inf:
            logger.add(sink, level=lowest, format="{message}", backtrace=False, diagnose=False)


def emit_to_loguru(record: Any) -> None:
    """Log a rank's record through the caller's loguru logger."""
    fields = {name: getattr(record, name) for name in ("name", *_LOGURU_FIELDS)}
    logger = importlib.import_module("loguru").logger
    level = record.levelname
    try:
        logger.level(level)
    except ValueError:  # only the rank has it
        level = record.levelno
    extra = record.extra if isinstance(record.extra, dict) else {}
    logger = logger.bind(**{"rank": record.rank, **extra}).patch(lambda entry: entry.update(fields))
    logger.log(level, "\n".join(filter(None, [record.msg, record.exc_text])))


def rebuild(message: Record) -> logging.LogRecord:
    """Return the `LogRecord` for a rank's message. A field that won't load becomes its `repr`."""
    record = logging.makeLogRecord(message.fields)
    vars(record).setdefault("rank", message.rank)
    for name, (pickled, text) in message.extras.items():
        setattr(record, name, text)
        with suppress(Exception):
            setattr(record, name, payloads.deserialize(pickled))
    return record


def handlers_for(message: Record, record: logging.LogRecord) -> list[logging.Handler]:
    """Return the caller's handlers for a record, except those that the rank has too."""
    if not logging.getLogger(record.name).filter(record):
        return []
    handled = list(message.handled)
    handlers = []
    for handler in logging.getLogger(message.logger).handlers:
        if handled and _signature(handler) in handled:
            handled.remove(_signature(handler))
        elif record.levelno >= handler.level:
            handlers.append(handler)
    return handlers
