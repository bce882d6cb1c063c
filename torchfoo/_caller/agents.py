"""An attempt's agents: starting them side by side, hearing from them, and letting them go."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torchfoo._caller import connection
from torchfoo._caller.connection import AgentConnection, Gone
from torchfoo._caller.hosts import Host
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._errors import LaunchError
from torchfoo._options import Options
from torchfoo._protocol.channel import wait
from torchfoo._protocol.messages import Hello, Refused


class Agents:
    def __init__(self, options: Options, signals: Signals) -> None:
        self._options, self._signals = options, signals
        self.links: list[AgentConnection] = []

    @contextmanager
    def started(self, hosts: list[Host]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(connection.release, self.links, self._options.grace_period)
            if any(host.via != "local" for host in hosts):
                # From a thread, since the caller may sit at a prompt or a blocked stdout.
                done = threading.Event()
                heart = threading.Thread(target=self._beat, args=(done,), daemon=True)
                heart.start()
                stack.callback(heart.join)
                stack.callback(done.set)
            for host in hosts:
                self.links.append(connection.acquire(host, self._options))
            yield

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(connection.SILENCE / 10):
            for link in self.links:
                link.beat()

    def poll(self, timeout: float) -> Iterator[tuple[int, Any]]:
        """What has come within `timeout`, by host: messages, or `Gone`."""
        readers = [fd for link in self.links for fd in link.readers()]
        ready = wait(
            readers, [x.channel.write_fd for x in self.links if x.channel.writing], timeout
        )
        for index, link in enumerate(self.links):
            if not link.broken:
                link.channel.flush()
                try:
                    messages = link.read(ready)
                except Gone as gone:
                    messages = [gone.with_traceback(None)]
                yield from ((index, message) for message in messages)

    def send(self, message: object) -> None:
        for link in self.links:
            link.channel.send(message)

    def greet(self) -> list[Hello]:
        while not all(link.hello for link in self.links):
            for index, message in self._poll_early():
                link = self.links[index]
                if link.reused and (isinstance(message, Gone) or getattr(message, "stale", False)):
                    link.close(patience=5)
                    self.links[index] = connection.acquire(link.host, self._options, fresh=True)
                    continue
                self._check(link, message)
                if isinstance(message, Hello):
                    link.hello = message
                    _check_torch(link.host, message.torch)
        return [link.hello for link in self.links if link.hello]

    def ask_first(self, request: object, answer: type) -> Any:
        self.links[0].channel.send(request)
        while True:
            for index, message in self._poll_early():
                self._check(self.links[index], message)
                if isinstance(message, answer):
                    return message

    def _poll_early(self) -> list[tuple[int, Any]]:
        if self._signals.raised or self._signals.terminated:
            raise Interrupted
        return list(self.poll(0.1))

    @staticmethod
    def _check(link: AgentConnection, message: object) -> None:
        if isinstance(message, Gone):
            raise LaunchError(f"can't start an agent on {link.host.name}: {message}")
        if isinstance(message, Refused):
            raise refusal(link, message)


def refusal(link: AgentConnection, message: Refused) -> LaunchError:
    return LaunchError(f"can't start the ranks on {link.host.name}: {message.reason}")


def _check_torch(host: Host, version: str) -> None:
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise LaunchError(
            f"{host.name} has torch {version}, and the caller {torch.__version__}. They must "
            "match; choose the interpreter with `python`"
        )
