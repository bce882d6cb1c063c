"""Log records, from a rank to the handlers that the caller configured.

Each logger that has handlers in the caller gets one forwarding handler in the rank. So logging
sees the same tree in both, and `basicConfig` does in a rank what it would do in the caller.
"""

import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchfoo._packing.caller_settings import loggers
from torchfoo._protocol.messages import Record

_NEVER = logging.CRITICAL + 1000
_PLAIN = (str, int, float, bool, type(None))


def handler_levels() -> dict[str, int]:
    """In the caller: each logger that has handlers, and the least level that they take."""
    return {
        name: min(_NEVER if type(h) is logging.NullHandler else h.level for h in logger.handlers)
        for name, logger in loggers().items()
        if logger.handlers and name != "torch.__trace"  # any handler there turns tracing on
    }


def files() -> list[str]:
    """In the caller: its log files, which a rank's import of the same module would empty."""
    handlers = (handler for logger in loggers().values() for handler in logger.handlers)
    return [h.baseFilename for h in handlers if isinstance(h, logging.FileHandler)]


def _signature(handler: logging.Handler) -> tuple[str, str]:
    file = handler.stream if isinstance(handler, logging.FileHandler) else None
    return type(handler).__name__, getattr(file, "name", "")


class Forwarder(logging.Handler):
    """In a rank: stands for the caller's handlers of one logger."""

    def __init__(
        self, logger: str, level: int, rank: int, send: Callable[[Record], object]
    ) -> None:
        super().__init__(level)
        self._logger, self._rank, self._send = logger, rank, send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            values = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info:
                values["exc_text"] = logging.Formatter().formatException(record.exc_info)
            fields = {k: v for k, v in values.items() if type(v) in _PLAIN}
            extras = {k: _frozen(v) for k, v in values.items() if k not in fields}
            own = [_signature(h) for h in logging.getLogger(self._logger).handlers if h is not self]
            self._send(Record(self._rank, self._logger, fields, extras, own))
        except Exception:
            self.handleError(record)


def _frozen(value: Any) -> tuple[bytes, str]:
    with suppress(Exception):
        return pickle.dumps(value), repr(value)
    return b"", repr(value)


def forward(levels: dict[str, int], rank: int, send: Callable[[Record], object]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).addHandler(Forwarder(name, level, rank, send))


def rebuild(message: Record) -> logging.LogRecord:
    record = logging.makeLogRecord({"rank": message.rank, **message.fields})
    for name, (pickled, text) in message.extras.items():
        setattr(record, name, text)
        with suppress(Exception):
            setattr(record, name, pickle.loads(pickled))
    return record


def handlers_for(message: Record, record: logging.LogRecord) -> list[logging.Handler]:
    """The caller's handlers, less those that a library's import has made in the rank as well."""
    if not logging.getLogger(record.name).filter(record):
        return []
    handled, handlers = list(message.handled), []
    for handler in logging.getLogger(message.logger).handlers:
        if _signature(handler) in handled:
            handled.remove(_signature(handler))
        elif record.levelno >= handler.level:
            handlers.append(handler)
    return handlers
