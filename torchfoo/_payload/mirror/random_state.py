"""The ranks get the same random state if the script has seeded it, and not otherwise.

This is how they would behave under torchrun.
"""

from collections.abc import Collection
from typing import Any

import numpy.random
import torch

from torchfoo._system import devices
from torchfoo._train import seeds, training_state

_SMALL_FOR_CUDA = 1 << 32  # its own seeds are only 53 random bits

State = dict[str, Any]  # has "torch", "numpy", "python" and "cuda", if they count as seeded


class CudaState:
    """This holds rank 0's last CUDA RNG state, for a caller that hasn't started CUDA."""

    seeding: object = None  # the caller's seeding that it follows from
    state: tuple[int, bytes] | None = None


class RandomStateSync:
    """This tells one set of ranks when to replace their random state with the caller's."""

    def __init__(self, cuda: CudaState) -> None:
        self._cuda = cuda
        self._expected: State = {}
        self._number = 0

    def capture(self) -> tuple[State, int]:
        """Return the state, and a number that changes when the ranks don't have it yet."""
        state = capture(held=self._cuda)
        if state != self._expected:
            self._expected = state
            self._number = self._number + 1
        return state, self._number

    def continue_from(self, state: State) -> None:
        """Continue from rank 0's random state. The next call needn't send it back."""
        _restore_cpu(state)
        if "cuda" in state and state["cuda"][1]:
            devices.set_random_state(_to_tensor(state["cuda"][1]), may_start=False)
            self._cuda.seeding = devices.seeding()[0]
            self._cuda.state = state["cuda"]
        self._expected = capture(held=self._cuda)


def capture(parts: Collection[str] | None = None, held: CudaState | None = None) -> State:
    """Return the state of the generators in `parts`, or else of those that the user has seeded."""
    seeding, cuda_seed = devices.seeding()
    if parts is None:
        parts = _seeded_parts(cuda_seed)
    if not parts:
        return {}
    now = training_state.current().iterations.user_random_state()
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
    """Return the names of the generators that the user has seeded.

    `random` keeps no sign of having been seeded, so it counts as seeded if torch or numpy is.
    """
    parts = []
    iterations = training_state.current().iterations
    cpu_seed = iterations.user_torch_seed()
    if seeds.is_user_seed(cpu_seed):
        parts += ["torch", "numpy", "python"]
    elif iterations.is_numpy_seeded():
        parts += ["numpy", "python"]
    is_cuda_seeded = cuda_seed is not None and seeds.is_user_seed(cuda_seed, _SMALL_FOR_CUDA)
    if is_cuda_seeded or ("torch" in parts and cuda_seed == cpu_seed):
        parts.append("cuda")
    return parts


def start_from(state: State) -> None:
    """Take the caller's random state in a rank, or discard the one inherited from a fork."""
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
        .iterations.user_random_state()
        ._replace(gpu=None, numpy=state["numpy"], python=state["python"])
    )
    if "torch" in state:
        now = now._replace(torch=_to_tensor(state["torch"]))
    training_state.current().iterations.set_user_random_state(now)


def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
