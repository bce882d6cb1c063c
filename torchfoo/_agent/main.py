"""The agent is a fresh process on each host, which starts and supervises the ranks there.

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
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from torchfoo._agent import control, store, warm
from torchfoo._agent.ranks import HOLD_TIME, RankProcesses
from torchfoo._agent.torchrun import TorchrunProcesses
from torchfoo._errors import LaunchError
from torchfoo._protocol import messages
from torchfoo._protocol.channel import Channel, Sealed, wait
from torchfoo._protocol.messages import GREETING, VERSION, Hello, Listen, Listening, Prepare, Reply
from torchfoo._system import cpu_cores, devices, network
from torchfoo._system.clock import Clock
from torchfoo._system.files import File
from torchfoo._system.private import cpython

_MAX_BUFFERED_BYTES = 1 << 20  # bytes of output beyond which the ranks wait for the caller
_REACH_TIMEOUT = 20
_PR_SET_CHILD_SUBREAPER = 36
_TERMINATION_SIGNALS = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT}


class Agent:
    """An agent carries out the caller's commands, for one set of ranks at a time.

    - It sends `Done` only when every process that the ranks started is gone.
    - If the caller's stream ends, or falls silent between hosts, it stops the ranks and exits.
    - If the caller reads slowly, it stops reading from the ranks, so its memory is bounded.
    """

    def __init__(self, caller: Channel, remote: bool) -> None:
        self.caller = caller
        self.remote = remote
        self.last_prepare = Prepare(None, {}, silence=60, idle=60)
        self.is_reserved = False  # from `Prepare` to `Done`
        self.gpus = devices.count_in_fork()
        self.warm: warm.WarmImports | None = None
        self._last_imports: messages.Imported | None = None
        self.listener: File | None = None
        self._store: File | None = None  # keeps the store's process alive
        self._controls: list[int] = []  # the pids of the forks that `control.py` has started
        self.ranks: RankProcesses | None = None
        self._clock = Clock()
        self._last_message_at = self._last_heartbeat_at = 0.0

    def serve(self) -> None:
        """Run the event loop until the caller's stream is closed and no rank is left."""
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (*_TERMINATION_SIGNALS, signal.SIGCHLD, *messages.USER_SIGNALS):
            signal.signal(number, lambda *_: None)
        while self.ranks or not self.caller.closed:
            ready = self._wait(signals)
            self.caller.flush()
            child_ended = False
            if signals in ready:
                caught = set(os.read(signals, 4096))
                child_ended = signal.SIGCHLD in caught
                self._on_signals(caught)
            if self.ranks:
                self.ranks.handle_events(ready, child_ended)
            if self.caller.read_fd in ready and not self.caller.closed:
                self._receive()
            if self.ranks and self.ranks.done:
                self._finish()
            if self.remote or not self.is_reserved:
                self._check_caller()

    def _wait(self, signals: int) -> set[int]:
        readers = [signals]
        writers = []
        if not self.caller.closed:
            readers.append(self.caller.read_fd)
        if self.caller.writing:
            writers.append(self.caller.write_fd)
        timeout: float | None = min(1, self.last_prepare.silence / 10)
        if self.ranks:
            if self.caller.backlog < _MAX_BUFFERED_BYTES:
                readers += self.ranks.readers()
            writers += self.ranks.writers()
            if self.caller.held:
                timeout = HOLD_TIME
            elif self.ranks.has_deadline:
                timeout = 0.1
            elif not self.remote:
                timeout = None
        return wait(readers, writers, timeout)

    def _send_heartbeat(self) -> None:
        now = self._clock.now()
        if (
            self.is_reserved
            and self.remote
            and now - self._last_heartbeat_at > self.last_prepare.silence / 10
        ):
            if not self.caller.writing:  # heartbeats mustn't pile up unread
                self.caller.send(messages.Heartbeat())
            self._last_heartbeat_at = now

    def _check_caller(self) -> None:
        self._send_heartbeat()
        now = self._clock.now()
        wait_limit = self.last_prepare.silence if self.is_reserved else self.last_prepare.idle
        if now - self._last_message_at > wait_limit:
            self._disconnect()

    def _on_signals(self, caught: set[int]) -> None:
        if signal.SIGCHLD in caught:
            self._controls = [pid for pid in self._controls if not os.waitpid(pid, os.WNOHANG)[0]]
        for number in messages.USER_SIGNALS:
            if self.ranks and number in caught:
                self.ranks.forward(number)
        if self.ranks and caught & _TERMINATION_SIGNALS:
            self.caller.send(messages.Terminated())
            self.ranks.stop(signal.SIGTERM)
        elif caught & _TERMINATION_SIGNALS:
            self._disconnect()

    def _disconnect(self) -> None:
        self.caller.close()
        if self.ranks:
            self.ranks.stop(signal.SIGTERM)

    def _receive(self) -> None:
        try:
            received = self.caller.receive()
        except EOFError:
            return self._disconnect()
        for message in received:
            try:
                self._dispatch(message)
            except (LaunchError, OSError) as error:
                self.caller.send(messages.Refused(str(error)))
        if self.is_reserved:  # heartbeats must not keep an idle agent alive
            self._last_message_at = self._clock.now()

    def _dispatch(self, message: Any) -> None:
        match message:
            # A small Submit or Resume comes `Sealed`: still pickled, to be passed on as it is.
            case Sealed() | messages.Submit() | messages.Resume() if self.ranks:
                self.ranks.relay_step(message)
            case Prepare():
                self.last_prepare = message
                self.is_reserved = True
                self.caller.send(self._prepare(message.preload))
            case Listen():
                address, port, listener, _ = network.open_rendezvous_point(*message)
                if listener:
                    self.listener = File(listener.detach())
                else:
                    self.listener = None
                self.caller.send(Listening(address, port))
            case messages.Start():
                self._start(message)
            case messages.Drop() | messages.EnvironmentUpdate() | messages.ResetGroup() if (
                self.ranks
            ):
                self.ranks.send(message)
            case messages.Pause() | messages.Fetch() | messages.Forget() if self.ranks:
                self.ranks.send(message)
            case messages.RunControl():
                self._controls.append(control.start(message))
            case messages.Items() if self.ranks:
                self.ranks.add_items(message)
            case messages.Interrupt() if self.ranks:
                self.ranks.interrupt(message.stacks)
            case messages.Abort() if self.ranks:
                self.ranks.abort()
            case messages.Describe() if self.ranks:
                self.ranks.describe()
            case Reply() if self.ranks:
                self.ranks.reply(message)
            case messages.Forward() if self.ranks:
                self.ranks.forward(message.signal)
            case messages.Close() if self.ranks:
                self.ranks.close()
            case messages.Stop() if self.ranks:
                self.ranks.stop(*message)
            case messages.Stop() if self.is_reserved:  # the agent has refused to start the ranks
                self._finish()

    def _prepare(self, preload: tuple[str, ...] | None) -> Hello:
        env = self._next_environment()
        stale = bool(self.warm and self.warm.is_stale(env))
        warning = None
        if self.warm and self._last_imports and not (stale or self.warm.cuda_started_by):
            self.warm.learn(self._last_imports, env, self._send_heartbeat)
        self._last_imports = None
        if preload is not None and not self.warm:
            try:
                self.warm = warm.WarmImports(preload)
            except Exception:
                raise LaunchError(
                    f"a preload module failed to import:\n{traceback.format_exc(-3)}"
                ) from None
        if self.warm and self.warm.cuda_started_by:
            warning = (
                f"importing {self.warm.cuda_started_by!r} initialised the CUDA driver, which "
                "forked ranks couldn't use, so they are spawned instead; take it out of `preload`"
            )
        client = next(iter(os.environ.get("SSH_CONNECTION", "").split()), None)
        cores = cpu_cores.usable_cores()
        return Hello(self.gpus, cores, str(torch.__version__), client, warning, stale)

    def _next_environment(self) -> dict[str, str | None]:
        """Return how the next ranks' environment differs from ours, except what torchfoo sets."""
        unset = {} if self.remote else dict.fromkeys(os.environ)
        ours = "OMP_NUM_THREADS", "PYTHONOPTIMIZE", "PYTHONPATH", "PYTHONUNBUFFERED"
        return {n: v for n, v in {**unset, **self.last_prepare.env}.items() if n not in ours}

    def _start(self, start: messages.Start) -> None:
        kind = RankProcesses if start.torchrun is None else TorchrunProcesses
        first = start.ranks[0]
        _check_open_files(len(start.ranks), first.world_size)
        if first.rank > 0:
            _check_reachable(first.env["MASTER_ADDR"], int(first.env["MASTER_PORT"]))
        if self.warm:
            for setup in start.ranks:
                setup.env.update(self.warm.written)
        if self.listener and first.is_store_served:
            address = first.env["MASTER_ADDR"]
            port = int(first.env["MASTER_PORT"])
            self._store = store.serve(self.listener, address, port)
            self.listener = None
        self.ranks = kind(start, self.caller, self.listener)
        if start.forks_script:
            cpython.prepare_exit_hooks_for_forks()
        self.ranks.start(
            fork=start.forks_script or bool(self.warm and not self.warm.cuda_started_by)
        )

    def _finish(self) -> None:
        self._store = None
        while self._controls:
            os.kill(self._controls[-1], signal.SIGKILL)
            os.waitpid(self._controls.pop(), 0)
        _kill_orphans()
        cpython.stop_resource_tracker()
        if self.ranks:
            self.ranks.clean_up()
            self._last_imports = self.ranks.imported
        self.ranks = None
        self.listener = None
        self.is_reserved = False
        self._last_message_at = self._clock.now()
        self.caller.send(messages.Done())


def _check_open_files(ranks: int, world_size: int) -> None:
    """Raise `LaunchError` if the limit on open files is too low for these ranks.

    A store that runs out of descriptors drops connections, and the ranks would wait for ever.
    """
    # Both counts are measured. Rank 0's allows for a few files that are open briefly as ranks join.
    in_agent = 16 + 9 * ranks
    in_rank_zero = 45 + 2 * world_size
    needed = max(in_agent, in_rank_zero)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < needed:
        raise LaunchError(f"the ranks need {needed} open files, but `ulimit -n` is only {limit}")


def _check_reachable(address: str, port: int) -> None:
    """Raise `LaunchError` if the first host can't be reached.

    torch would keep retrying until its timeout.
    """
    try:
        socket.create_connection((address, port), _REACH_TIMEOUT).close()
    except OSError as error:
        raise LaunchError(
            f"can't reach the first host at {address}, port {port} ({error}); set master_addr to "
            "an address that every host reaches, and master_port to an open port"
        ) from None


def _kill_orphans() -> None:
    """End the ranks' descendants that left their process groups. Linux reparents them to us."""
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    tracker = cpython.resource_tracker_pid()
    with suppress(OSError):
        while orphans := set(map(int, children.read_text().split())) - {tracker}:
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def main(remote: bool) -> None:
    """Set up this process as an agent, serve the caller over stdin and stdout, and exit."""
    gc.freeze()
    read_fd = os.dup(0)
    write_fd = os.dup(1) if remote else read_fd
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with suppress(ValueError, OSError):  # each rank takes several descriptors
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.write(write_fd, b"\n" + GREETING + VERSION.encode() + b"\n")
    try:
        Agent(Channel(read_fd, write_fd, local=not remote, relays=True), remote).serve()
    except BaseException:  # an ordinary exit would wait for the ranks; this one ends them
        traceback.print_exc()
        os._exit(1)
    cpython.run_finalizers()
    os._exit(0)  # tearing torch down would keep the caller waiting
