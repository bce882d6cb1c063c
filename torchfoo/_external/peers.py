"""Under a launcher there is no caller to supervise, so the ranks watch each other.

srun, for one, lets the other tasks run on when one fails.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress

import torch.distributed as dist

from torchfoo._cluster import network
from torchfoo._errors import LaunchError, WorkerError, WorkerStuckError
from torchfoo._group import waits
from torchfoo._group.process_group import GroupInfo
from torchfoo._private import cpython
from torchfoo._protocol.channel import wait
from torchfoo._protocol.messages import Progress

_POLL = 0.5
_PATIENCE = 3.0  # seconds for this rank to come to an end by itself, after another has failed


class Peers:
    def __init__(self, group: GroupInfo, rank: int, grace_period: float) -> None:
        self._seats, self._rank, self._grace_period = group.locations, rank, grace_period
        # A connection of its own: the group's may be busy.
        self._store: dist.Store = group.store.clone()  # type: ignore[attr-defined]
        self._sockets = ExitStack()
        self._lifeline = self._tie(group.addresses)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="torchfoo", daemon=True)
        self._thread.start()

    def _tie(self, addresses: list[str | None]) -> list[int]:
        """A connection to the next rank, which nobody accepts. It is reset when that rank dies.

        A heartbeat would take a rank that holds the GIL for dead.
        """
        port, following = 0, self._rank + 1
        if self._rank and (address := addresses[self._rank]):  # the store shows rank 0's death
            with suppress(LaunchError):
                port = self._sockets.enter_context(network.listen(address, 0)).getsockname()[1]
        self._store.set(f"lifeline/{self._rank}", str(port))
        if following == len(addresses) or not (address := addresses[following]):
            return []
        port = int(self._store.get(f"lifeline/{following}"))
        near = self._seats[self._rank].host == self._seats[following].host
        if port and (near or not network.is_loopback(address)):
            with suppress(OSError):  # a firewall
                line = socket.create_connection((address, port), _PATIENCE)
                return [self._sockets.enter_context(line).fileno()]
        return []

    def stop(self) -> None:
        self._done.set()
        self._thread.join()

    def close(self) -> None:
        self.stop()
        self._sockets.close()

    def announce(self, rank: int, text: str, stuck: bool = False) -> WorkerError | None:
        """Tell the others of a failure. Returns another rank's, if that came first."""
        with suppress(dist.DistError):
            self._store.compare_set("failure", "", json.dumps([rank, text, stuck]))
        failure = self.failure()
        return failure if failure and failure.rank != self._rank else None

    def failure(self) -> WorkerError | None:
        try:
            if not self._store.check(["failure"]):
                return None
            rank, text, stuck = json.loads(self._store.get("failure"))
        except dist.DistError:
            rank, text, stuck = 0, "is gone, and the ranks' store with it", False
        host = self._seats[rank].host
        return (WorkerStuckError if stuck else WorkerError)(
            f"rank {rank} on {host} {text}", rank, host
        )

    def await_all(self) -> None:
        """Wait for every rank to finish. A collective could time out, or meet one of the user's."""
        self._store.set("finished", json.dumps([self._rank, waits.final(self._rank).counts]))
        pause, count = 0.001, self._store.add("count", 1)
        while count < len(self._seats):
            if failure := self.failure():
                raise failure
            time.sleep(pause := min(pause * 1.5, _POLL))
            with suppress(dist.DistError):
                count = self._store.add("count", 0)

    def _watch(self) -> None:
        watch = waits.Watch(self._rank)
        while not (failure := self.failure()):
            if self._done.wait(_POLL):
                return
            if self._lifeline and wait(self._lifeline, [], 0):
                self.announce(self._rank + 1, "died")
            with suppress(dist.DistError):
                if (own := watch.sample()).waited > 1 and self._store.check(["finished"]):
                    other = Progress(*json.loads(self._store.get("finished")))
                    if other.rank != self._rank and waits.awaits(own, other):
                        stack = "".join(traceback.format_stack(cpython.main_frame()))
                        text = f"has returned, and left rank {self._rank} waiting at:\n{stack}"
                        self.announce(other.rank, text, stuck=True)
        if not self._done.wait(_PATIENCE):
            print(
                f"torchfoo: ending rank {self._rank}, because {failure}",
                file=sys.stderr,
                flush=True,
            )
            os.kill(os.getpid(), signal.SIGTERM)
            if not self._done.wait(self._grace_period):
                os._exit(1)
