"""This module shares the progress and failures of a launcher's ranks, as JSON in their store.

Anyone who reaches the store's port can write there, so nothing here is unpickled. In each tick a
rank makes a few requests, and only one rank reads everyone's progress. So the store's load grows
no faster than the world.
"""

import dataclasses
import itertools
import json
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from torchfoo._protocol.progress import Collective, Progress, StepEnd, Wait

_MALFORMED = (ValueError, TypeError, KeyError)
_STALLED = " stalled"  # at the end of the leader's token


class Notice(NamedTuple):
    """A notice describes a failure, and names the rank that caused it."""

    rank: int
    text: str
    is_stuck: bool


class PostedProgress(NamedTuple):
    """This holds a rank's progress, as posted in the store."""

    barrier: int  # the number of the next barrier that the rank was to reach
    progress: Progress


class StatusStore:
    """This gives one rank access to the progress and notices in the store.

    Any method may raise `DistError`, once the store is gone.
    """

    def __init__(self, store: "dist.Store", rank: int, world_size: int) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._posted: PostedProgress | None = None
        self._token = ""  # the leader's, as this rank last saw it
        self._token_numbers = itertools.count()
        self.post_progress(PostedProgress(0, Progress(rank)))

    def post_notice(self, key: str, notice: Notice) -> None:
        """Post a notice under `key`, unless one is there already."""
        self._store.compare_set(key, "", json.dumps(notice))

    def notice(self, key: str) -> Notice | None:
        """Return the notice under `key`, or `None` if there is no valid one."""
        if not self._store.check([key]):
            return None
        with suppress(*_MALFORMED):
            notice = Notice(*json.loads(self._store.get(key)))
            if notice.rank in range(self._world_size):
                return notice
        return None

    def post_progress(self, posted: PostedProgress) -> None:
        """Post this rank's progress, if it has changed."""
        if posted != self._posted:
            self._posted = posted
            fields = dataclasses.asdict(posted.progress)
            if posted.progress.awaits_gpu:
                fields["awaits_gpu"] = posted.progress.awaits_gpu.value
            text = json.dumps([posted.barrier, fields], default=list)  # for a range of ranks
            self._store.set(f"progress/{self._rank}", text)

    def everyones_progress(self) -> dict[int, PostedProgress]:
        """Return the posted progress by rank, or nothing while a rank is still starting."""
        keys = [f"progress/{rank}" for rank in range(self._world_size)]
        if not self._store.check(keys):  # a rank is still starting
            return {}
        found = {}
        for rank, text in enumerate(self._store.multi_get(keys)):
            with suppress(*_MALFORMED):
                found[rank] = _parse_progress(text)
        return found

    def try_to_lead(self, is_stalled: bool) -> bool:
        """Try to become the leader, which looks for a hang in this tick; return `True` if so.

        The leader changes a token in each tick. A rank that finds it unchanged takes over.
        """
        own = f"{self._rank}/{next(self._token_numbers)}"
        if is_stalled:
            own += _STALLED
        self._token = self._store.compare_set("leader", self._token, own).decode(errors="replace")
        return self._token == own

    def is_leader_active(self) -> bool:
        """Return whether a leader has been active since the last check, without trying to lead."""
        before = self._token
        if self._store.check(["leader"]):
            self._token = self._store.get("leader").decode(errors="replace")
        return self._token != before

    @property
    def leader_sees_stall(self) -> bool:
        """Return whether the leader's last seen token reports a stall."""
        return self._token.endswith(_STALLED)


def _parse_progress(text: bytes) -> PostedProgress:
    barrier, fields = json.loads(text)
    fields["waits"] = tuple(Wait(*each) for each in fields["waits"])
    fields["collectives"] = tuple(
        Collective(tuple(slot), tuple(signature), *rest)
        for slot, signature, *rest in fields["collectives"]
    )
    if fields["awaits_gpu"]:
        fields["awaits_gpu"] = StepEnd(fields["awaits_gpu"])
    return PostedProgress(barrier, Progress(**fields))
