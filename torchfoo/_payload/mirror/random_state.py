"""Random state, as under torchrun: alike in all ranks if the script has seeded it, else not."""

from collections.abc import Collection
from typing import Any

import numpy.random
import torch

from torchfoo._system import devices
from torchfoo._train import seeds, training_state

_SMALL_FOR_CUDA = 1 << 32  # its own seeds are only 53 random bits

State = dict[str, Any]  # has "torch", "numpy", "python" and "cuda", if they count as seeded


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
        state = capture(held=self._cuda)
        if state != self._expected:
            self._expected = state
            self._number = self._number + 1
        return state, self._number

    def go_on_from(self, state: State) -> None:
        """Continue from rank 0's random state. The next call needn't send it back."""
        _restore_cpu(state)
        if "cuda" in state and state["cuda"][1]:
            devices.set_random_state(_to_tensor(state["cuda"][1]), may_start=False)
            self._cuda.seeding = devices.seeding()[0]
            self._cuda.state = state["cuda"]
        self._expected = capture(held=self._cuda)


def capture(parts: Collection[str] | None = None, held: CudaState | None = None) -> State:
    """The state of these parts, or else of those that the user has seeded."""
    seeding, cuda_seed = devices.seeding()
    if parts is None:
        parts = _seeded_parts(cuda_seed)
    if not parts:
        return {}
    now = training_state.current().iterations.programs_state()
    # In plain values, which can be compared, and which an agent can pass on.
    plain = {
        "torch": _to_bytes(now.torch),
        "numpy": seeds.with_lists(now.numpy),
        "python": now.python,
    }
    state = {name: value for name, value in plain.items() if name in parts}
    if "cuda" in parts:  # its seed, and its state if there is one yet
        if now.gpu is not None:
            state["cuda"] = cuda_seed, _to_bytes(now.gpu)
        else:
            state["cuda"] = (held and held.seeding is seeding and held.state) or (cuda_seed, None)
    return state


def _seeded_parts(cuda_seed: int | None) -> list[str]:
    """`random` keeps no sign of having been seeded, so it goes with either of the others."""
    parts = []
    cpu_seed = training_state.current().iterations.programs_torch_seed()
    if seeds.is_chosen(cpu_seed):
        parts += ["torch", "numpy", "python"]
    elif training_state.current().iterations.is_numpy_seeded():
        parts += ["numpy", "python"]
    is_chosen_for_cuda = cuda_seed is not None and seeds.is_chosen(cuda_seed, _SMALL_FOR_CUDA)
    if is_chosen_for_cuda or ("torch" in parts and cuda_seed == cpu_seed):
        parts.append("cuda")
    return parts


def start_from(state: State) -> None:
    """In a rank: take the caller's state, or shed the one that a fork came with."""
    if "torch" not in state:
        torch.default_generator.seed()
    if "numpy" not in state:
        numpy.random.seed()
    _restore_cpu(state)
    if "cuda" in state:
        seed, cuda = state["cuda"]
        devices.seed(seed)
        if cuda:
            devices.set_random_state(_to_tensor(cuda))


def _restore_cpu(state: State) -> None:
    if "numpy" not in state:
        return
    now = (
        training_state.current()
        .iterations.programs_state()
        ._replace(gpu=None, numpy=state["numpy"], python=state["python"])
    )
    if "torch" in state:
        now = now._replace(torch=_to_tensor(state["torch"]))
    training_state.current().iterations.set_programs_state(now)


def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
