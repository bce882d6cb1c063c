"""Which GPUs this process's running calls use, so that a new call takes others."""

import os
import threading
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class _Claim(NamedTuple):
    host: str
    gpus: Sequence[int]
    thread: int | None  # of a call in this very process. Calls made inside it share its GPU.


_claims: dict[object, list[_Claim]] = {}  # by owner
_lock = threading.Lock()


def take(
    owner: object, host: str, choices: Sequence[int], count: int, here: bool = False
) -> list[int]:
    """The first `count` of `choices` that are used least. `here`: for a call in this thread."""
    thread = threading.get_ident()
    with _lock:
        claims = [each for owned in list(_claims.values()) for each in owned]
        others = [each for each in claims if each.host == host and each.thread != thread]
        use = Counter(gpu for each in others for gpu in each.gpus)
        gpus = sorted(choices, key=use.__getitem__)[:count]
        _claims.setdefault(owner, []).append(_Claim(host, gpus, thread if here else None))
    return gpus


def release(owner: object) -> None:
    """It takes no lock, since a finalizer may call it in the middle of `take`."""
    _claims.pop(owner, None)


def _forget() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
