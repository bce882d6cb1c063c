"""A rank's exit."""

import gc
import io
import os
from contextlib import suppress
from typing import NoReturn

import torch

from torchfoo._group import process_group
from torchfoo._private import cpython
from torchfoo._rank.process import flush


def _depth(file: object) -> tuple[bool, ...]:
    """Outermost first: text, then the likes of gzip, then what they write to."""
    kind = type(file)
    return kind is not io.TextIOWrapper, kind.__module__ == "_io", kind is io.FileIO


def exit_rank(after_failure: bool) -> NoReturn:
    """Exit as the interpreter would, less the second that it takes to tear torch down."""
    _held = torch.distributed.group.WORLD  # freeing a gloo group idles for some 15 ms
    if not (after_failure and process_group.uses_nccl()):  # nccl would wait for dead peers
        with suppress(Exception):
            process_group.cleanup_distributed()
    try:
        cpython.run_exit_hooks()
        flush()
        objects = gc.get_objects()
        kinds = {k for k in set(map(type, objects)) if io.IOBase.__base__ in k.__mro__}
        files = sorted((obj for obj in objects if type(obj) in kinds), key=_depth)
        for file in files:
            with suppress(Exception):
                file.close()
    finally:
        os._exit(0)
