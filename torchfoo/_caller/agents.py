"""The agents of all hosts: starting them side by side, hearing from them, and letting them go."""

from collections.abc import Iterator
from typing import Any

import torch

from torchfoo._caller import pool
from torchfoo._caller.connection import AgentConnection, Gone, State
from torchfoo._caller.hosts import Host
from torchfoo._caller.signals import Interrupted, Signals
from torchfoo._cluster import gpu_claims
from torchfoo._errors import LaunchError
from torchfoo._options import Options
from torchfoo._protocol.channel import wait
from torchfoo._protocol.handshake import Hello
from torchfoo._protocol.messages import Refused


class Agents:
    """One connection for each host, in the hosts' order.

    - A warm agent that has died or is out of date is replaced, without a word.
    - Until the ranks are started, an agent's failure is a `LaunchError`, and a signal is
      `Interrupted`. From then on `poll` reports a lost agent once, as `Gone`.
    """

    def __init__(self, options: Options, signals: Signals) -> None:
        self._options, self._signals = options, signals
        self.connections: list[AgentConnection] = []

    def start(self, hosts: list[Host]) -> None:
        for host in hosts:
            self.connections.append(pool.acquire(host, self._options))

    def close(self) -> None:
        connections, self.connections = self.connections, []
        gpu_claims.release(self)
        pool.release(connections, self._options.grace_period)

    @property
    def all_done(self) -> bool:
        return all(each.state in (State.DONE, State.GONE) for each in self.connections)

    def send(self, message: object) -> None:
        for connection in self.connections:
            connection.channel.send(message)

    def send_to(self, host: int, message: object) -> None:
        self.connections[host].channel.send(message)

    def poll(self, timeout: float) -> Iterator[tuple[int, Any]]:
        """What has come within `timeout`, with its host's index: messages, or `Gone`."""
        readers = [fd for each in self.connections for fd in each.readers()]
        writers = [each.channel.write_fd for each in self.connections if each.channel.writing]
        ready = wait(readers, writers, timeout)
        for index, connection in enumerate(self.connections):
            for message in connection.exchange(ready):
                yield index, message

    def greet(self) -> list[Hello]:
        hellos: dict[int, Hello] = {}
        while len(hellos) < len(self.connections):
            for index, message in self._poll_early():
                connection = self.connections[index]
                unfit = isinstance(message, Gone) or (isinstance(message, Hello) and message.stale)
                if unfit and connection.reused:
                    connection.close(patience=5)
                    self.connections[index] = pool.acquire(
                        connection.host, self._options, fresh=True
                    )
                    continue
                _raise_if_failed(connection, message)
                if isinstance(message, Hello):
                    _check_torch(connection.host, message.torch)
                    hellos[index] = message
        return [hello for _, hello in sorted(hellos.items())]

    def ask_first(self, request: object, answer: type) -> Any:
        self.send_to(0, request)
        while True:
            for index, message in self._poll_early():
                _raise_if_failed(self.connections[index], message)
                if isinstance(message, answer):
                    return message

    def _poll_early(self) -> list[tuple[int, Any]]:
        if self._signals.interrupt or self._signals.terminated:
            raise Interrupted
        return list(self.poll(0.1))


def _raise_if_failed(connection: AgentConnection, message: object) -> None:
    if isinstance(message, Gone):
        raise LaunchError(f"can't start an agent on {connection.host.name}: {message.reason}")
    if isinstance(message, Refused):
        raise refusal(connection, message)


def refusal(connection: AgentConnection, message: Refused) -> LaunchError:
    return LaunchError(f"can't start the ranks on {connection.host.name}: {message.reason}")


def _check_torch(host: Host, version: str) -> None:
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise LaunchError(
            f"{host.name} has torch {version}, and the caller {torch.__version__}. They must "
            "match; choose the interpreter with `python`"
        )
