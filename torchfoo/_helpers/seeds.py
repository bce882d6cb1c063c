"""Random numbers that are the same in any rank, for a sampler's epoch or a map's item."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import torch

from torchfoo._cluster import devices


def is_chosen(seed: int, limit: int = 1 << 48) -> bool:
    """torch has no flag for "seeded". Its own seeds are 64 random bits, and people's are small."""
    return not limit <= seed % (1 << 64) < (1 << 64) - limit  # negative ones wrap around


def draw(generator: torch.Generator | None = None) -> int:
    device = generator.device if generator else devices.CPU
    return int(torch.randint(2**62, (), generator=generator, device=device))


def mixed(*numbers: int) -> int:
    """One seed. With a sum, a run's second epoch would be the first of the next seed's run."""
    return int(numpy.random.SeedSequence(numbers).generate_state(1)[0])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for this block alone."""
    states = torch.get_rng_state(), numpy.random.get_state(legacy=False), random.getstate()
    on_gpu = devices.random_state()
    try:
        torch.default_generator.manual_seed(seed)
        numpy.random.seed(seed)
        random.seed(seed)
        if on_gpu is not None:
            devices.seed_selected(seed)
        yield
    finally:
        torch.set_rng_state(states[0])
        numpy.random.set_state(states[1])
        random.setstate(states[2])
        if on_gpu is not None:
            devices.set_random_state(on_gpu)
