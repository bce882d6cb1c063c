"""The global random generators: torch's, its GPU's, numpy's and Python's.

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

from torchfoo._system import devices
from torchfoo._train import containers

_THREE_SEEDS = struct.Struct("<QII")
_scratch = numpy.random.MT19937(0)


def is_chosen(seed: int, limit: int = 1 << 48) -> bool:
    """torch has no flag for "seeded". Its own seeds are 64 random bits, and people's are small."""
    return not limit <= seed % (1 << 64) < (1 << 64) - limit  # negative ones wrap around


def draw(generator: torch.Generator | None = None) -> int:
    device = generator.device if generator else devices.CPU
    return int(torch.randint(2**62, (), generator=generator, device=device))


def mixed(*numbers: int) -> int:
    """One seed. With a sum, a run's second epoch would be the first of the next seed's run.

    The order of a saved loader's items depends on this.
    """
    return int(numpy.random.SeedSequence(numbers).generate_state(1)[0])


class State(NamedTuple):
    torch: torch.Tensor
    gpu: Any  # `None` until CUDA has started
    numpy: Any
    python: Any


def capture() -> State:
    of_numpy = numpy.random.get_state(legacy=False)
    return State(torch.get_rng_state(), devices.random_state(), of_numpy, random.getstate())


def with_lists(of_numpy: Any) -> Any:
    """numpy's state with no array in it, which numpy takes too."""
    leaves = containers.leaves(of_numpy).items()
    arrays = {path: leaf.tolist() for path, leaf in leaves if type(leaf) is numpy.ndarray}
    return containers.replaced(of_numpy, arrays)


def restore(state: State) -> None:
    torch.set_rng_state(state.torch)
    if state.gpu is not None:
        devices.set_random_state(state.gpu)
    numpy.random.set_state(state.numpy)
    random.setstate(state.python)


class SavedState:
    """The program's random state, from which it later goes on as if nothing had been drawn."""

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
        _seed(seed, seed, seed, with_gpu=True)
        yield
    finally:
        saved.restore()


def seed_from(key: object, python_key: object = None, with_gpu: bool = False) -> None:
    """Seed them from a tuple of numbers and words, and `random` from another if one is given.

    This runs twice for each batch, so it is quick: a `SeedSequence` alone would take longer.
    """
    for_torch, for_numpy, for_python = _seeds_of(key)
    if python_key is not None:
        _, _, for_python = _seeds_of(python_key)
    _seed(for_torch, for_numpy, for_python, with_gpu)


def _seeds_of(key: object) -> tuple[int, int, int]:
    """They differ, since the three are one algorithm, and would give the same bits."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=_THREE_SEEDS.size).digest()
    return _THREE_SEEDS.unpack(digest)


def _seed(for_torch: int, for_numpy: int, for_python: int, with_gpu: bool) -> None:
    torch.default_generator.manual_seed(for_torch)
    numpy.random.seed(for_numpy)
    random.seed(for_python)
    if with_gpu and devices.has_started() and not devices.is_capturing():
        devices.seed_selected(for_torch)
