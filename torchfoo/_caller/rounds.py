"""This module runs a map with no single caller to feed it: in a world of one, or a launcher's.

The map runs as a generator call. Each step is a round: every rank gets the same few items, claims
one after another from a counter in the store, and yields its results.
"""

import copy
import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchfoo._caller.interface import World, values_of
from torchfoo._errors import WorkerError, release_our_frames
from torchfoo._payload.call import Call, new_mode
from torchfoo._protocol.messages import MAX_BYTES, Action, Stage
from torchfoo._rank.errors import describe_error
from torchfoo._rank.invocation import Invocation, draw_seed_for_map
from torchfoo._system import process_group
from torchfoo._system.private import pytorch
from torchfoo._train import containers, world_of_one

_ROUND_SECONDS = 2.0
_round_numbers = itertools.count()  # the same in all of a launcher's processes


class ItemResult(NamedTuple):
    """This holds one item's value, or the error that it raised."""

    value: Any
    error: BaseException | None = None


class _RankResults(NamedTuple):
    """This holds one rank's results and measurements for a round."""

    results: dict[int, ItemResult]
    tracebacks: dict[int, str]
    items: int  # in the whole round
    seconds: float
    largest: int  # in bytes


def in_rounds(
    world: World, call: Call, items: Iterator[Any], max_ahead: int
) -> Generator[ItemResult, None, None]:
    """Yield each item's result in order, running the items in rounds.

    A round has up to `max_ahead` items for each rank. All processes compute the same size for it.
    """
    mode = new_mode(streams=True, gather=True)
    try:
        result = world.run_call(Call(_work, (call.func, *call.args), call.kwargs), mode)
        size = len(values_of(result))
        per_rank = 2
        seed = values_of(result)[0]
        if size > 1:
            items = map(_copy, items)
        first = 0  # the index of the round's first item
        batch: list[Any] = []
        while True:
            wanted = size * per_rank if size > 1 else 1
            batch += itertools.islice(items, max(wanted - len(batch), 0))
            if not batch:
                break
            key = f"map/{next(_round_numbers)}" if size > 1 else None
            result = world.resume(mode, Action.SEND, _Round(batch, first, key, seed))
            by_rank: list[_RankResults] = values_of(result)
            if any(each_rank.items != len(batch) for each_rank in by_rank):
                raise ValueError("under a launcher, every process must give map the same items")
            by_time = (
                per_rank * _ROUND_SECONDS / max(1e-6, *(each_rank.seconds for each_rank in by_rank))
            )
            by_size = MAX_BYTES / max(each_rank.largest for each_rank in by_rank)
            per_rank = int(max(min(2 * per_rank, max(by_time, 8), by_size, max_ahead), 1))
            results = _in_order(by_rank, getattr(result, "hostnames", []))
            # An error's traceback holds this frame, which mustn't hold the error.
            del result, by_rank
            first += len(results)
            batch = batch[len(results) :]  # these are left if the results have turned out large
            while results:
                yield results.popleft()
    finally:
        if not world.ended:
            values_of(world.resume(mode, Action.CLOSE, None))


def _copy(item: Any) -> Any:
    """Copy an item if possible, since a round reads ahead and the source may change the item."""
    with suppress(Exception):
        # `deepcopy` would copy a row's whole tensor.
        tensors = (each for each in containers.leaves(item).values() if type(each) is torch.Tensor)
        return copy.deepcopy(item, {id(each): each.clone() for each in tensors})
    return item


def _in_order(by_rank: list[_RankResults], hostnames: list[str]) -> deque[ItemResult]:
    results: dict[int, ItemResult] = {}
    for rank, (each_rank, host) in enumerate(zip(by_rank, hostnames, strict=True)):
        results |= each_rank.results
        for index, text in each_rank.tracebacks.items():
            error: Any = results[index].error
            error.__cause__ = WorkerError(f"rank {rank} on {host} raised:\n\n{text}", rank, host)
    return deque(results[index] for index in range(len(results)))


class _Round(NamedTuple):
    """A round holds the items that the ranks divide among themselves in one step."""

    items: list[Any]
    first: int  # the index of its first item in the map
    key: str | None  # of its counter in the store, if there are several ranks
    seed: int | None


def _work(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Generator[Any, Any, None]:
    running = Invocation(Call(func, args, kwargs), new_mode(maps=True))
    current = yield draw_seed_for_map()
    while True:
        current = yield _without_cycles(_work_on(running, current))


def _work_on(running: Invocation, current: _Round) -> _RankResults:
    results = {}
    tracebacks = {}
    sizes: list[int] = []  # of the results, in bytes
    largest = 1
    start = time.monotonic()
    indices = _claim(len(current.items), current.key, lambda: sum(sizes) < MAX_BYTES)
    first = list(itertools.islice(indices, 1))  # this finds the store of the real group
    with world_of_one.entered():
        for index in itertools.chain(first, indices):
            item = current.items[index]
            try:
                results[index] = ItemResult(
                    running.apply(item, current.first + index, current.seed)
                )
            except Exception as error:
                results[index] = ItemResult(None, error)
                if current.key:  # it will be pickled, which drops its traceback
                    tracebacks[index] = describe_error(0, error, Stage.CALL).traceback
            if current.key:
                sizes.append(_size(results[index]))
                largest = max(largest, _size(item) + sizes[-1])
    return _RankResults(results, tracebacks, len(current.items), time.monotonic() - start, largest)


def _without_cycles(rank_results: _RankResults) -> _RankResults:
    for _, error in rank_results.results.values():
        if error is not None:
            release_our_frames(error)
    return rank_results


def _claim(count: int, key: str | None, has_room: Callable[[], bool]) -> Iterator[int]:
    if key is None:
        yield from range(count)
        return
    info = process_group.group_info()
    if info:
        store = info.store
        size = len(info.rank_table.locations)
    else:
        store = pytorch.store_of(dist.group.WORLD)
        size = dist.get_world_size()
    while has_room():
        index = store.add(key, 1) - 1
        if index >= count:
            break
        yield index
    if store.add(f"{key}/done", 1) == size:
        store.delete_key(key)
        store.delete_key(f"{key}/done")


def _size(value: Any) -> int:
    total = 0
    for leaf in containers.leaves(value).values():
        size = getattr(leaf, "nbytes", None)  # of a tensor or an array
        total += size if isinstance(size, int) else sys.getsizeof(leaf)
    return total
