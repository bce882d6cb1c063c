"""The caller, the agents and the ranks exchange these messages, in the order `__init__` shows.

Messages hold built-in values only. Users' objects travel packed, so an agent never loads one.
"""

import enum
import signal
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchfoo._protocol.progress import Progress
from torchfoo._system.files import File

VERSION = "0.5.0"

MAX_BYTES = 64 << 20  # of a map's items or results that wait, for each rank

# An agent prints this line, and from there on its stream carries frames.
GREETING = b"torchfoo-agent "
# Schedulers warn with these, so they are passed on to the ranks. Windows has neither.
USER_SIGNALS = [number for number in signal.Signals if number.name in ("SIGUSR1", "SIGUSR2")]


class Prepare(NamedTuple):
    """The caller reserves an agent for a set of ranks. The answer is `Hello`."""

    preload: tuple[str, ...] | None  # None: spawn the ranks
    env: dict[str, str]  # the caller's variables for this host
    silence: float  # seconds without a message after which a link between hosts is dead
    idle: float  # seconds for which a warm agent waits for the next call


class Hello(NamedTuple):
    """An agent describes its host, in answer to `Prepare`."""

    gpus: int
    cores: int
    torch: str
    caller_address: str | None  # where the ssh connection came from
    warning: str | None
    stale: bool = False  # a preloaded module was edited: start another agent


class Listen(NamedTuple):
    """The caller has the first host bind the rendezvous address. The answer is `Listening`."""

    address: str | None
    port: int
    one_host: bool
    is_required: bool  # False: fall back to loopback if the address is another machine's


class Listening(NamedTuple):
    """The first host reports the rendezvous address and port."""

    address: str
    port: int


class Payload(NamedTuple):
    """A payload is a packed object with the shared memory it uses. A small one needs no file."""

    content: File | bytes | memoryview
    shared: tuple[File, ...] = ()

    def weight(self) -> int:
        """Return the size in bytes, as it counts towards `MAX_BYTES`.

        A payload with files has a minimum weight, since descriptors are scarce too.
        """
        if not isinstance(self.content, File) and not self.shared:
            return len(self.content)
        files = [each for each in (self.content, *self.shared) if isinstance(each, File)]
        return max(sum(map(File.size, files)), MAX_BYTES // 16)


class PackedCall(NamedTuple):
    """A packed call holds a function, its arguments, and the caller's state that it may need."""

    payload: Payload  # the call, and the values of the user's modules that it reaches
    other_values: list[Payload]  # of the globals that it doesn't reach, one each
    modules: bytes  # a `ModuleValues`
    unreferenced: dict[str, tuple[bytes, str, bytes]]  # by script: its other definitions
    needs_unreferenced: bool  # its code looks definitions up in a way that a rank can't notice
    plug_ins: list[str]  # installed modules that the script imports but never mentions
    # Live ranks get `settings`, `unreferenced` and `plug_ins` only when they change.
    settings: bytes | None
    random: dict[str, Any]  # empty if the caller never seeded torch
    random_number: int  # while it stays the same, ranks keep their own random streams
    authkey: bytes | None  # for Manager proxies, on the caller's own host
    arguments: bytes | None = None  # plain ones are pickled apart, so that `payload` stays the same
    # Live ranks store `payload` and `modules` in this slot, or load them from it if empty here.
    slot: int | None = None
    may_stay_unpickled: bool = False  # a rank may reuse its copy, as long as that is unchanged
    # With this, there is no call yet. Each rank sends `Compared`, and awaits the next `Submit`.
    import_request: bytes | None = None


class Heartbeat(NamedTuple):
    """Either side sends this to show that a link between hosts is alive."""


# Caller to agent


class RankSetup(NamedTuple):
    """The setup holds what one rank needs to know before its first call."""

    rank: int
    local_rank: int
    world_size: int
    local_size: int
    backend: str
    joins: bool  # False in a world of one without `force`
    timeout: float  # the caller enforces it
    torch_timeout: float  # longer than `timeout`, as a backstop
    has_user_timeout: bool  # the user chose the timeout
    grace_period: float
    threads: int | None
    env: dict[str, str]
    own_host: bool  # the caller's machine: `env` is the whole environment
    path: list[str]
    in_notebook: bool
    runs_script: bool  # for the `torchfoo` command
    is_store_served: bool  # by the first host's agent, and not by rank 0
    visible: Sequence[int] | None  # which of the host's GPUs it sees, in this order
    gpu: int | None  # its own among those, if the user has listed them


class Start(NamedTuple):
    """The caller has an agent start its host's ranks."""

    ranks: list[RankSetup]
    terminals: dict[str, tuple[int, int] | None]  # by stream: the caller's rows and columns
    torchrun: list[str] | None  # options for the torchrun that starts the ranks, if one does
    forks_script: bool  # the command's ranks are forks of the agent


class CallMode(NamedTuple):
    """The mode says how a call is to be run."""

    number: int = 0  # names a generator while it is paused, or the objects that a call has left
    gather: bool = False  # every rank sends its value, not rank 0 alone
    streams: bool = False  # the function is a generator function
    maps: bool = False  # the function is called for each item, in steps of `Action.WORK`
    keep: bool = False  # the value stays in the ranks, for a `Kept`
    in_place: bool = False  # what the function changes in the caller's objects comes back
    keeps_globals: bool = False  # but not what it changes in the globals of modules
    per_host: bool = False  # each host has a caller, which gets that from the host's first rank
    logged: bool = True  # False for our own calls, which get no folder in `log_dir`
    awaits_all_streams: bool = True  # False: some generator has left operations running


class Submit(NamedTuple):
    """Every rank runs this call to its end or its first `yield`, and sends one `Outcome`."""

    call: PackedCall
    mode: CallMode
    written: tuple[int, ...] = ()  # after a restart: the objects that have had earlier ranks' state


class Action(enum.Enum):
    """An action says how a generator is resumed. A call's first step counts as `SEND`."""

    SEND = enum.auto()
    THROW = enum.auto()
    CLOSE = enum.auto()
    WORK = enum.auto()  # on a map's items, until the next command


class Resume(NamedTuple):
    """The caller resumes a paused generator. Each rank sends one `Outcome`."""

    mode: CallMode
    action: Action
    value: Payload
    edits: Payload | None = None  # what the caller has changed meanwhile


class Fetch(NamedTuple):
    """The caller asks idle ranks for the state of a call. Rank 0 sends `Fetched`."""

    number: int
    gathers: bool  # all ranks first gather its sharded tensors
    is_last: bool  # the call has ended, and the ranks then drop its objects


class Forget(NamedTuple):
    """The caller has the ranks drop a finished call's objects, since no `Fetch` will come."""

    number: int


class Items(NamedTuple):
    """The caller sends a map's items and their indices, for the agent to give to free ranks."""

    number: int
    items: list[tuple[int, Payload]]
    taken: int = 0  # how many of the map's results the user has had


class ReturnItems(NamedTuple):
    """A rank returns the rest of its chunk to the agent, after slow items or a large result."""


class Pause(NamedTuple):
    """The caller ends a map's step, once each rank has answered the items that it has."""


class Drop(NamedTuple):
    """The caller has the ranks free the objects that a call has kept."""

    number: int


class EnvironmentUpdate(NamedTuple):
    """The caller sends what has changed in its environment since the ranks' last call."""

    env: dict[str, str | None]
    path: list[str]
    threads: int | None


class RunControl(NamedTuple):
    """This has the caller's own agent fork a control process, which answers import requests."""

    requests: list[PackedCall]
    env: dict[str, str]
    path: list[str]
    answer: File | None = None  # a pipe


class Interrupt(NamedTuple):
    """The caller ends the call with SIGINT, and leaves the ranks alive."""

    stacks: bool


class Abort(NamedTuple):
    """The caller aborts the operations that interrupted ranks are blocked in."""


class Describe(NamedTuple):
    """The caller has stalled ranks add their nccl collectives to their `Progress`."""


class ResetGroup(NamedTuple):
    """The caller has idle ranks abort their process group."""


class Close(NamedTuple):
    """The caller lets idle ranks exit."""


class Stop(NamedTuple):
    """The caller has the agent signal the ranks, and kill those that outlast the grace period."""

    signal: int
    stacks: bool = False
    spare_idle: bool = False  # don't send SIGKILL to idle ranks


class Forward(NamedTuple):
    """The caller has the agent signal the ranks, without stopping them."""

    signal: int


# Agent to caller


class Refused(NamedTuple):
    """The agent can't do what it was asked."""

    reason: str


class Output(NamedTuple):
    """The agent relays bytes that a rank wrote to stdout or stderr."""

    rank: int
    stream: str
    data: bytes


class Stack(NamedTuple):
    """The agent relays a rank's stack dump."""

    rank: int
    dump: str  # what faulthandler wrote, on request or at a crash
    call_file: str  # frames from this file outwards are ours


class Exited(NamedTuple):
    """A rank's process is gone. Under torchrun a second one brings the exit code."""

    rank: int
    code: int
    stderr: str = ""  # the agent's, where a rank writes until it has streams of its own


class Unanswered(NamedTuple):
    """The agent names the item of a map at which a rank has died, or has been stopped."""

    rank: int
    item: int


class Terminated(NamedTuple):
    """The agent itself got SIGTERM, and is stopping its ranks."""


class Done(NamedTuple):
    """All of the ranks' processes are gone."""


# Agent to rank


class Attach(NamedTuple):
    """This is the first message that a rank receives, with its setup and its files."""

    setup: RankSetup
    stdout: File
    stderr: File
    dump: File  # for faulthandler
    commands: File  # a pipe to the watch thread, which carries the bytes below
    listener: File | None  # for rank 0: the rendezvous socket


ABORT_BYTE = b"!"
DESCRIBE_BYTE = b"?"


class Exit(NamedTuple):
    """This is the last message that a rank receives, and tells it to exit."""

    after_failure: bool


# Rank to caller, by way of the agent


class Running(NamedTuple):
    """The rank's first function is about to be called."""

    rank: int
    progress: Progress


class Compared(NamedTuple):
    """This is a rank's answer to an import request."""

    rank: int
    comparison: bytes


class Imported(NamedTuple):
    """A rank tells a warm agent which installed modules it loaded, and which variables it set."""

    modules: list[str]
    variables: dict[str, str | None]


class RankWarning(NamedTuple):
    """A rank has the caller issue a warning, which appears once however many ranks send it."""

    text: str


class ExitTimedOut(NamedTuple):
    """The rank's exit was idle for `grace_period`, and is being cut short."""

    rank: int


class Record(NamedTuple):
    """A rank sends a log record to the handlers that the caller has on one logger."""

    rank: int
    logger: str | None  # None for loguru's sinks
    fields: dict[str, Any]
    extras: dict[str, tuple[bytes, str]]  # each one's pickle and repr
    handled: list[tuple[str, str]]  # handlers of the rank's own that took it


class Changes(NamedTuple):
    """Rank 0 reports what it has changed in the caller's objects."""

    payload: Payload  # its first part is the step's value, which may refer to those objects
    has_shards: bool = False  # more will come if the ranks gather them
    left_out: tuple[str, ...] = ()  # the names of what can't be sent


# In place of a value that is the first part of `Changes`.
WITH_CHANGES = Payload(b"")


class Fetched(NamedTuple):
    """A rank answers `Fetch` with a call's changes, or with an error."""

    rank: int
    changes: Changes | None
    error: str | None = None


# By object and by accessor: the digest of a rank's edit, or `None` if it isn't to be compared.
EditDigests = dict[int, dict[str, bytes | str | None]]


class Effects(NamedTuple):
    """The caller applies these side effects of a step, however the step has ended."""

    random: dict[str, Any] | None = None
    changes: Changes | None = None
    callbacks: tuple[tuple[str, int], ...] = ()  # the `on_caller` wrappers that the rank holds
    saw_sigint: bool = False
    awaits_fetch: bool = False  # the rank holds the call's objects until `Fetch` or `Forget`
    missed: tuple[tuple[str, str], ...] = ()  # the modules' globals that it couldn't take
    edit_digests: EditDigests | None = None
    settings: bytes | None = None  # the torch settings that the function has changed in rank 0


class Returned(NamedTuple):
    """The function returned or yielded."""

    rank: int
    progress: Progress
    effects: Effects
    value: Payload | None
    yielded: bool  # a generator is paused, and the value is what it yielded


class Quit(NamedTuple):
    """The function called `sys.exit`."""

    rank: int
    progress: Progress
    effects: Effects
    code: int | str | None


class Stage(enum.Enum):
    """A stage is the part of a step in which an error occurred."""

    START = enum.auto()  # joining the group, and unpacking the call
    CALL = enum.auto()
    RESULT = enum.auto()  # packing the result


class Raised(NamedTuple):
    """The step raised an exception."""

    rank: int
    progress: Progress
    effects: Effects
    stage: Stage
    summary: str
    traceback: str
    error: Payload | None


class Raising(NamedTuple):
    """This precedes `Raised` on a GPU, where packing the rest may wait for a stuck collective."""

    raised: Raised


Outcome = Returned | Quit | Raised


class Answer(NamedTuple):
    """A rank sends the result or the error of one item of a map."""

    rank: int
    item: int
    value: Payload | Raised


class Request(NamedTuple):
    """A rank asks the caller a question. This is the only message that a rank waits on.

    The agent replaces the socket in `reply_to` with a number.
    """

    question: Any  # None: the agent itself replies, once it has passed earlier messages on
    reply_to: File | int


class Reply(NamedTuple):
    """The caller answers the `Request` with this number."""

    number: int
    value: Any


class Prompt(NamedTuple):
    """A rank asks for a line of the caller's input, and has the input to itself until `Resumed`."""

    rank: int
    text: str


class Resumed(NamedTuple):
    """A rank has left its prompt, and is running again."""

    rank: int
    stepping: bool


class Compare(NamedTuple):
    """A rank asks the caller's pytest to explain a failed comparison."""

    operands: Payload


class Callback(NamedTuple):
    """A rank asks the caller to run an `on_caller` function."""

    token: tuple[str, int]
    arguments: Payload


class ListModules(NamedTuple):
    """A rank asks for the user's own modules in a package, or with `""` at the top level."""

    package: str
    folders: tuple[str, ...]


class UserModule(NamedTuple):
    """The caller describes one of the user's own modules, in answer to `ListModules`."""

    path: str | None  # `None` for a package that is only a folder
    digest: bytes
    folders: list[str] | None  # of a package
    hides_installed: bool  # in the caller, it takes the place of an installed module of its name


class ReadSource(NamedTuple):
    """A rank asks for the source of a module that the caller has listed."""

    path: str
    skipped_file: str | None  # the host's own file, which differs


class Display(NamedTuple):
    """A rank asks the caller's notebook to call a function of `IPython.display`."""

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
