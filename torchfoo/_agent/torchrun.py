"""This module has a real torchrun start the ranks, for `launcher="torchrun"`.

It is also the script that torchrun runs.
"""

import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time

from torchfoo._agent.ranks import RankProcess, RankProcesses, State
from torchfoo._protocol.channel import PACKETS, Channel
from torchfoo._protocol.messages import Exited, Refused
from torchfoo._rank.main import main as rank_main

_SOCKET = "agent"  # relative, since the length of a socket's path is limited
_REPORT_TIME = 20.0
_FAILURE = re.compile(r"local_rank: (\d+)\)\s+exitcode\s*: (-?\d+)")


class TorchrunProcesses(RankProcesses):
    """These ranks are started by torchrun, then connect to the agent and act like any others."""

    def start(self, fork: bool) -> None:
        """Start torchrun, and listen for the ranks to connect. `fork` is ignored."""
        ranks = self.start_message.ranks
        self._folder = tempfile.mkdtemp(prefix="torchfoo-")  # only this user can enter
        os.chdir(self._folder)
        self._rank_socket = socket.socket(socket.AF_UNIX, PACKETS)
        self._rank_socket.bind(_SOCKET)
        self._rank_socket.listen(len(ranks))
        options = self.start_message.torchrun or []
        command = [sys.executable, "-m", "torch.distributed.run", *options]
        command += [f"--nproc-per-node={len(ranks)}", "--log-dir=logs", "--run-path", __file__]
        env = {**os.environ, **ranks[0].env, "PYTHONPATH": os.environ["PYTHONPATH"]}
        env |= {"PYTHONUNBUFFERED": "1", "TMPDIR": self._folder}
        with open("output", "wb") as output:
            self._torchrun = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        self._deadline = math.inf
        self._first_call: object = None  # for ranks that have yet to arrive

    @property
    def done(self) -> bool:
        """Return whether torchrun has exited and every rank has been reaped."""
        return self._torchrun.returncode is not None and not self.alive

    @property
    def has_deadline(self) -> bool:
        """Return whether torchrun or a rank is due to be killed."""
        return self._deadline < math.inf or self.stopping or super().has_deadline

    @property
    def _all_arrived(self) -> bool:
        return len(self.alive) + len(self.reaped) == len(self.start_message.ranks)

    @property
    def _one_died(self) -> bool:
        return any(rank.state is not State.IDLE for rank in self.reaped)

    def relay_step(self, command: object) -> None:
        """Send a step's command to the ranks, and keep it for those yet to connect."""
        if self._all_arrived:
            self._first_call = None
        else:
            self._first_call = command
        super().relay_step(command)

    def forward(self, number: int) -> None:
        """Signal the ranks that are in a call, but skip SIGTERM once a rank has died."""
        # torchrun reports the first death that it sees, and then stops the other ranks itself.
        if number != signal.SIGTERM or not self._one_died:
            super().forward(number)

    def readers(self) -> list[int]:
        """Return the descriptors to read, including the socket that new ranks connect to."""
        return [self._rank_socket.fileno(), *super().readers()]

    def handle_events(self, ready: set[int], child_ended: bool) -> None:
        """Accept a new rank, serve the connected ones, and kill or reap torchrun when due."""
        if self._rank_socket.fileno() in ready:
            self._admit()
        super().handle_events(ready, child_ended)
        if self._all_arrived and not self.alive:
            # torchrun waits for ever for ranks that exit at once. It is needed for exit codes only.
            wait_limit = _REPORT_TIME if self._one_died else 0
            self._deadline = min(self._deadline, time.monotonic() + wait_limit)
        if self._torchrun.returncode is None:
            if time.monotonic() >= self._deadline or (self.stopping and not self._all_arrived):
                os.kill(self._torchrun.pid, signal.SIGKILL)
            if self._torchrun.poll() is not None:
                self._after_torchrun()

    def _admit(self) -> None:
        sock, _ = self._rank_socket.accept()
        number, pid, torchruns = json.loads(sock.recv(1 << 16))
        setup = self.start_message.ranks[number]
        endpoint = {n: torchruns[n] for n in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")}
        setup = setup._replace(env=torchruns | setup.env | endpoint)
        fd = sock.detach()
        self.alive.append(RankProcess(setup, pid, Channel(fd, fd, local=True, relays=True)))
        self.attach(self.alive[-1])
        if self._first_call:
            self.alive[-1].channel.send(self._first_call)

    def _after_torchrun(self) -> None:
        for rank in list(self.alive):
            self.reap(rank, 0)
        with open("output", errors="replace") as file:
            output = file.read()
        for number, code in _FAILURE.findall(output):  # only a parent learns the exit codes
            self.caller.send(Exited(int(number), int(code)))
        if not self._all_arrived:
            self.caller.send(Refused(f"torchrun failed:\n{output[-4000:]}"))

    def exit_code(self, rank: RankProcess, child_ended: bool) -> int | None:
        """Return 0 once the rank's channel has closed. Only torchrun learns the real code."""
        return 0 if rank.channel.closed else None

    def clean_up(self) -> None:
        """Close the listening socket, and delete the temporary folder."""
        self._rank_socket.close()
        os.chdir("/")
        shutil.rmtree(self._folder)


if __name__ == "__main__":
    agent = socket.socket(socket.AF_UNIX, PACKETS)
    agent.connect(_SOCKET)
    variables = {n: v for n, v in os.environ.items() if n.startswith(("TORCHELASTIC_", "MASTER_"))}
    agent.sendall(json.dumps([int(os.environ["RANK"]), os.getpid(), variables]).encode())
    rank_main(0, agent)
