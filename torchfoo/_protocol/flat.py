"""This module turns the messages of every call into plain tuples, and back.

Pickle looks up the class of each `NamedTuple` by name, which is slow for such small messages.
"""

from typing import Any

from torchfoo._protocol.messages import (
    Action,
    CallMode,
    Effects,
    PackedCall,
    Payload,
    Resume,
    Returned,
    Submit,
)
from torchfoo._protocol.progress import Progress


def flatten(message: Any) -> Any:
    """Return a `Submit`, `Resume` or `Returned` as a tuple, and any other message as it is."""
    if type(message) is Submit:
        payload, *rest = message.call
        return tuple(payload), rest, tuple(message.mode), message.written
    if type(message) is Resume:
        return tuple(message.mode), message.action.name, tuple(message.value), message.edits
    if type(message) is Returned:
        rank, progress, effects, value, yielded = message
        return rank, tuple(vars(progress).values()), tuple(effects), value and tuple(value), yielded
    return message


def rebuild(kind: type, flat: Any) -> Any:
    """Return the message of this class from which `flatten` has made `flat`."""
    if kind is Submit:
        payload, rest, mode, written = flat
        return Submit(PackedCall(Payload(*payload), *rest), CallMode(*mode), written)
    if kind is Resume:
        mode, action, value, edits = flat
        return Resume(CallMode(*mode), Action[action], Payload(*value), edits)
    if kind is Returned:
        rank, progress, effects, value, yielded = flat
        value = value and Payload(*value)
        return Returned(rank, Progress(*progress), Effects(*effects), value, yielded)
    return flat
