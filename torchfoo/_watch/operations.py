"""This module counts the operations that this rank has posted, and notes which it waits for.

torch numbers a group's collectives itself. The rest takes wrappers around its methods:

- `counting_messages` counts sends and receives.
- `tracking_collectives` is for generators alone, which may leave a collective running over a
  `yield`. It tells those from the ones that the rank has waited for, and on which streams.

Under nccl, waiting only makes a stream wait. So there a wait is remembered after it has returned.
"""

import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torchfoo._protocol.progress import ON_GPU, Wait, message_counter
from torchfoo._system import devices
from torchfoo._system.private import pytorch

_TAG_CLASSES = 64  # tags share counters, since a program may use a new one in every step
_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barr)")


class _GroupState:
    """This records what this rank has done in one group."""

    def __init__(self) -> None:
        self.messages = Counter[str]()
        # Under nccl: the latest message for each peer and direction, and the latest that was waited
        # for.
        self.gpu_messages: dict[object, Wait] = {}
        # By backend: the numbers of the newest collectives, if nothing has waited for them.
        self.unawaited: dict[str, range] = {}


_group_states = weakref.WeakKeyDictionary[Any, _GroupState]()  # by group
_backends = weakref.WeakKeyDictionary[Any, dict[str, Any]]()  # by group and name
_needs = weakref.WeakKeyDictionary[Any, tuple[_GroupState, list[Wait]]]()  # by a message's `Work`
_from_any = weakref.WeakKeyDictionary[Any, tuple[Any, int | str]]()  # by `Work`: its group and tag
_numbers = weakref.WeakKeyDictionary[
    Any, tuple[_GroupState, str, int]
]()  # by a collective's `Work`
_batches: dict[int, list[Wait]] = {}  # by thread: the needs of nccl's open batch of messages
_blocked_on: dict[int, list[Wait]] = {}  # by thread
_streams_used: set[Any] = set()  # those that wait for an operation, since the last step's end


def _state_of(group: Any) -> _GroupState:
    return _group_states.get(group) or _group_states.setdefault(group, _GroupState())


def counts_in(group: Any) -> dict[str, int]:
    """Return this rank's counts of collectives, sends and receives in a group."""
    # Asking for a group's backends is slow, and they are all there before its first use.
    backends = _backends.get(group)
    if not backends:
        backends = _backends[group] = {each.name(): each for each in pytorch.backends(group)}
    counts = dict(_state_of(group).messages)
    for name, backend in backends.items():
        counts[name] = pytorch.sequence_number(backend) - counts.pop(f"not {name}", 0)
    return counts


def blocking_waits() -> list[Wait]:
    """Return the sends and receives that a thread is blocked in."""
    return [wait for needs in _blocked_on.copy().values() for wait in needs]


def gpu_messages(group: Any) -> list[Wait]:
    """Return what the group's latest nccl sends and receives need, even if they are done."""
    return list(_state_of(group).gpu_messages.copy().values())


def last_awaited(group: Any, backend: str, count: int) -> int:
    """Return the number of the last of `count` collectives that has been waited for."""
    unawaited = _state_of(group).unawaited.get(backend, range(0))
    return unawaited.start - 1 if count in unawaited else count


@contextmanager
def _wrapped(owner: type, wrappers: dict[str, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, wrapper in wrappers.items():
            # pybind11 tells a wrapper from a subclass's override by the name of its code.
            wrapper.__code__ = wrapper.__code__.replace(co_name=name)
            pytorch.hide_from_dynamo(wrapper)
            undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, wrapper)
        yield


def _block_on(needs: list[Wait], func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        _blocked_on[threading.get_ident()] = needs
        return func(*args, **kwargs)
    finally:
        _blocked_on.pop(threading.get_ident(), None)


def take_streams_used() -> set[Any]:
    """Return the CUDA streams that have waited for an operation, and clear the record."""
    streams = set(_streams_used)
    _streams_used.difference_update(streams)
    return streams


def _note_stream() -> None:
    if devices.has_started():
        _streams_used.add(devices.current_stream())


@contextmanager
def counting_messages() -> Iterator[None]:
    """Count each send and receive, and note which one a thread waits for."""
    original_wait = dist.Work.wait
    if original_wait.__module__ == __name__:  # already, for the script that makes this call
        yield
        return

    def posting(name: str, direction: str) -> Callable[..., Any]:
        post = getattr(dist.ProcessGroup, name)
        return lambda self, *args, **kwargs: _post(self, post, args, kwargs, direction)

    def batching(name: str) -> Callable[..., Any]:
        post = getattr(dist.ProcessGroup, name)
        return lambda self, *args, **kwargs: _post_batch(self, post, args, kwargs)

    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        _note_awaited(self)
        if self not in _needs:
            return original_wait(self, *args, **kwargs)
        state, needs = _needs.pop(self)
        _note_gpu_messages(state, needs)
        own_limit = next(iter((*args, *kwargs.values())), None)
        if own_limit:
            seconds = own_limit.total_seconds() if isinstance(own_limit, timedelta) else own_limit
            needs = [need._replace(timeout=seconds) for need in needs]
        result = _block_on(needs, original_wait, self, *args, **kwargs)
        if self in _from_any:  # its source is known now
            group, tag = _from_any.pop(self)
            source = pytorch.members(group)[pytorch.source_of(self)]
            state.messages[message_counter("from", source, tag)] += 1
            state.messages[message_counter("from", "any", tag)] -= 1
        return result

    directions = {"send": "to", "recv": "from", "recv_anysource": "from"}
    wrappers = {name: posting(name, direction) for name, direction in directions.items()}
    wrappers[pytorch.BATCH_METHOD] = batching(pytorch.BATCH_METHOD)
    with _wrapped(dist.ProcessGroup, wrappers), _wrapped(dist.Work, {"wait": wait}):
        yield


def _post_batch(group: Any, post: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    needs = _batches.pop(threading.get_ident(), [])
    work = _block_on(needs, post, group, *args, **kwargs)
    if work is not None:
        _needs[work] = _state_of(group), needs
    return work


def _post(group: Any, post: Callable[..., Any], args: Any, kwargs: Any, direction: str) -> Any:
    """Post a send or a receive, and compute what it needs of whom."""
    backend = None if kwargs else pytorch.backend_for(group, args[0][0].device)
    if not (backend and pytorch.members(group)):  # as for a group that torch's world doesn't list
        return post(group, *args, **kwargs)
    state = _state_of(group)
    on_gpu = devices.uses_nccl(backend.name())
    tag = ON_GPU if on_gpu else args[-1] % _TAG_CLASSES  # nccl ignores tags
    peer = "any" if len(args) == 2 else pytorch.members(group)[args[1]]
    before = pytorch.sequence_number(backend)
    # Counted first, since nccl blocks in a pair's first message until the peer posts its own.
    counter = message_counter(direction, peer, tag)
    state.messages[counter] += 1
    needs = _needs_of(group, backend, direction, peer, tag)
    try:
        work = _block_on(needs, post, group, *args)
    except RuntimeError:  # torch has refused it
        state.messages[counter] -= 1
        raise
    if pytorch.sequence_number(backend) > before and not on_gpu:  # as gloo's does
        state.messages[f"not {backend.name()}"] += 1  # to be taken off its count of collectives
    _note_gpu_messages(state, [need._replace(awaited=False) for need in needs])
    if on_gpu and pytorch.is_batching(group):
        _batches.setdefault(threading.get_ident(), []).extend(needs)
    elif work is not None:
        _needs[work] = state, needs
        if peer == "any" and backend.name() == "gloo":
            _from_any[work] = group, tag
    return work


def _needs_of(
    group: Any, backend: Any, direction: str, peer: int | str, tag: int | str
) -> list[Wait]:
    """Return what the send or receive that was counted last needs from the peers."""
    counts = _state_of(group).messages
    me = dist.get_rank()
    name = group.group_name
    limit = pytorch.timeout_of(backend)
    needs = []
    if isinstance(peer, int):
        theirs = message_counter("from" if direction == "to" else "to", me, tag)
        needs.append(
            Wait((peer,), name, theirs, counts[message_counter(direction, peer, tag)], limit)
        )
    unfinished = counts[message_counter("from", "any", tag)]
    if direction == "from" and unfinished:
        others = [rank for rank in pytorch.members(group) if rank != me]
        total = unfinished + sum(counts[message_counter("from", rank, tag)] for rank in others)
        needs.append(Wait(others, name, message_counter("to", me, tag), total, limit, pooled=True))
    return needs


def _note_gpu_messages(state: _GroupState, needs: list[Wait]) -> None:
    for need in needs:
        if need.is_on_gpu:
            key = tuple(need.peers), need.counter, need.awaited
            if need.count >= state.gpu_messages.get(key, need).count:
                state.gpu_messages[key] = need
            if need.awaited:
                _note_stream()


@contextmanager
def tracking_collectives() -> Iterator[None]:
    """Note the collectives that are left running, and the streams that wait for the others."""
    get_future = dist.Work.get_future

    def tracking(post: Callable[..., Any]) -> Callable[..., Any]:
        def collective(self: Any, *args: Any, **kwargs: Any) -> Any:
            options = kwargs.get("opts", args[-1] if args else None)
            if not getattr(options, "asyncOp", True):
                _note_stream()
                return post(self, *args, **kwargs)
            before = counts_in(self)
            work = post(self, *args, **kwargs)
            for backend, number in counts_in(self).items() - before.items():
                state = _state_of(self)
                earlier = state.unawaited.get(backend, range(0))
                first = earlier.start if earlier.stop == number else number
                state.unawaited[backend] = range(first, number + 1)
                if work is not None:
                    _numbers[work] = state, backend, number
            return work

        return collective

    def future(self: Any) -> Any:  # DDP's hooks wait through it
        _note_awaited(self)
        return get_future(self)

    names = filter(_COLLECTIVE.match, vars(dist.ProcessGroup))
    wrappers = {name: tracking(getattr(dist.ProcessGroup, name)) for name in names}
    with _wrapped(dist.ProcessGroup, wrappers), _wrapped(dist.Work, {"get_future": future}):
        yield


def _note_awaited(work: Any) -> None:
    if work in _numbers:
        state, backend, number = _numbers.pop(work)
        unawaited = state.unawaited[backend]
        state.unawaited[backend] = range(max(unawaited.start, number + 1), unawaited.stop)
        _note_stream()
