"""One rank's life: take on the caller's settings, join the group, call, report, and clean up."""

import os
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from typing import Any, NoReturn

import torch

from torchfoo._errors import is_ours
from torchfoo._group import process_group, waits
from torchfoo._group.helpers import current_device
from torchfoo._imports import QuickDynamo
from torchfoo._packing import random_state, scripts
from torchfoo._packing.calls import Call, CallOpener
from torchfoo._private import pytest_hooks
from torchfoo._protocol.channel import Channel
from torchfoo._protocol.messages import (
    Assignment,
    Compare,
    Outcome,
    Quit,
    Raised,
    Returned,
    Running,
)
from torchfoo._rank import debugger, process
from torchfoo._rank.connection import RankConnection

# The caller enforces `timeout`, since it can stop the clock for a debugger, and name the rank
# that is late. torch's own limit, this much later, is only a backstop.
_BACKSTOP = 86400


def main(_: int, connection: socket.socket) -> NoReturn:
    try:
        _serve(connection)
    except BaseException:  # torch would hide it in a temporary file, and leave that behind
        traceback.print_exc()
    os._exit(1)


def _serve(connection: socket.socket) -> NoReturn:
    sys.meta_path.insert(0, QuickDynamo)
    process.tie_to_parent()
    fd = connection.detach()
    os.set_inheritable(fd, False)
    channel = Channel(fd, fd, local=True, blocking=True)
    while not (messages := channel.receive()):
        pass
    assignment: Assignment = messages[0]
    process.redirect(assignment)
    uplink = RankConnection(channel, assignment)
    outcome = _live(assignment, uplink)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    process.flush()
    # Report first, and wait for leave to go. If the group went first, a peer would fail with
    # "connection closed" ahead of the real cause.
    aborted = uplink.ask(outcome)
    _held = torch.distributed.group.WORLD  # freeing a gloo group idles for some 15 ms
    if not (aborted and assignment.job.backend != "gloo"):  # nccl would wait for dead peers
        with suppress(Exception):
            process_group.cleanup_distributed()
    process.leave()


def _live(assignment: Assignment, uplink: RankConnection) -> Outcome:
    rank, job = assignment.rank, assignment.job
    stage, known = "start", CallOpener(rank, uplink.ask)
    try:
        call = _prepare(assignment, uplink, known)
        pytest_hooks.set_pytest_explainer(lambda *operands: _explain(operands, known, uplink))
        stage = "call"
        uplink.ask(Running(rank))
        value = call.func(*call.args, **call.kwargs)
        stage = "result"
        parcel = known.pack(value) if job.gather or rank == 0 else None
        random = random_state.capture() if rank == 0 and job.call.random else None
        return Returned(rank, waits.final(rank), parcel, random)
    except BaseException as error:
        if isinstance(error, SystemExit) and stage == "call":
            code = error.code if isinstance(error.code, int | None) else str(error.code)
            return Quit(rank, waits.final(rank), code)
        return _describe(error, rank, stage, known)


def _prepare(assignment: Assignment, uplink: RankConnection, opener: CallOpener) -> Call:
    job = assignment.job
    _take_environment(assignment)
    debugger.install(uplink)
    opener.prepare(job.call, imports_first=job.backend not in ("gloo", "nccl"))
    if assignment.listener:
        process_group.serve_on(socket.socket(fileno=os.dup(assignment.listener.fd)))
    with process.without_chatter():
        process_group.setup_distributed(
            assignment.rank,
            job.world_size,
            backend=job.backend,
            force=job.force,
            local_rank=assignment.rank - job.ranks.start,
            timeout=job.timeout + _BACKSTOP * waits.can_watch(job.backend),
        )
    return opener.open(job.call, current_device())


def _take_environment(assignment: Assignment) -> None:
    job, env = assignment.job, assignment.env
    if job.torchrun is not None:
        torchruns = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
        env = {k: v for k, v in os.environ.items() if k.startswith("TORCHELASTIC_")} | env
        env |= {name: os.environ[name] for name in torchruns}
    if job.own_host:
        for name in os.environ.keys() - env.keys():
            del os.environ[name]
    os.environ.update(env)
    installed = [entry for entry in sys.path if scripts.is_installed(entry)]
    sys.path[:] = dict.fromkeys(job.path + installed)
    for entry in set(sys.path) - set(installed):  # a warm agent may have found it missing
        sys.path_importer_cache.pop(entry, None)
    tempfile.tempdir = None
    if job.threads:
        torch.set_num_threads(job.threads)
    if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):  # read when preloaded
        lightning.rank_zero_only.rank = assignment.rank


def _explain(operands: tuple[Any, ...], known: CallOpener, uplink: RankConnection) -> str | None:
    with suppress(Exception):
        return uplink.ask(Compare(uplink.rank, known.pack(operands)))
    return None


def _describe(error: BaseException, rank: int, stage: str, known: CallOpener) -> Raised:
    frames = error.__traceback__
    while frames and is_ours(frames.tb_frame):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    summary = "".join(traceback.format_exception_only(error)).strip()
    parcel = None
    with suppress(Exception):
        parcel = known.pack(error)
    return Raised(rank, waits.final(rank), stage, summary, text.rstrip(), parcel)
