"""The seam between the public functions and whoever runs the ranks: start, submit, close."""

import socket
from typing import Any, NamedTuple

from torchfoo._cluster import environment
from torchfoo._packing.calls import Call


class Success(NamedTuple):
    values: list[Any]  # every rank's, or rank 0's alone
    hostnames: list[str]


class Failure(NamedTuple):
    """Returned and not raised, so that the user's traceback has just one frame of ours."""

    error: BaseException


class World:
    """A set of ranks. They start with the first `submit`, and end with `close` or a `with` block.

    Its kinds are `LocalWorld` below, `SupervisedWorld`, `LauncherWorld` and `NestedWorld`.
    """

    def submit(self, call: Call, gather: bool) -> Success | Failure:
        """Run a call on every rank. With `gather`, all ranks' values come back."""
        raise NotImplementedError

    def close(self) -> None:
        """Leave nothing behind. This may be called twice."""

    def __enter__(self) -> "World":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalWorld(World):
    """A world of one, in the caller's own process. Nothing is copied."""

    def __init__(self, env: dict[str, str]) -> None:
        self._env = env

    def submit(self, call: Call, gather: bool) -> Success | Failure:
        with environment.patched(self._env):
            return Success([call.func(*call.args, **call.kwargs)], [socket.gethostname()])
