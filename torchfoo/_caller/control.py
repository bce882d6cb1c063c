"""This module starts a control process and waits for its answer. See `_agent/control.py`."""

import os
import pickle
import subprocess
import sys
from typing import IO

from torchfoo._caller.connection import AgentConnection
from torchfoo._errors import LaunchError, debug
from torchfoo._payload.pickling import payloads, scripts
from torchfoo._protocol.channel import wait
from torchfoo._protocol.messages import PackedCall, Payload, RunControl
from torchfoo._system import environment
from torchfoo._system.files import File


def ask(agents: list[AgentConnection], requests: list[PackedCall]) -> bytes:
    """Have a new control process answer the import requests in turn, and return its last answer."""
    debug("starting a control process, since the ranks' modules differ from the caller's")
    variables, path = environment.unpatched(), scripts.search_path(whole=True)
    agent = next((each for each in agents if each.host.is_local and each.host.same_python), None)
    if agent is None:
        return _ask_new_interpreter(
            RunControl(list(map(_without_files, requests)), variables, path)
        )
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as pipe:
        agent.channel.send(RunControl(requests, variables, path, File(write_end)))
        while agent.channel.writing:
            wait([], [agent.channel.write_fd], None)
            agent.channel.flush()
        return _read_answer(pipe)


def _ask_new_interpreter(message: RunControl) -> bytes:
    command = [sys.executable, "-m", "torchfoo._agent.control"]
    env = message.env | {"PYTHONPATH": os.pathsep.join(message.path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as child:
        assert child.stdin and child.stdout
        try:
            pickle.dump(message, child.stdin)
            child.stdin.flush()
            return _read_answer(child.stdout)
        finally:
            child.kill()


def _without_files(request: PackedCall) -> PackedCall:
    return request._replace(
        other_values=[Payload(payloads.to_bytes(p)) for p in request.other_values]
    )


def _read_answer(pipe: IO[bytes]) -> bytes:
    answer = pipe.read(int.from_bytes(pipe.read(8), "big"))
    if not answer:
        raise LaunchError(
            "torchfoo imports your modules once more, outside the ranks, to tell which of their "
            "values depend on the rank. That process has died or exited in one of the imports."
        )
    return answer
