"""Random state, as under torchrun: alike in all ranks if the script seeded torch, else not."""

import random
from collections.abc import Collection
from typing import Any

import numpy.random
import torch

from torchfoo._cluster import devices
from torchfoo._helpers import seeds

_SMALL_FOR_CUDA = 1 << 32  # its own seeds are only 53 random bits

State = dict[str, Any]  # has "cpu" if torch was seeded there, and "cuda" likewise


class CudaState:
    """Rank 0's last CUDA state, which a caller that hasn't started CUDA can't hold itself."""

    seeding: object = None  # the caller's seeding that it follows from
    state: tuple[int, bytes] | None = None


class Streams:
    """In the caller: tells one set of ranks when to take the caller's state, and drop their own."""

    def __init__(self, cuda: CudaState) -> None:
        self._cuda = cuda
        self._expected: State = {}
        self._number = 0

    def capture(self) -> tuple[State, int]:
        """The state, and a number that changes when the ranks don't have it yet."""
        if (state := capture(held=self._cuda)) != self._expected:
            self._expected, self._number = state, self._number + 1
        return state, self._number

    def go_on_from(self, state: State) -> None:
        """Continue from rank 0's random state. The next call needn't send it back."""
        if "cpu" in state:
            _restore_cpu(state["cpu"])
        if "cuda" in state and state["cuda"][1]:
            devices.set_random_state(_to_tensor(state["cuda"][1]), may_start=False)
            self._cuda.seeding, self._cuda.state = devices.seeding()[0], state["cuda"]
        self._expected = capture(held=self._cuda)


def capture(parts: Collection[str] | None = None, held: CudaState | None = None) -> State:
    """The state of these parts, or else of those that the user has seeded."""
    seeding, cuda_seed = devices.seeding()
    parts = _seeded_parts(cuda_seed) if parts is None else parts
    state: State = {}
    if "cpu" in parts:
        kind, keys, *rest = numpy.random.get_state()
        numpys = kind, keys.tolist(), *rest  # type: ignore[attr-defined]
        state["cpu"] = _to_bytes(torch.get_rng_state()), numpys, random.getstate()
    if "cuda" in parts:  # its seed, and its state if there is one yet
        if (current := devices.random_state()) is not None:
            state["cuda"] = cuda_seed, _to_bytes(current)
        else:
            state["cuda"] = (held and held.seeding is seeding and held.state) or (cuda_seed, None)
    return state


def _seeded_parts(cuda_seed: int | None) -> list[str]:
    cpu_seed = torch.initial_seed()
    cpu = seeds.is_chosen(cpu_seed)
    cuda = cuda_seed is not None and seeds.is_chosen(cuda_seed, _SMALL_FOR_CUDA)
    return ["cpu"] * cpu + ["cuda"] * (cuda or (cpu and cuda_seed == cpu_seed))


def start_from(state: State) -> None:
    """In a rank: take the caller's state, or shed the one that a fork came with."""
    if "cpu" in state:
        _restore_cpu(state["cpu"])
    else:
        torch.default_generator.seed()
        numpy.random.seed()
    if "cuda" in state:
        seed, cuda = state["cuda"]
        devices.seed(seed)
        if cuda:
            devices.set_random_state(_to_tensor(cuda))


def _restore_cpu(state: tuple[bytes, Any, Any]) -> None:
    torch.set_rng_state(_to_tensor(state[0]))
    numpy.random.set_state(state[1])
    random.setstate(state[2])


def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
