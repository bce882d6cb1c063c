"""This module implements `Ranks.map`: it batches the items, and yields their results in order."""

import itertools
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy
import torch

from torchfoo._caller.feed import Feed
from torchfoo._caller.interface import values_of
from torchfoo._caller.rounds import ItemResult, in_rounds
from torchfoo._caller.thread_safe import ThreadSafeWorld
from torchfoo._caller.world import SupervisedWorld
from torchfoo._errors import WorkerDiedError, attach_or_warn
from torchfoo._payload.call import Call, new_mode
from torchfoo._protocol.messages import Action

_MAX_AHEAD = 256  # items that are read ahead, for each rank
_MIN_BATCHES_AHEAD = 4
_FEED_INTERVAL = 0.002  # seconds, after which the ranks get more items though results are waiting


class _Batches:
    """This yields the items singly or in lists, and defers any error from their source."""

    def __init__(self, items: Iterator[Any], size: int | None) -> None:
        self._items = items
        self.size = size
        self._error: Exception | None = None
        self.lengths = deque[int]()  # of the lists whose results have yet to be given

    def __iter__(self) -> Iterator[Any]:
        batch = []
        try:
            for item in self._items:
                batch.append(item)
                if len(batch) == (self.size or 1):
                    self.lengths.append(len(batch))
                    yield batch if self.size else item
                    batch = []
        except Exception as error:
            self._error = error
        if batch:
            self.lengths.append(len(batch))
            yield batch

    def take_error(self) -> Exception | None:
        """Remove and return the error that the source of the items raised, if any."""
        error = self._error
        self._error = None
        return error

    def name(self, number: int, length: int) -> str:
        """Describe the items of batch `number`, for an error message."""
        first = number * (self.size or 1)
        return f"item {first}" if length == 1 else f"items {first} to {first + length - 1}"


def results_of(
    owner: object,
    world: ThreadSafeWorld,
    call: Call,
    items: Iterator[Any],
    batch_size: int | None,
    return_exceptions: bool,
) -> Generator[Any, None, None]:
    """Yield each item's result, in order.

    The call lacks its first argument, which is the item. This holds `owner`, which would end the
    ranks if it were collected.
    """
    __tracebackhide__ = True  # for pytest
    batches = _Batches(items, batch_size)
    max_ahead = max(_MAX_AHEAD // (batch_size or 1), _MIN_BATCHES_AHEAD)
    if type(world.inner) is SupervisedWorld:
        results = _streamed_results(world, world.inner, call, batches, max_ahead)
    else:
        results = in_rounds(world, call, iter(batches), max_ahead)
    # A traceback holds this frame, so no local may still hold an error when the frame has ended.
    error: BaseException | None = None
    try:
        for number in itertools.count():
            try:
                value, error = next(results)
            except StopIteration:
                break
            length = batches.lengths.popleft()
            if error is not None:
                attach_or_warn([f"It came from {batches.name(number, length)} of the map."], error)
                if not (return_exceptions and isinstance(error, Exception)):
                    raise error
                yield from [error] * length
            elif batch_size:
                _check_length(value, length, batches.name(number, length))
                yield from value
            else:
                yield value
        error = batches.take_error()
        if error:
            raise error
    finally:
        del error
        results.close()


def _check_length(value: Any, length: int, name: str) -> None:
    is_array = isinstance(value, torch.Tensor | numpy.ndarray) and value.ndim > 0
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    count = len(value) if is_array or is_sequence else None
    if count != length:
        raise ValueError(
            "with batch_size, func must return a sequence, tensor or array with one entry for each "
            f"item. For {name}, a batch of {length}, it returned a {type(value).__name__}"
            + ("" if count is None else f" of {count}")
        )


def _streamed_results(
    world: ThreadSafeWorld, ranks: SupervisedWorld, call: Call, batches: _Batches, max_ahead: int
) -> Generator[ItemResult, None, None]:
    """Yield results from supervised ranks, which keep working while the user handles one.

    Items are read outside `world.turn()`.
    """
    mode = new_mode(streams=True, maps=True)
    items = iter(batches)
    fed_at = 0.0
    try:
        seed = values_of(world.run_call(call, mode))[0]
        feed = ranks.new_feed(mode, max_ahead, seed)
        while not (feed.is_finished or feed.failure):
            if not feed.has_result or time.monotonic() - fed_at > _FEED_INTERVAL:
                feed.read(items)
                with world.turn():
                    world.check_open()
                    ranks.advance(feed)
                fed_at = time.monotonic()
            if feed.has_result and not feed.failure:
                yield feed.take()
        while feed.has_result and isinstance(feed.failure, Exception):  # not after Ctrl-C
            yield feed.take()
        if feed.failure:
            _name_unanswered_item(feed, batches)
            raise feed.take_failure()
    finally:
        if not world.ended:
            values_of(world.resume(mode, Action.CLOSE, None))


def _name_unanswered_item(feed: Feed, batches: _Batches) -> None:
    error = feed.failure
    if isinstance(error, WorkerDiedError) and error.rank in feed.unanswered:
        number = feed.unanswered[error.rank]
        name = batches.name(number, batches.lengths[number - feed.taken])
        error.args = (f"{error}\n\nIt had {name} of the map.",)
