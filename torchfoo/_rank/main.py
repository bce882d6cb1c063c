"""A rank's process sets itself up, runs each call that comes, and exits when told to."""

import gc
import os
import signal
import socket
import traceback
from typing import NoReturn

from torchfoo._payload import kept
from torchfoo._payload.mirror.unpacker import CallUnpacker
from torchfoo._protocol import messages
from torchfoo._rank import patches, process
from torchfoo._rank.calls import CallRunner, WatchThread
from torchfoo._rank.exiting import Exiting
from torchfoo._rank.process import Rank, RankConnection


def main(_index: int, sock: socket.socket) -> NoReturn:
    """Run a rank that talks to its agent over the socket `sock`.

    torch.multiprocessing gives the index, which is always 0, as each rank is started alone.
    """
    try:
        _serve(sock)
    except BaseException:  # torch would hide it in a temporary file, and leave that behind
        traceback.print_exc()
    os._exit(1)


def _serve(sock: socket.socket) -> NoReturn:
    process.tie_to_parent()
    connection = RankConnection(sock)
    attach: messages.Attach = connection.next_command()
    process.redirect(attach, connection)
    setup = attach.setup
    process.take_environment(setup)
    rank = Rank(setup, connection, CallUnpacker(setup.rank, connection.send_in_order))
    patches.apply(patches.AT_START, rank)
    runner = CallRunner(rank, attach, WatchThread(rank, attach.commands))
    exiting = Exiting(rank)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # only the user's function is interrupted
    while True:
        # A rank reports first, and keeps its group until `Exit`. If the group went first, a peer
        # would fail with "connection closed" ahead of the real cause.
        command = connection.next_command()
        match command:
            case messages.Submit() | messages.Resume():
                connection.send(runner.run(command))
            case messages.Fetch():
                fetched = runner.fetch(command)
                if fetched:
                    connection.send(fetched)
                del fetched
            case messages.Forget():
                runner.states.forget(command.number)
            case messages.Drop():
                kept.forget(command.number)
                if not isinstance(connection.peek(0.02), messages.Drop):  # collect after the last
                    gc.collect()  # models and optimizers are often in cycles
            case messages.EnvironmentUpdate():
                process.update_environment(command)
            case messages.ResetGroup():
                runner.reset_group()
            case messages.Interrupt() | messages.Pause() | messages.Items():
                pass  # these are for a step that is over
            case messages.Exit():
                runner.states.forget_all()
                exiting.run(command.after_failure)
        del command  # and with it the arguments' file
