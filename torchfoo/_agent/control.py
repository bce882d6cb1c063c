"""The control process imports the user's modules in the caller's environment, and then ends.

Its values show what a fresh import reproduces; see `_payload/mirror`. It is a fork of the agent on
the caller's host, which has imported torch already. If there is no such agent, the caller runs this
file, with a pickled `RunControl` on stdin.
"""

import os
import pickle
import signal
import sys
from typing import NoReturn

from torchfoo._payload.mirror.unpacker import CallUnpacker
from torchfoo._protocol.messages import EnvironmentUpdate, RunControl
from torchfoo._rank import process
from torchfoo._system import devices
from torchfoo._system.files import File


def start(message: RunControl) -> int:
    """Fork the control process, and return its id."""
    pid = os.fork()
    if not pid:
        _run(message)
    return pid


def _run(message: RunControl) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):  # the user has seen what these imports print
            os.dup2(nowhere, stream)
        variables = {**dict.fromkeys(os.environ), **message.env}
        process.update_environment(EnvironmentUpdate(variables, message.path, None))
        unpacker = CallUnpacker(0, send=lambda message: None)
        for request in message.requests:
            unpacker.prepare(request, imports_first=False)
            answer = unpacker.compare(request, devices.CPU, may_raise=False)
        # The length comes first, since a process that an import has forked keeps the pipe open.
        assert message.answer
        message.answer.append(len(answer).to_bytes(8, "big") + answer)
    finally:
        os._exit(0)


if __name__ == "__main__":
    _run(pickle.load(sys.stdin.buffer)._replace(answer=File(os.dup(1))))
