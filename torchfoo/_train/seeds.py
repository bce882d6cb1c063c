"""This module handles the global random generators: torch's, its GPU's, numpy's and Python's.

A loader, a map, a checkpoint and a call all save, restore and seed them through this module.
"""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy
import torch
from numpy.random import mtrand
from torch.utils.data import get_worker_info

from torchfoo._system import devices

_THREE_SEEDS = struct.Struct("<QII")
_UNUSED_POSITION = 624  # where numpy's Mersenne Twister is after it has been seeded
_scratch = numpy.random.MT19937(0)


def is_user_seed(seed: int, limit: int = 1 << 48) -> bool:
    """Return whether a torch seed looks like one that the user has set.

    torch has no flag for "seeded". Its own seeds are 64 random bits, and people's are small.
    """
    return not limit <= seed % (1 << 64) < (1 << 64) - limit  # negative ones wrap around


def draw(generator: torch.Generator | None = None) -> int:
    """Draw a seed from `generator`, or from torch's global one."""
    device = generator.device if generator else devices.CPU
    return int(torch.randint(2**62, (), generator=generator, device=device))


def mixed(*numbers: int) -> int:
    """Hash several numbers into one seed.

    With a sum, a run's second epoch would be the first of the next seed's run. The order of a saved
    loader's items depends on this function.
    """
    return int(numpy.random.SeedSequence(numbers).generate_state(1)[0])


class State(NamedTuple):
    """This holds the state of each global random generator."""

    torch: torch.Tensor
    gpu: Any  # `None` until CUDA has started
    numpy: Any
    python: Any

    def equals(self, other: "State") -> bool:
        """Return whether no generator has moved between the two states."""
        return _comparable(self) == _comparable(other)


def _comparable(state: State) -> object:
    gpu = None if state.gpu is None else state.gpu.tolist()
    return state.torch.tolist(), gpu, with_lists(state.numpy), state.python


def capture() -> State:
    """Return the current state of the global generators."""
    of_numpy = numpy.random.get_state(legacy=False)
    return State(torch.get_rng_state(), devices.random_state(), of_numpy, random.getstate())


def has_torch_drawn_since(earlier: State) -> bool:
    """Return whether torch's generators have moved on from this state."""
    pairs = (earlier.torch, torch.get_rng_state()), (earlier.gpu, devices.random_state())
    return any(not torch.equal(a, b) for a, b in pairs if a is not None and b is not None)


def has_drawn_since_seeding() -> bool:
    """Return whether torch or numpy has drawn any number since `seed_from`."""
    now = capture()
    torch.default_generator.manual_seed(torch.initial_seed())
    if devices.has_started():
        devices.seed_selected(devices.seeding()[1] or 0)
    has_drawn = has_torch_drawn_since(now) or now.numpy["state"]["pos"] != _UNUSED_POSITION
    restore(now)
    return has_drawn


def with_lists(of_numpy: Any) -> Any:
    """Return numpy's random state with lists in place of arrays, which numpy accepts too."""
    if type(of_numpy) is dict:
        return {key: with_lists(value) for key, value in of_numpy.items()}
    return of_numpy.tolist() if type(of_numpy) is numpy.ndarray else of_numpy


def restore(state: State) -> None:
    """Set the global generators to this state."""
    torch.set_rng_state(state.torch)
    if state.gpu is not None:
        devices.set_random_state(state.gpu)
    numpy.random.set_state(state.numpy)
    random.setstate(state.python)


class SavedState:
    """This saves the program's random state, to go on later as if nothing had been drawn."""

    def __init__(self) -> None:
        self.state = capture()
        self.torch_seed = torch.initial_seed()
        # Seeding numpy's own bit generator would leave it looking seeded by the user.
        self.bit_generator: Any = mtrand.get_bit_generator()
        mtrand.set_bit_generator(_scratch)

    def restore(self) -> None:
        """Put the global generators back as they were."""
        mtrand.set_bit_generator(self.bit_generator)
        restore(self.state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Give each generator this seed, for this block alone."""
    saved = SavedState()
    try:
        _seed(seed, seed, seed)
        yield
    finally:
        saved.restore()


def seed_all(seed: int) -> None:
    """Seed torch, every GPU, numpy and `random`, as a training script does at its start."""
    torch.manual_seed(seed)
    numpy.random.seed(seed)
    random.seed(seed)


def seed_from(key: object, python_key: object = None) -> None:
    """Seed the generators from a tuple of numbers and strings, and `random` from `python_key`.

    Without `python_key`, `random` is seeded from `key` too. This runs twice for each batch, so it
    is quick: a `SeedSequence` alone would take longer.
    """
    for_torch, for_numpy, for_python = _seeds_of(key)
    if python_key is not None:
        _, _, for_python = _seeds_of(python_key)
    _seed(for_torch, for_numpy, for_python)


def _seeds_of(key: object) -> tuple[int, int, int]:
    """Return seeds for torch, numpy and `random`.

    They differ, since the three use one algorithm, and would give the same bits.
    """
    digest = hashlib.blake2b(repr(key).encode(), digest_size=_THREE_SEEDS.size).digest()
    return _THREE_SEEDS.unpack(digest)


def _seed(for_torch: int, for_numpy: int, for_python: int) -> None:
    torch.default_generator.manual_seed(for_torch)
    numpy.random.seed(for_numpy)
    random.seed(for_python)
    if devices.has_started():
        if not devices.is_capturing():
            devices.seed_selected(for_torch)
    elif get_worker_info() and devices.may_start():  # a spawned worker's data set may use a GPU
        devices.seed(for_torch)
