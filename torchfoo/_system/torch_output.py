"""This module drops what torch's C++ code prints when it makes a group and all is well."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torchfoo._system.files import scratch_file

_CHATTER = re.compile(rb".*(hostname of the client socket cannot|\[Gloo\] Rank \d+ is conn).*\n")


@contextmanager
def dropped(*descriptors: int) -> Iterator[None]:
    """Drop torch's connection messages from stdout (1) or stderr (2) during this block.

    All other output to those descriptors comes at the end of the block.
    """
    held = [(fd, os.dup(fd), scratch_file()) for fd in descriptors if _may_hold(fd)]
    for fd, _, scratch in held:
        os.dup2(scratch.fd, fd)
    try:
        yield
    finally:
        for fd, original, scratch in held:
            os.dup2(original, fd)
            os.close(original)
            os.write(fd, _CHATTER.sub(b"", scratch.read()))


def _may_hold(fd: int) -> bool:
    if "NCCL_DEBUG" in os.environ:  # its log must show if the group never forms
        return False
    # Python has no stream for one that was closed at its start, whose number may be a socket's now.
    streams = {1: sys.__stdout__, 2: sys.__stderr__}
    return streams[fd] is not None
