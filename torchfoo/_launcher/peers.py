"""Under a launcher there is no caller to supervise, so the ranks watch each other.

srun, for one, lets the other tasks run on when one fails.
"""

import io
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch.distributed as dist

from torchfoo._cluster import network
from torchfoo._cluster.clock import Clock
from torchfoo._errors import LaunchError, WorkerError, WorkerStuckError
from torchfoo._group import process_group
from torchfoo._group.process_group import OUR_THREADS
from torchfoo._helpers.transfer import broadcast_bytes
from torchfoo._private import cpython
from torchfoo._protocol.channel import wait
from torchfoo._protocol.progress import Progress
from torchfoo._watch import stuck, waits
from torchfoo._watch.activity import users_threads

_THROUGH_STORE = 1 << 20  # bytes, of all ranks together
_PATIENCE = 3.0  # seconds for this rank to come to an end by itself, after another has failed


class Peers:
    """This rank's view of the others, through the store alone.

    - It makes no collective, which could time out, or meet one of the user's.
    - The first failure that any rank announces is the one that all see.
    - If this rank is still in its function a few seconds after a failure, a thread ends it.
      That is left out, by `ends_process`, where a supervisor in this process ends the call.
    - With `recovers`, an exception or a hang is only `trouble`: that thread interrupts the
      function, and it becomes a failure if the function outlasts `grace_period`.
    """

    def __init__(
        self,
        store: "dist.Store",
        hosts: list[str],
        addresses: list[str | None],
        rank: int,
        grace_period: float,
        recovers: bool = False,
        ends_process: bool = True,
    ) -> None:
        self._recovers, self._ends_process = recovers, ends_process
        self.hosts, self._rank, self._grace_period = hosts, rank, grace_period
        # A connection of its own: the group's may be busy.
        self.store: dist.Store = store.clone()  # type: ignore[attr-defined]
        self.older_threads = threading.enumerate()
        self.interrupter = Interrupter()
        self._meetings = 0
        self._published: Progress | None = None
        self._awaited_gpu_before = -1  # the last meeting that this rank's GPU kept it from
        self._sockets = ExitStack()
        self._lifeline = self._tie(addresses)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name=OUR_THREADS, daemon=True)
        self._thread.start()

    def _tie(self, addresses: list[str | None]) -> list[int]:
        """A connection to the next rank, which nobody accepts. It is reset when that rank dies.

        A heartbeat would take a rank that holds the GIL for dead.
        """
        port, following = 0, self._rank + 1
        if self._rank and (address := addresses[self._rank]):  # the store shows rank 0's death
            with suppress(LaunchError):
                port = self._sockets.enter_context(network.listen(address, 0)).getsockname()[1]
        self.store.set(f"lifeline/{self._rank}", str(port))
        if following == len(addresses) or not (address := addresses[following]):
            return []
        port = int(self.store.get(f"lifeline/{following}"))
        near = self.hosts[self._rank] == self.hosts[following]
        if port and (near or not network.is_loopback(address)):
            with suppress(OSError):  # a firewall
                line = socket.create_connection((address, port), _PATIENCE)
                return [self._sockets.enter_context(line).fileno()]
        return []

    def meet(self, report: object) -> list[Any]:
        """Wait for every rank, however long, and return their small reports, or raise a failure."""
        key, size = f"meeting/{self._meetings}", len(self.hosts)
        pause, finished = 0.0001, False
        with suppress(dist.DistError):
            self._append(f"{key}/reports", (self._rank, report))
            arrived = self.store.add(key, 1)
            while arrived < size:
                if failure := self.failure():
                    raise failure
                if pause > 0.05 and not finished and not users_threads(but=self.older_threads):
                    finished = True
                    self._append(f"{key}/finished", waits.last_report(self._rank))
                time.sleep(pause := min(pause * 1.3, waits.TICK))
                arrived = self.store.add(key, 0)
            reports = dict(self._read(f"{key}/reports"))
            if self._rank == 0 and self._meetings:  # every rank is past the last meeting
                for suffix in ("", "/reports", "/finished", "/trouble"):
                    self.store.delete_key(f"meeting/{self._meetings - 1}{suffix}")
            self._meetings += 1
            return [reports[rank] for rank in range(size)]
        raise self._store_is_gone()

    def exchange(self, value: object, senders: int) -> list[Any]:
        """`meet`, for a value that may be large in as many as `senders` ranks.

        A large one goes over a gloo group of its own, which the user's code can't see.
        """
        data, group = pickle.dumps(value), None
        is_large = len(data) > max(_THROUGH_STORE / senders, 4096)
        found = self.meet(len(data) if is_large else data)
        if None in found:
            return found
        for sender in [rank for rank, each in enumerate(found) if isinstance(each, int)]:
            store = dist.PrefixStore(f"after/{self._meetings}", self.store)
            timeout = dist.constants.default_pg_timeout
            group = group or dist.ProcessGroupGloo(store, self._rank, len(found), timeout)
            found[sender] = broadcast_bytes(data if sender == self._rank else b"", sender, group)
        return list(map(pickle.loads, found))

    def _append(self, key: str, value: object) -> None:
        self.store.append(key, pickle.dumps(value))  # type: ignore[attr-defined]

    def _read(self, key: str) -> list[Any]:
        data = io.BytesIO(self.store.get(key) if self.store.check([key]) else b"")
        values = []
        while data.tell() < len(data.getbuffer()):
            values.append(pickle.load(data))
        return values

    def part(self) -> None:
        """After the last meeting. Until all have stopped watching, an exit looks like a failure."""
        self._stop_watching()
        with suppress(dist.DistError):  # rank 0 takes the store with it, once it has seen all
            parted = self.store.add("parted", 1)
            while parted < len(self.hosts) and not self.failure():
                time.sleep(0.002)
                parted = self.store.add("parted", 0)

    def close(self) -> None:
        self._stop_watching()
        self._sockets.close()

    def _stop_watching(self) -> None:
        self._done.set()
        self._thread.join()

    def announce(self, rank: int, text: str, is_stuck: bool = False) -> WorkerError | None:
        """Tell the others of a failure. Returns another rank's, if that came first."""
        with suppress(dist.DistError):
            self._append("failures", (rank, text, is_stuck))
        failure = self.failure()
        return failure if failure and failure.rank != self._rank else None

    def announce_trouble(self, rank: int, text: str, is_stuck: bool = False) -> None:
        self._append(f"meeting/{self._meetings}/trouble", (rank, text, is_stuck))

    def last_trouble(self) -> WorkerError | None:
        """The first that was announced before the last meeting."""
        trouble = self._read(f"meeting/{self._meetings - 1}/trouble")
        return self.blame(*trouble[0]) if trouble else None

    def failure(self) -> WorkerError | None:
        try:
            failures = self._read("failures")
        except dist.DistError:
            return self._store_is_gone()
        return self.blame(*failures[0]) if failures else None

    def _store_is_gone(self) -> WorkerError:
        return self.blame(0, "is gone, and the ranks' store with it")

    def blame(self, rank: int, text: str, is_stuck: bool = False) -> WorkerError:
        host = self.hosts[rank]
        kind = WorkerStuckError if is_stuck else WorkerError
        return kind(f"rank {rank} on {host} {text}", rank, host)

    def _watch(self) -> None:
        """The thread: look for a failure twice a second, and then see to it that this rank ends."""
        watch = waits.Watch(self._rank, self._grace_period, self.older_threads)
        clock, calm_at = Clock(), 0.0
        while not (failure := self.failure()):
            if self._done.wait(2 * waits.TICK):
                return
            if self._lifeline and wait(self._lifeline, [], 0):
                self.announce(self._rank + 1, "died")
            meeting, own = self._meetings, watch.sample()
            with suppress(dist.DistError):
                self._look_for_hang(meeting, own)
                trouble = self._recovers and self._read(f"meeting/{meeting}/trouble")
                if not (trouble and self.interrupter.in_function and meeting == self._meetings):
                    calm_at = clock.now()
                elif clock.now() - calm_at > self._grace_period + 1:
                    self.announce(*trouble[0])
                elif clock.now() - calm_at > 0.75:  # it may be about to fail in the same way
                    self.interrupter.insist(own.blocked and self._needs_others(own))
        if self._ends_process and not self._done.wait(_PATIENCE):
            text = f"torchfoo: ending rank {self._rank}, because {failure}"
            print(text, file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGTERM)
            if not self._done.wait(self._grace_period):
                os._exit(1)

    def _publish(self, meeting: int, own: Progress) -> None:
        if own != self._published:
            self._published = own
            self.store.set(f"progress/{self._rank}", pickle.dumps(own))  # type: ignore[arg-type]
        if own.awaits_gpu and self._awaited_gpu_before != meeting:
            self._awaited_gpu_before = meeting
            self._append(f"meeting/{meeting}/finished", own)

    def _everyones_progress(self) -> dict[int, Progress]:
        return {p.rank: p for n in range(len(self.hosts)) for p in self._read(f"progress/{n}")}

    def _needs_others(self, own: Progress) -> bool:
        return bool(stuck.needs(own, self._everyones_progress()))

    def _look_for_hang(self, meeting: int, own: Progress) -> None:
        self._publish(meeting, own)
        # torch enforces the timeout, but its clock doesn't run while nccl connects.
        overdue = [wait for wait in own.waits if wait.seconds > wait.timeout + 1]
        if not (own.blocked or overdue):
            return
        finished = {each.rank: each for each in self._read(f"meeting/{meeting}/finished")}
        if self._rank in finished and not own.awaits_gpu:
            return
        found = stuck.find_abandoned([own], finished)
        if own.collectives and not found:
            found = stuck.find_mismatch({**self._everyones_progress(), **finished}.values())
        if overdue and not found:
            found = stuck.find_late(self._rank, overdue, self._everyones_progress(), finished)
        if found:
            stack = "".join(traceback.format_stack(cpython.main_frame()))
            text = f"{stuck.explain(found)}\n\nRank {self._rank} is at:\n{stack}"
            announce = self.announce_trouble if self._recovers else self.announce
            announce(found.rank, text, is_stuck=True)


class Interrupter:
    """Brings this rank back from a call that has failed in another.

    It interrupts the user's function, and no code of ours, if that runs in the main thread.
    """

    def __init__(self) -> None:
        self.in_function = False
        self.has_interrupted = self.has_aborted = False

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Around the user's function. SIGURG is otherwise unused, and harmless if it comes late."""
        self.has_interrupted = self.has_aborted = False
        self._in_main = threading.current_thread() is threading.main_thread()
        previous = signal.signal(signal.SIGURG, self._raise) if self._in_main else None
        try:
            self.in_function = True
            yield
        finally:
            self.in_function = False
            if self._in_main:
                signal.signal(signal.SIGURG, previous or signal.SIG_DFL)

    def _raise(self, *_: object) -> None:
        if self.in_function:
            raise KeyboardInterrupt

    def insist(self, blocked: bool) -> None:
        """Interrupt the function, and if it is `blocked` the next time, abort its operations."""
        if not self.has_interrupted:
            self.has_interrupted = True
            if self._in_main:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        elif (
            blocked and not self.has_aborted
        ):  # it waits in a collective, and can't notice a signal
            self.has_aborted = True
            process_group.abort_operations()
