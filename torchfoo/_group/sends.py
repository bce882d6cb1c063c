"""Counting sends and receives, which don't show in torch's flight recorder."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torchfoo._private import torch_runtime
from torchfoo._protocol.progress import Wait, message_counter

_TAG_CLASSES = 64  # tags share counters, since a program may use a new one in every step

_messages = weakref.WeakKeyDictionary[Any, Counter[str]]()  # by group
_needs = weakref.WeakKeyDictionary[Any, list[Wait]]()  # by `Work`
_from_any = weakref.WeakKeyDictionary[Any, tuple[Any, int]]()  # by `Work`: its group and tag
_in_wait: dict[int, list[Wait]] = {}  # by thread


def counts_in(group: Any) -> dict[str, int]:
    return dict(_messages.get(group, ()))


def current_waits() -> list[Wait]:
    return [wait for needs in _in_wait.copy().values() for wait in needs]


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
        counts[f"not {backend.name()}"] += 1  # to be taken off its count of collectives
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
