"""The agent: a fresh process on each host, which starts the ranks there and outlives them.

It talks to the caller over its stdin and stdout. When that stream ends, so do the ranks. It has
one thread and runs no tensor operation, so it is safe to fork.
"""

import ctypes
import gc
import os
import resource
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from torchfoo._agent import warm
from torchfoo._agent.ranks import RankProcesses
from torchfoo._agent.torchrun import TorchrunProcesses
from torchfoo._cluster import cpu_cores, devices, network
from torchfoo._errors import LaunchError
from torchfoo._private import cpython
from torchfoo._protocol.channel import Channel, wait
from torchfoo._protocol.messages import (
    GREETING,
    VERSION,
    Done,
    File,
    Forward,
    Heartbeat,
    Hello,
    Job,
    Listen,
    Listening,
    Prepare,
    Refused,
    Release,
    Reply,
    Stop,
    Terminated,
)

_BACKLOG = 1 << 20  # bytes of output beyond which the ranks wait for the caller
_REACH_TIMEOUT = 20
_PR_SET_CHILD_SUBREAPER = 36
_ENDING = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT}


class Agent:
    def __init__(self, caller: Channel, remote: bool) -> None:
        self.caller, self.remote = caller, remote
        self.terms = Prepare(None, silence=60, idle=60)
        self.engaged = False  # in an attempt, from `Prepare` to `Done`
        self.gpus = devices.count_in_fork()
        self.warmth: warm.WarmImports | None = None
        self.listener: socket.socket | None = None
        self.crew: RankProcesses | None = None

    def serve(self) -> None:
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (*_ENDING, signal.SIGCHLD, signal.SIGUSR1):
            signal.signal(number, lambda *_: None)
        heard = beaten = time.monotonic()
        while self.crew or not self.caller.closed:
            readers = [signals, *[self.caller.read_fd] * (not self.caller.closed)]
            writers = [self.caller.write_fd] * self.caller.writing
            if self.crew:
                readers += self.crew.readers() if self.caller.backlog < _BACKLOG else []
                writers += self.crew.writers()
            ready = wait(readers, writers, 0.1 if self.crew else 1)
            self.caller.flush()
            caught = set(os.read(signals, 4096)) if signals in ready else set()
            self._on_signals(caught)
            if self.crew:
                self.crew.step(ready, signal.SIGCHLD in caught)
            if self.caller.read_fd in ready and not self.caller.closed:
                self._hear()
                heard = time.monotonic()
            if self.crew and self.crew.done and not self.caller.writing:
                self._finish(self.crew)
                heard = time.monotonic()
            now = time.monotonic()
            if self.engaged and self.remote and now - beaten > self.terms.silence / 10:
                self.caller.send(Heartbeat())
                beaten = now
            patience = self.terms.silence if self.engaged else self.terms.idle
            if now - heard > patience and (self.remote or not self.engaged):
                self._hang_up()

    def _on_signals(self, caught: set[int]) -> None:
        if self.crew and signal.SIGUSR1 in caught:
            self.crew.forward(signal.SIGUSR1)
        if self.crew and caught & _ENDING:
            self.caller.send(Terminated())
            self.crew.stop(signal.SIGTERM)
        elif caught & _ENDING:
            self._hang_up()

    def _hang_up(self) -> None:
        self.caller.close()
        if self.crew:
            self.crew.stop(signal.SIGTERM)

    def _hear(self) -> None:
        try:
            messages = self.caller.receive()
        except EOFError:
            return self._hang_up()
        for message in messages:
            try:
                self._obey(message)
            except (LaunchError, OSError) as error:
                self.caller.send(Refused(str(error)))

    def _obey(self, message: Any) -> None:
        match message:
            case Prepare():
                self.terms, self.engaged = message, True
                self.caller.send(self._prepare(message.preload))
            case Listen():
                self.caller.send(self._listen(*message))
            case Job():
                self._start(message)
            case Reply() if self.crew:
                self.crew.reply(message)
            case Release() if self.crew:
                self.crew.release()
            case Stop() if self.crew:
                self.crew.stop(*message)
            case Forward() if self.crew:
                self.crew.forward(message.signal)

    def _prepare(self, preload: tuple[str, ...] | None) -> Hello:
        stale, warning = bool(self.warmth and self.warmth.is_stale()), None
        if preload is not None and not self.warmth:
            try:
                self.warmth = warm.WarmImports(preload)
            except Exception:
                raise LaunchError(
                    f"a preload module failed to import:\n{traceback.format_exc(-3)}"
                ) from None
        if self.warmth and self.warmth.spoiled_by:
            warning = (
                f"importing {self.warmth.spoiled_by!r} initialised the CUDA driver, which forked "
                "ranks couldn't use, so they are spawned instead; take it out of `preload`"
            )
        client = next(iter(os.environ.get("SSH_CONNECTION", "").split()), None)
        cores = cpu_cores.usable_cores()
        return Hello(self.gpus, cores, str(torch.__version__), client, warning, stale)

    def _listen(self, address: str | None, port: int, one_host: bool, insist: bool) -> Listening:
        if not one_host:
            address = address or network.own_address()
        elif not address or not (insist or network.can_listen_on(address)):
            address = network.LOOPBACK
        self.listener = network.listen(address if one_host else "", port)
        return Listening(address, self.listener.getsockname()[1])

    def _start(self, job: Job) -> None:
        listener = File(self.listener.fileno(), self.listener) if self.listener else None
        self.crew = (RankProcesses if job.torchrun is None else TorchrunProcesses)(
            job, self.caller, listener
        )
        if job.ranks.start > 0:
            _reach(job.env["MASTER_ADDR"], int(job.env["MASTER_PORT"]))
        self.crew.start(fork=bool(self.warmth and not self.warmth.spoiled_by))

    def _finish(self, crew: RankProcesses) -> None:
        _kill_orphans()
        cpython.stop_resource_tracker()
        crew.close()
        if self.listener:
            self.listener.close()
        self.crew, self.listener, self.engaged = None, None, False
        self.caller.send(Done())


def _reach(address: str, port: int) -> None:
    """torch would go on trying for as long as the timeout."""
    try:
        socket.create_connection((address, port), _REACH_TIMEOUT).close()
    except OSError as error:
        raise LaunchError(
            f"can't reach the first host at {address}, port {port} ({error}); set master_addr to "
            "an address that every host reaches, and master_port to an open port"
        ) from None


def _kill_orphans() -> None:
    """End the ranks' descendants that left their process groups. On Linux they become ours."""
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    tracker = cpython.resource_tracker_pid()
    with suppress(OSError):
        while orphans := set(map(int, children.read_text().split())) - {tracker}:
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def main(remote: bool) -> None:
    gc.freeze()
    read_fd = os.dup(0)
    write_fd = os.dup(1) if remote else read_fd
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with suppress(ValueError, OSError):  # each rank takes several descriptors
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.write(write_fd, b"\n" + GREETING + VERSION.encode() + b"\n")
    try:
        Agent(Channel(read_fd, write_fd, local=not remote), remote).serve()
    except BaseException:  # an ordinary exit would wait for the ranks; this one ends them
        traceback.print_exc()
        os._exit(1)
    cpython.run_finalizers()
    os._exit(0)  # tearing torch down would keep the caller waiting


if __name__ == "__main__":
    main(remote=sys.argv[1] == "remote")
