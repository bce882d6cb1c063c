"""This module turns the ranks' outcomes into a step's value or error, for any kind of world."""

import linecache
import os
import re
import signal
import textwrap
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchfoo._caller.interface import Failure, Paused, StepResult, Success
from torchfoo._errors import (
    LaunchError,
    WorkerDiedError,
    WorkerError,
    WorkerStuckError,
    describe_exit,
    name_ranks,
)
from torchfoo._protocol.messages import (
    Exited,
    Payload,
    Quit,
    Raised,
    Returned,
    Stack,
    Stage,
)
from torchfoo._protocol.progress import StepEnd
from torchfoo._watch.diagnosis import Cause, Lost, Reports, Stuck, is_secondary_error
from torchfoo._watch.stuck import Fault, explain

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_OUT_OF_MEMORY = (
    "That is often the kernel's out-of-memory killer, or a scheduler's memory limit: see `dmesg` "
    "or the job's log, and use fewer ranks or smaller batches."
)


def conclude(
    reports: Reports,
    cause: Cause | BaseException | None,
    hostnames: list[str],
    unpack: Callable[[Payload], Any],
    timeout: float = 0,
    log_file: Callable[[int], str | None] = lambda rank: None,
) -> StepResult:
    """Build a step's result from the ranks' reports, without changing or sending anything.

    `cause` is why the step has failed, or `None` if it hasn't.
    """
    if isinstance(cause, BaseException):
        return Failure(cause)
    if cause:
        return Failure(_Errors(reports, hostnames, unpack, log_file).build(cause, timeout))
    outcomes = sorted(reports.outcomes.items())
    exits = [outcome for _, outcome in outcomes if isinstance(outcome, Quit)]
    if len(exits) == reports.world_size:
        return Failure(SystemExit(exits[0].code))
    values = []
    for rank, outcome in outcomes:
        payload = outcome.value if isinstance(outcome, Returned) else None
        try:
            values.append(unpack(payload) if payload else None)
        except Exception as error:
            failure = cannot_unpickle(rank, error)
            failure.__cause__ = error
            return Failure(failure)
    return (Paused if reports.yielded else Success)(values, hostnames)


def error_of(
    event: Cause,
    hostnames: list[str],
    unpack: Callable[[Payload], Any],
    log_file: Callable[[int], str | None] = lambda rank: None,
) -> BaseException:
    """Build the exception for one rank's failure, regardless of what the other ranks do."""
    reports = Reports(len(hostnames), 0, first=False)
    reports.note(event, 0, is_caused_by_us=False)
    return _Errors(reports, hostnames, unpack, log_file).build(event, 0)


def cannot_unpickle(rank: int, error: Exception) -> TypeError:
    """Build the error for a rank's result that can't be unpickled in this process."""
    return TypeError(f"rank {rank}'s result can't be unpickled here: {error!r}")


def _format_stack(stack: Stack | None) -> str:
    """Format faulthandler's dump as a traceback of the user's frames, with their source lines."""
    if stack is None:
        return ""
    threads = re.split(r"^(?=Current thread|Thread 0x|Stack \()", stack.dump, flags=re.MULTILINE)
    thread = next((text for text in threads if text.startswith("Current")), threads[-1])
    entries = []
    for file, line, function in _FRAME.findall(thread):  # innermost first
        if file == stack.call_file:
            break
        if file.startswith(os.path.dirname(os.path.dirname(stack.call_file)) + os.sep):  # ours
            continue
        entry = f'  File "{file}", line {line}, in {function}'
        source = linecache.getline(file, int(line)).strip()
        if source:
            entry += f"\n    {source}"
        entries.append(entry)
    return "\n".join(reversed(entries))


class _Errors:
    """This builds the exception that the user sees for each kind of failure."""

    def __init__(
        self,
        reports: Reports,
        hostnames: list[str],
        unpack: Callable[[Payload], Any],
        log_file: Callable[[int], str | None],
    ) -> None:
        self._reports = reports
        self._hostnames = hostnames
        self._unpack = unpack
        self._log_file = log_file

    def build(self, cause: Cause, timeout: float) -> BaseException:
        """Build the exception for `cause`."""
        match cause:
            case Raised():
                return self._raised(cause)
            case Quit():
                return self._quit(cause)
            case Exited():
                return self._died(self._reports.exits[cause.rank])
            case Stuck():
                return self._stuck(cause, timeout)
            case Lost():
                host = self._hostnames[cause.rank]
                text = f"the agent on {host} was lost, and its ranks with it: {cause.reason}"
                return WorkerDiedError(*self._about(cause.rank, text), cause.code)

    def _who(self, rank: int) -> str:
        return f"rank {rank} on {self._hostnames[rank]}"

    def _about(self, rank: int, text: str) -> tuple[str, int, str]:
        path = self._log_file(rank)
        if path:
            text += f"\n\nIts whole output is in {path}"
        return text, rank, self._hostnames[rank]

    def _raised(self, cause: Raised) -> BaseException:
        # It may have come as `Raising`, which lacks the exception.
        cause = self._reports.raised[cause.rank]
        raised = self._reports.raised.values()
        same = sorted(o.rank for o in raised if o.traceback == cause.traceback)
        # Of the ranks that have the same traceback, name the lowest.
        cause = self._reports.raised[same[0]]
        who = self._who(cause.rank)
        if len(same) > 1:
            hosts = dict.fromkeys(self._hostnames[rank] for rank in same)
            who = f"{name_ranks(same)} on {', '.join(hosts)}"
        if cause.stage is Stage.START:
            text = (
                f"{who} failed before the call, while joining the group, importing modules or "
                f"unpickling the function and its arguments:\n\n{cause.traceback}"
            )
            return LaunchError(self._about(cause.rank, text)[0])
        text = f"{who} raised:\n\n{cause.traceback}"
        before_interrupt = [o for _, o in self._reports.failures if isinstance(o, Raised)]
        others = [o for o in before_interrupt if o.rank not in same and not is_secondary_error(o)]
        text += "".join(
            f"\n\n{self._who(o.rank)} also raised {o.summary[:300]}" for o in others[:8]
        )
        error: BaseException = WorkerError(*self._about(cause.rank, text))
        with suppress(Exception):  # its class may be missing here, or refuse to load
            rebuilt = self._unpack(cause.error) if cause.error else None
            if isinstance(rebuilt, BaseException):
                rebuilt.__cause__ = error
                error = rebuilt
        return error

    def _quit(self, cause: Quit) -> BaseException:
        reports = self._reports
        exits = [each for each in reports.outcomes.values() if isinstance(each, Quit)]
        # A rank that was stuck on its GPU as it exited was only released by our abort.
        unaided = {event.rank for _, event in reports.failures}
        was_stuck = any(rank not in unaided for rank in reports.awaited_gpu)
        all_alike = [each.code or 0 for each in exits] == [cause.code or 0] * reports.world_size
        if all_alike and not was_stuck:
            return SystemExit(cause.code)
        cause = next((o for _, o in reports.failures if isinstance(o, Quit) and o.code), cause)
        text = (
            f"{self._who(cause.rank)} called sys.exit({cause.code!r}) while other ranks went on. "
            "Exit on every rank, or raise an exception."
        )
        code = 1 if isinstance(cause.code, str) else cause.code or 0
        return WorkerDiedError(*self._about(cause.rank, text), code)

    def _died(self, cause: Exited) -> WorkerDiedError:
        text = f"{self._who(cause.rank)} died ({describe_exit(cause.code)})"
        starting = cause.rank in self._reports.starting
        text += " while starting." if starting else "."
        if cause.code == -signal.SIGKILL:
            text += f" {_OUT_OF_MEMORY}"
        stack = _format_stack(self._reports.stacks.get(cause.rank))
        if stack:
            text += f" It was at:\n\n{stack}"
        elif cause.stderr and starting:
            text += f" Its stderr:\n{cause.stderr}"
        return WorkerDiedError(*self._about(cause.rank, text), cause.code)

    def _stuck(self, cause: Stuck, timeout: float) -> WorkerStuckError:
        reports = self._reports
        yielded = (
            cause.rank in reports.yielded or reports.awaited_gpu.get(cause.rank) is StepEnd.YIELDED
        )
        text = f"{self._who(cause.rank)} {explain(cause, yielded)}"
        if cause.why is Fault.LATE:
            text += f" If it is only slow, raise `timeout`, which is {timeout:g} s, or its group's."
        return WorkerStuckError(*self._about(cause.rank, f"{text}\n\n{stacks(reports)}"))


def stacks(reports: Reports) -> str:
    """Describe where every rank was when it was stopped, with identical stacks grouped."""
    groups = defaultdict(list)
    for rank in range(reports.world_size):
        groups[_where(reports, rank)].append(rank)
    return "\n\n".join(f"{name_ranks(ranks)}:\n{where}" for where, ranks in groups.items())


def _where(reports: Reports, rank: int) -> str:
    ending = reports.awaited_gpu.get(rank)
    if ending:
        return f"  had {ending.value}, with work still queued on its GPU"
    stack = _format_stack(reports.stacks.get(rank))
    if stack:
        return stack
    match reports.outcomes.get(rank):
        case Raised(traceback=text):
            return textwrap.indent(text, "  ")
        case Returned(yielded=yielded):
            return "  had yielded" if yielded else "  had returned"
        case Quit():
            return "  had exited"
    return "  was starting" if rank in reports.starting else "  gave no stack"


def why_ended(reports: Reports, error: BaseException) -> str:
    """Return the reason to give when ranks that this error has ended are used again."""
    headline = str(error.__cause__ or error).partition("\n")[0]
    if isinstance(error, WorkerDiedError | LaunchError):
        return headline
    busy = set(range(reports.world_size)) - reports.outcomes.keys()
    if busy:
        return f"after {type(error).__name__}, {name_ranks(busy)} didn't stop within grace_period"
    return f"a rank died after {type(error).__name__}"
