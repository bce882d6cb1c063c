"""What this rank has done in each group, and what it waits for, as seen from a side thread.

Collectives show in torch's flight recorder. Sends and receives don't, so `counting` wraps them.
None of this rests on a backend's errors: nccl raises none when a peer has left.
"""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchfoo._cluster.clock import Clock
from torchfoo._group.activity import Activity
from torchfoo._private import cpython, torch_runtime
from torchfoo._protocol.progress import MADE, Progress, Wait, message_counter

TICK = 0.25
_TAG_CLASSES = 64  # tags share counters, since a program may use a new one in every step
_NEWEST_SHOWN = (2, 16)  # the tests have shown the watch to see gloo's waits up to this torch

_messages: "weakref.WeakKeyDictionary[Any, Counter[str]]" = weakref.WeakKeyDictionary()  # by group
_needs: "weakref.WeakKeyDictionary[Any, list[Wait]]" = weakref.WeakKeyDictionary()  # by `Work`
_from_any: "weakref.WeakKeyDictionary[Any, Any]" = (
    weakref.WeakKeyDictionary()
)  # their groups and tags
_in_wait: dict[int, list[Wait]] = {}  # by thread


def sees_every_wait(backend: str, env: Mapping[str, str]) -> bool:
    sizes = (env.get(f"TORCH_{name}_BUFFER_SIZE") for name in ("FR", "NCCL_TRACE"))
    version = tuple(map(int, torch.__version__.split(".")[:2]))
    return backend == "gloo" and "0" not in sizes and version <= _NEWEST_SHOWN


@contextmanager
def counting() -> Iterator[None]:
    """Count each send and receive, and note which one a thread waits for."""
    post_send, post_recv = dist.ProcessGroup.send, dist.ProcessGroup.recv
    post_recv_any, original_wait = dist.ProcessGroup.recv_anysource, dist.Work.wait

    # These keep the names of the originals, by which pybind11 tells them from overrides.
    def send(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _post(self, post_send, args, kwargs, "to")

    def recv(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _post(self, post_recv, args, kwargs, "from")

    def recv_anysource(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _post(self, post_recv_any, args, kwargs, "from")

    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (needs := _needs.pop(self, None)):
            return original_wait(self, *args, **kwargs)
        if own_limit := next(iter((*args, *kwargs.values())), None):
            seconds = own_limit.total_seconds() if isinstance(own_limit, timedelta) else own_limit
            needs = [need._replace(timeout=seconds) for need in needs]
        try:
            _in_wait[threading.get_ident()] = needs
            result = original_wait(self, *args, **kwargs)
        finally:
            _in_wait.pop(threading.get_ident(), None)
        if self in _from_any:  # its source is known now
            group, tag = _from_any.pop(self)
            source = torch_runtime.members(group)[torch_runtime.source_of(self)]
            _messages[group][message_counter("from", source, tag)] += 1
            _messages[group][message_counter("from", "any", tag)] -= 1
        return result

    with ExitStack() as undo:
        for method in (send, recv, recv_anysource, wait):
            torch_runtime.hide_from_dynamo(method)
            owner = dist.Work if method is wait else dist.ProcessGroup
            undo.callback(setattr, owner, method.__name__, vars(owner)[method.__name__])
            setattr(owner, method.__name__, method)
        yield


def _post(group: Any, post: Callable[..., Any], args: Any, kwargs: Any, way: str) -> Any:
    """Post a send or a receive, and work out what it needs of whom."""
    if kwargs or not (backend := torch_runtime.backend_for(group, args[0][0].device)):
        return post(group, *args, **kwargs)
    before = torch_runtime.sequence_number(backend)
    work = post(group, *args)
    counts = _messages.setdefault(group, Counter())
    if torch_runtime.sequence_number(backend) > before:  # as gloo's does
        counts[f"not {backend.name()}"] += 1
    is_gloo = backend.name() == "gloo"
    tag = args[-1] % _TAG_CLASSES if is_gloo else 0  # nccl ignores tags
    me, members = dist.get_rank(), torch_runtime.members(group)
    name, limit = group.group_name, torch_runtime.timeout_of(backend)
    peer = "any" if len(args) == 2 else members[args[1]]
    counts[counter := message_counter(way, peer, tag)] += 1
    needs = []
    if isinstance(peer, int):
        theirs = message_counter("from" if way == "to" else "to", me, tag)
        needs.append(Wait((peer,), name, theirs, counts[counter], limit))
    if way == "from" and (unfinished := counts[message_counter("from", "any", tag)]):
        others = [rank for rank in members if rank != me]
        total = unfinished + sum(counts[message_counter("from", rank, tag)] for rank in others)
        needs.append(Wait(others, name, message_counter("to", me, tag), total, limit, pooled=True))
    if work is not None:  # nccl gives none inside a batch
        _needs[work] = needs
        if peer == "any" and is_gloo:
            _from_any[work] = group, tag
    return work


def _counts() -> dict[str, dict[str, int]]:
    groups = {}
    for name, group in torch_runtime.groups().items():
        groups[name] = counts = dict(_messages.get(group, ()))
        for backend in torch_runtime.backends(group):
            messages = counts.get(f"not {backend.name()}", 0)
            counts[backend.name()] = torch_runtime.sequence_number(backend) - messages
    return groups


def snapshot(rank: int, finished: bool) -> Progress:
    """The counts alone, which is quick."""
    return Progress(rank, taken_at=time.monotonic(), finished=finished, counts=_counts())


class Watch:
    """Call `sample` about every `TICK` seconds."""

    def __init__(self, rank: int, grace_period: float) -> None:
        self._rank, self._grace_period = rank, max(grace_period, 1)
        self._clock, self._activity = Clock(), Activity()
        self._since: dict[object, float] = {}  # when each wait and state was first seen
        self._collectives: tuple[object, list[Wait]] = (None, [])

    def sample(self, is_finished: Callable[[], bool] = bool) -> Progress:
        with suppress(Exception):  # another thread may be making or destroying a group
            return self._sample(is_finished)
        return Progress(self._rank)

    def _sample(self, is_finished: Callable[[], bool]) -> Progress:
        taken_at, finished = time.monotonic(), is_finished()  # both before the counts
        now, since, self._since = self._clock.now(), self._since, {}

        def age(state: object) -> float:
            return now - self._since.setdefault(repr(state), since.get(repr(state), now))

        counts, unfinished = _counts(), torch_runtime.unfinished_statuses()
        waits = [
            wait._replace(seconds=age(wait))
            for needs in (*_in_wait.copy().values(), _making_group())
            for wait in needs
        ]
        if unfinished and (seconds := age(unfinished)) > 2 * TICK:
            if self._collectives[0] != unfinished:  # reading the entries can take 0.1 s
                self._collectives = unfinished, _pending_collectives(self._rank, counts)
            waits += [wait._replace(seconds=seconds) for wait in self._collectives[1]]
        waits = [wait for wait in waits if wait.seconds > 0]
        frame = cpython.main_frame()
        still = age((frame and (frame.f_code, frame.f_lasti), counts))
        blocked = still >= 1 and any(wait.seconds >= 1 for wait in waits)
        idle = self._activity.idle_seconds(bool(waits)) >= self._grace_period
        return Progress(self._rank, counts, tuple(waits), blocked, idle, finished, taken_at)


def _making_group() -> list[Wait]:
    if not (making := torch_runtime.group_being_made(cpython.main_frame())):
        return []
    name, members, timeout = making
    peers = [rank for rank in members if rank != dist.get_rank()]
    return [Wait(peers, name, MADE, 1, timeout)]


def _pending_collectives(rank: int, counts: dict[str, dict[str, int]]) -> list[Wait]:
    waits: dict[tuple[str, str], Wait] = {}  # the oldest of each group and backend
    groups = torch_runtime.groups()
    for name, backend, number, timeout in torch_runtime.unfinished_collectives():
        own = counts.get(name, {})
        if backend not in own or (name, backend) in waits or name not in groups:
            continue
        # Only gloo has been shown to keep batches of sends out of its collectives' numbers.
        if backend != "gloo" and any(key.startswith(("to ", "from ")) for key in own):
            continue
        peers = [peer for peer in torch_runtime.members(groups[name]) if peer != rank]
        waits[name, backend] = Wait(peers, name, backend, min(number, own[backend]), timeout)
    return list(waits.values())
