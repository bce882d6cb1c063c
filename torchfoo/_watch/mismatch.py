"""This module describes a rank's collectives, so that `find_mismatch` can compare them."""

import re
from collections.abc import Mapping

from torchfoo._errors import is_ours, users_frame, users_line
from torchfoo._protocol.progress import Collective
from torchfoo._system.private import cpython, pytorch

_NEAR = 32  # collectives reported on either side of each group's oldest unfinished one
_KIND = re.compile("all(reduce|gather|toall)|reducescatter|reduce|broadcast|gather|scatter|barrier")


def describe(
    backend: str, entries: list[pytorch.Entry], counts: Mapping[str, Mapping[str, int]]
) -> tuple[Collective, ...]:
    """Describe the recorded collectives near each group's oldest unfinished one, or its last."""
    found = []
    for group in counts:
        # A batch has several entries with one number, and the last represents it.
        own = {entry.number: entry for entry in entries if entry.group == group}
        posted = counts[group].get(backend, 0)
        middle = min((number for number in own if not own[number].is_done), default=posted)
        for number, entry in own.items():
            if posted and abs(number - middle) <= _NEAR and (backend == "gloo" or number <= posted):
                found.append(_describe((group, backend, number), entry))
    return tuple(filter(None, found))


def _describe(slot: tuple[str, str, int], entry: pytorch.Entry) -> Collective | None:
    """Describe one flight recorder entry, or return `None` if it isn't a known collective.

    Only reductions and broadcasts must agree in their inputs; a gather's may be uneven.
    """
    kind = _KIND.search(entry.name.replace("_", ""))
    if not kind:
        return None
    if "reduce" not in kind[0] and kind[0] != "broadcast":
        return Collective(slot, (kind[0],), entry.name, entry.is_done)
    inputs: tuple[object, ...] = entry.elements, entry.dtype
    if kind[0] == "broadcast":  # it only moves bytes
        inputs = (entry.elements * pytorch.width_of(entry.dtype),)
    text = f"{entry.name} of {entry.elements} {entry.dtype}"
    if "barrier" in entry.name:  # nccl's is an all_reduce
        text = "barrier"
    return Collective(slot, (kind[0], *inputs), text, entry.is_done)


def main_threads_line() -> str:
    """Return the line of the user's code that the main thread is at.

    If it is in one of torchfoo's helpers, the helper is named too, since it may be made of other
    collectives than its name says.
    """
    frame = cpython.main_frame()
    if frame is None:
        return ""
    inner = frame
    outer = users_frame(frame)
    while inner is not outer and inner.f_back and inner.f_back is not outer:
        inner = inner.f_back
    is_helper = is_ours(inner) and not inner.f_code.co_name.startswith(("_", "wait"))
    if is_helper:
        return f"{users_line(frame)}, for tfoo.{inner.f_code.co_name}"
    return users_line(frame)
