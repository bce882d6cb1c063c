"""A crew whose ranks a real torchrun starts. Run as a script, this is what it starts."""

import math
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time

from torchfoo._agent.ranks import RankProcess, RankProcesses
from torchfoo._protocol.channel import Channel
from torchfoo._protocol.messages import Exited, Refused
from torchfoo._rank import main

_SOCKET = "agent"  # relative, since the length of a socket's path is limited
_REPORT_TIME = 5.0
_ARRIVAL = struct.Struct("!II")  # rank and process id
_FAILURE = re.compile(r"local_rank: (\d+)\)\s+exitcode\s*: (-?\d+)")


class TorchrunProcesses(RankProcesses):
    def start(self, fork: bool) -> None:
        self._folder = tempfile.mkdtemp(prefix="torchfoo-")  # only this user can enter
        os.chdir(self._folder)
        self._door = socket.socket(socket.AF_UNIX)
        self._door.bind(_SOCKET)
        self._door.listen(len(self.job.ranks))
        command = [sys.executable, "-m", "torch.distributed.run", *(self.job.torchrun or ())]
        command += [f"--nproc-per-node={len(self.job.ranks)}", "--log-dir=logs"]
        command += ["--run-path", __file__]
        env = {**os.environ, **self.job.env, "PYTHONPATH": os.environ["PYTHONPATH"]}
        env |= {"PYTHONUNBUFFERED": "1", "TMPDIR": self._folder}
        with open("output", "wb") as output:
            self._torchrun = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        self._ended, self._deadline = False, math.inf

    @property
    def done(self) -> bool:
        return self._ended and not self.members

    @property
    def _one_died(self) -> bool:
        return not all(member.finished for member in self.reaped)

    def forward(self, number: int) -> None:
        # torchrun reports the first death that it sees, and then stops the other ranks itself.
        if number != signal.SIGTERM or not self._one_died:
            super().forward(number)

    def readers(self) -> list[int]:
        return [self._door.fileno(), *super().readers()]

    def step(self, ready: set[int], child_ended: bool) -> None:
        if self._door.fileno() in ready:
            connection, _ = self._door.accept()
            rank, pid = _ARRIVAL.unpack(connection.recv(_ARRIVAL.size, socket.MSG_WAITALL))
            self.members[rank] = RankProcess(
                rank, pid, Channel(fd := connection.detach(), fd, local=True)
            )
            self.assign(self.members[rank])
        arrived = len(self.members) + len(self.reaped) == len(self.job.ranks)
        super().step(ready, child_ended)
        if arrived and not self.members:
            # torchrun waits for ever for ranks that exit at once. It is needed for exit codes only.
            patience = _REPORT_TIME if self._one_died else 0
            self._deadline = min(self._deadline, time.monotonic() + patience)
        if time.monotonic() >= self._deadline or (self.stopping and not arrived):
            self._torchrun.kill()
        if not self._ended and self._torchrun.poll() is not None:
            self._ended = True
            for member in list(self.members.values()):
                self.reap(member, 0)
            with open("output", errors="replace") as file:
                output = file.read()
            for rank, code in _FAILURE.findall(output):  # only a parent learns the exit codes
                self.caller.send(Exited(int(rank), int(code)))
            if not arrived:
                self.caller.send(Refused(f"torchrun failed:\n{output[-4000:]}"))

    def exit_code(self, member: RankProcess, child_ended: bool) -> int | None:
        return 0 if member.channel.closed else None

    def close(self) -> None:
        super().close()
        self._door.close()
        os.chdir("/")
        shutil.rmtree(self._folder)


if __name__ == "__main__":
    agent = socket.socket(socket.AF_UNIX)
    agent.connect(_SOCKET)
    agent.sendall(_ARRIVAL.pack(int(os.environ["RANK"]), os.getpid()))
    main.main(0, agent)
