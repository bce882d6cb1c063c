"""One rank's life: settle in, run each call that comes, and exit when told to."""

import os
import signal
import socket
import traceback
from typing import NoReturn

from torchfoo._protocol.messages import Attach, Exit, Submit
from torchfoo._rank import patches, process
from torchfoo._rank.calls import CallRunner
from torchfoo._rank.connection import RankConnection
from torchfoo._rank.exiting import Exiting
from torchfoo._rank.watch import WatchThread


def main(_: int, line: socket.socket) -> NoReturn:
    try:
        _serve(line)
    except BaseException:  # torch would hide it in a temporary file, and leave that behind
        traceback.print_exc()
    os._exit(1)


def _serve(line: socket.socket) -> NoReturn:
    process.tie_to_parent()
    connection = RankConnection(line)
    attach: Attach = connection.next_command()
    process.redirect(attach, connection)
    process.take_environment(attach.setup)
    patches.apply(connection, attach.setup)
    watch = WatchThread(attach.setup, connection)
    runner = CallRunner(attach, connection, watch)
    exiting = Exiting(attach.setup, connection)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it is for the user's function alone
    while True:
        # A rank reports first, and keeps its group until `Exit`. If the group went first, a peer
        # would fail with "connection closed" ahead of the real cause.
        match connection.next_command():
            case Submit() as submit:
                connection.send(runner.run(submit))
                del submit  # and with it the arguments' file
            case Exit(after_failure):
                exiting.run(after_failure)
