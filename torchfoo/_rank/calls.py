"""Running a call in a rank. This is the one file from which the user's function is called."""

import os
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchfoo._cluster import network
from torchfoo._errors import is_ours
from torchfoo._group import process_group
from torchfoo._group.helpers import current_device
from torchfoo._group.process_group import START_TIME
from torchfoo._packing import random_state
from torchfoo._packing.calls import Call, CallOpener
from torchfoo._private import pytest_hooks
from torchfoo._protocol.messages import Attach, Outcome, Quit, Raised, Returned, Running, Submit
from torchfoo._protocol.requests import Compare
from torchfoo._rank import process
from torchfoo._rank.connection import RankConnection
from torchfoo._rank.watch import WatchThread


class CallRunner:
    """Turns each `Submit` into exactly one `Outcome`, whatever the user's code raises."""

    def __init__(self, attach: Attach, connection: RankConnection, watch: WatchThread) -> None:
        self._setup, self._connection, self._watch = attach.setup, connection, watch
        self._rank = attach.setup.rank
        self._opener = CallOpener(self._rank, connection.send_record)
        self._listener = None
        if attach.listener:
            self._listener = socket.socket(fileno=os.dup(attach.listener.fd))
        self._on_sigint: Any = signal.default_int_handler

    def run(self, submit: Submit) -> Outcome:
        stage = "start"
        try:
            self._watch.begin()
            call = self._open(submit)
            stage = "call"
            value = self._interruptible(call.func, *call.args, **call.kwargs)
            stage = "result"
            return self._returned(value, submit)
        except BaseException as error:
            return self._failed(error, stage)
        finally:
            process.flush()

    def _open(self, submit: Submit) -> Call:
        self._opener.prepare(submit.call, imports_first=self._setup.backend not in ("gloo", "nccl"))
        joined = self._join_group()
        try:
            call = self._opener.open(submit.call, current_device())
        finally:
            if joined:  # or one rank's slow imports would count against another's `timeout`
                process_group.await_all(joined)
        pytest_hooks.set_pytest_explainer(self._explain)
        return call

    def _join_group(self) -> process_group.GroupInfo | None:
        setup = self._setup
        if setup.world_size == 1 and not setup.force:
            return None
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        meeting = network.MeetingPoint(address, port, self._listener)
        place = setup.rank, setup.world_size, setup.local_rank
        with process.without_chatter():
            return process_group.join(
                *place, meeting, setup.backend, setup.torch_timeout, START_TIME
            )

    def _interruptible(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The agent sends SIGINT only after `Running`, and a late one is ignored."""
        try:
            signal.signal(signal.SIGINT, self._on_sigint)
            self._connection.send(Running(self._rank))
            return func(*args, **kwargs)
        finally:
            self._on_sigint = signal.signal(signal.SIGINT, signal.SIG_IGN) or signal.SIG_DFL

    def _returned(self, value: Any, submit: Submit) -> Returned:
        first = self._rank == 0
        parcel = self._opener.pack(value) if first or submit.gather else None
        random = random_state.capture() if first and submit.call.random else None
        return Returned(self._rank, self._watch.end(), parcel, random)

    def _failed(self, error: BaseException, stage: str) -> Quit | Raised:
        progress = self._watch.end()
        if isinstance(error, SystemExit) and stage == "call":
            code = error.code if isinstance(error.code, int | None) else str(error.code)
            return Quit(self._rank, progress, code)
        frames = error.__traceback__
        while frames and is_ours(frames.tb_frame):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        summary = "".join(traceback.format_exception_only(error)).strip()
        parcel = None
        with suppress(Exception):  # the caller then makes do with the text
            parcel = self._opener.pack(error)
        return Raised(self._rank, progress, stage, summary, text.rstrip(), parcel)

    def _explain(self, *operands: Any) -> str | None:
        with suppress(Exception):
            return self._connection.ask(Compare(self._opener.pack(operands)))
        return None
