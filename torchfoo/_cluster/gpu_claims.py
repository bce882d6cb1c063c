"""Which GPUs this process's running calls use, so that a new call takes others."""

import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchfoo._cluster import devices


class _Claim(NamedTuple):
    host: str | None
    gpus: list[str]  # by name, since calls may see a GPU under different indices
    thread: int | None  # of a world of one in this process. Calls made inside it share its GPU.


_claims: dict[object, list[_Claim]] = {}  # by owner
_lock = threading.Lock()


def take(
    owner: object,
    choices: Sequence[int],
    count: int,
    env: Mapping[str, str],
    host: str | None = None,
    in_this_thread: bool = False,
) -> list[int]:
    """The first `count` of `choices` that are used least, as indices in a process with `env`.

    `host` is `None` for this machine.
    """
    names = {index: devices.visible_name(index, env) for index in choices}
    thread = threading.get_ident()
    with _lock:
        claims = [each for owned in list(_claims.values()) for each in owned]
        others = [each for each in claims if each.host == host and each.thread != thread]
        use = Counter(name for each in others for name in each.gpus)
        taken = sorted(choices, key=lambda index: use[names[index]])[:count]
        claim = _Claim(host, [names[index] for index in taken], thread if in_this_thread else None)
        _claims.setdefault(owner, []).append(claim)
    return taken


def release(owner: object) -> None:
    """It takes no lock, since a finalizer may call it in the middle of `take`."""
    _claims.pop(owner, None)


def _forget() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
