"""Random state, as under torchrun: alike in all ranks if the script seeded torch, else not."""

import random
from typing import Any

import numpy.random
import torch

from torchfoo._cluster import devices

# torch has no flag for "seeded". Its own seeds are 64 random bits, and people's are small.
_SMALL = 1 << 48

# Rank 0's last CUDA state, which a caller that hasn't started CUDA can't hold itself.
_cuda_state: tuple[list[Any], bytes | None] = ([], None)


class Streams:
    """In the caller: tells one set of ranks when to take the caller's state, and drop their own."""

    def __init__(self) -> None:
        self._expected: dict[str, Any] | None = None
        self._number = 0

    def capture(self) -> tuple[dict[str, Any] | None, int]:
        """The state, if the caller seeded torch, and a number that changes when it is news."""
        state = capture() if is_seeded() else None
        if state != self._expected:
            self._expected, self._number = state, self._number + 1
        return state, self._number

    def go_on_from(self, state: dict[str, Any]) -> None:
        """Take over where rank 0 stopped. That is no news to these ranks."""
        _take_over(state)
        self._expected = capture()


def is_seeded() -> bool:
    return not _SMALL <= torch.initial_seed() < (1 << 64) - _SMALL


def capture() -> dict[str, Any]:
    seeding, cuda = _cuda_state
    if (state := devices.random_state()) is not None:
        cuda = _to_bytes(state)
    elif seeding != devices.pending_seeding():
        cuda = None
    kind, keys, *rest = numpy.random.get_state()
    return {
        "torch": _to_bytes(torch.get_rng_state()),
        "cuda": cuda,
        "numpy": (kind, keys.tolist(), *rest),  # type: ignore[attr-defined]
        "random": random.getstate(),
    }


def start_from(state: dict[str, Any] | None) -> None:
    """In a rank: take the caller's state, or shed the one that a fork came with."""
    if state is None:
        torch.default_generator.seed()
        numpy.random.seed()
        return
    _restore(state)
    devices.seed(torch.initial_seed())
    if state["cuda"]:
        devices.set_random_state(_to_tensor(state["cuda"]))


def _take_over(state: dict[str, Any]) -> None:
    global _cuda_state
    _restore(state)
    if state["cuda"]:
        devices.set_random_state(_to_tensor(state["cuda"]), may_start=False)
    _cuda_state = (devices.pending_seeding(), state["cuda"])


def _restore(state: dict[str, Any]) -> None:
    torch.set_rng_state(_to_tensor(state["torch"]))
    numpy.random.set_state(state["numpy"])
    random.setstate(state["random"])


def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
