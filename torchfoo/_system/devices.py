"""This is the one module that touches CUDA: it finds GPUs, waits for them and seeds them."""

import ctypes
import math
import os
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy
import torch

from torchfoo._system.private import pytorch

CPU = torch.device("cpu")
VISIBLE = "CUDA_VISIBLE_DEVICES"


def uses_nccl(backend: str) -> bool:
    """Return whether a backend is nccl, or includes it as `cpu:gloo,cuda:nccl` does."""
    return "nccl" in backend


def gpu(index: int) -> torch.device:
    """Return the CUDA device with this index."""
    return torch.device("cuda", index)


def select(device: torch.device) -> None:
    """Make this the current CUDA device, unless it is the CPU."""
    if device != CPU:
        torch.cuda.set_device(device)


def select_one_in_use(preferred: torch.device) -> None:
    """Select a GPU on which this process has a context, and `preferred` if it is one.

    A thread starts on GPU 0, where its first CUDA call would make a context.
    """
    if not has_started():
        return
    in_use = [gpu(index) for index in range(count()) if pytorch.has_context(index)]
    if in_use:
        select(preferred if preferred in in_use else in_use[0])


def selecting(index: int) -> AbstractContextManager[object]:
    """Return a context manager that selects this GPU, for this thread alone."""
    return torch.cuda.device(index)


def visible_name(index: int, env: Mapping[str, str]) -> str:
    """Return what CUDA_VISIBLE_DEVICES calls the GPU with this index in a process with `env`."""
    return env[VISIBLE].split(",")[index].strip() if env.get(VISIBLE) else str(index)


def show_only(indices: Sequence[int]) -> None:
    """Make these of the visible GPUs the only ones, in this order. CUDA must not have started."""
    os.environ[VISIBLE] = ",".join(visible_name(index, os.environ) for index in indices)


def count() -> int:
    """Return the number of visible GPUs."""
    return torch.cuda.device_count()


def count_in_fork() -> int:
    """Count the GPUs in a forked child, for a process that will fork ranks.

    Where NVML fails, counting starts the CUDA driver.
    """
    if not torch.backends.cuda.is_built():
        return 0
    pid = os.fork()
    if pid == 0:
        try:
            os._exit(count())
        finally:
            os._exit(0)
    return max(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), 0)


def usable_count() -> int:
    """Return the number of GPUs, or 0 if CUDA can't start. NVML counts them even then."""
    return count() if count() and torch.cuda.is_available() else 0


def why_unusable() -> str | None:
    """Return torch's explanation if there are GPUs that CUDA can't start, as with an old driver."""
    if count() and not usable_count():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            return str(error)
    return None


def unique_names() -> list[str]:
    """Return a name for each visible GPU from its UUID, since indices differ between processes."""
    return [str(torch.cuda.get_device_properties(i).uuid)[:13] for i in range(usable_count())]


def has_started() -> bool:
    """Return whether torch has initialized CUDA in this process."""
    return torch.cuda.is_initialized()


def may_start() -> bool:
    """Return whether CUDA could start here, without starting its driver."""
    return torch.backends.cuda.is_built() and not pytorch.is_cuda_lost_to_fork()


def start_if_usable() -> None:
    """Start CUDA if there is a GPU, so that its generator can be seeded. This makes no context."""
    if not has_started() and may_start() and usable_count():
        torch.cuda.init()


def selected_index() -> int:
    """Return the index of the current GPU, or 0 if CUDA hasn't started."""
    return torch.cuda.current_device() if has_started() else 0


def current_stream() -> torch.Stream:
    """Return the current CUDA stream."""
    return torch.cuda.current_stream()


def synchronize(device: torch.device, streams: Iterable[torch.Stream] | None) -> None:
    """Wait for these streams and the usual ones, or for all of the GPU. It lets go of the GIL."""
    if streams is None:
        return torch.cuda.synchronize(device)
    for stream in {torch.cuda.default_stream(device), torch.cuda.current_stream(device), *streams}:
        stream.synchronize()


def is_capturing() -> bool:
    """Return whether this thread's work is going into a CUDA graph, and isn't run."""
    return has_started() and torch.cuda.is_current_stream_capturing()


class Readback:
    """This copies a tensor to the CPU without waiting. Read `value` once it `is_ready`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.value = tensor.to(CPU, non_blocking=tensor.is_cuda)
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        if stream:
            self._copied = stream.record_event()
        else:
            self._copied = None

    def is_ready(self) -> bool:
        """Return whether the copy has finished."""
        return self._copied is None or self._copied.query()


def scratch(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return an uninitialized tensor, like `torch.empty`, for a large one that is soon freed.

    On the CPU torch asks for aligned memory, which glibc seldom reuses, so a loop keeps growing.
    numpy doesn't, and it asks for huge pages, which are quicker to fill.
    """
    size = math.prod(shape) * dtype.itemsize
    if device != CPU or size < 1 << 20:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    return torch.from_numpy(numpy.empty(size, numpy.uint8)).view(dtype).view(tuple(shape))


def as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    """Return a tensor of bytes that shares the storage's memory."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def copy_storage(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    """Return a copy of a storage on this device.

    It goes through a tensor, since a storage's own copy holds the GIL while it waits for the GPU.
    """
    return as_tensor(storage).to(device, copy=True).untyped_storage()


def on_cpu(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Return the storage if it is on the CPU, and otherwise a copy there."""
    return storage if storage.device == CPU else copy_storage(storage, CPU)


def driver_started() -> bool:
    """Return whether the CUDA driver has started in this process.

    `torch.cuda.is_initialized()` doesn't show a bare `cuInit`, after which forks lack CUDA.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def random_state() -> torch.Tensor | None:
    """Return the selected GPU's random state, or `None` if this process hasn't started CUDA."""
    return torch.cuda.get_rng_state() if has_started() else None


def set_random_state(state: torch.Tensor, may_start: bool = True) -> None:
    """Set the selected GPU's random state, starting CUDA first if `may_start` allows.

    Left to wait for CUDA's start, torch would set the state, and then apply any seed on top:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/cuda/__init__.py#L535
    """
    if has_started() or (may_start and usable_count()):
        torch.cuda.init()
        torch.cuda.set_rng_state(state)


def seed(number: int) -> None:
    """Seed every GPU's generator."""
    torch.cuda.manual_seed_all(number)


def seed_selected(number: int) -> None:
    """Seed the selected GPU's generator."""
    torch.cuda.manual_seed(number)


def seeding() -> tuple[object, int | None]:
    """Return a token and the GPU's seed, without starting CUDA.

    The token changes with each new seed until CUDA starts, and is `None` from then on.
    """
    return (None, torch.cuda.initial_seed()) if has_started() else pytorch.pending_cuda_seeding()


class _Claim(NamedTuple):
    host: str | None
    gpus: list[str]  # by name, since calls may see a GPU under different indices
    thread: int | None  # of a world of one in this process. Calls made inside it share its GPU.


_claims: dict[object, list[_Claim]] = {}  # by owner
_lock = threading.Lock()


def claim(
    owner: object,
    choices: Sequence[int],
    number: int,
    env: Mapping[str, str],
    host: str | None = None,
    in_this_thread: bool = False,
) -> list[int]:
    """Note that a call uses GPUs, so that the next takes others. Returns them.

    They are the first `number` of `choices` that are used least, as indices in a process with
    `env`. `host` is `None` for this machine.
    """
    names = {index: visible_name(index, env) for index in choices}
    thread = threading.get_ident()
    with _lock:
        claims = [each for owned in list(_claims.values()) for each in owned]
        others = [each for each in claims if each.host == host and each.thread != thread]
        use = Counter(name for each in others for name in each.gpus)
        taken = sorted(choices, key=lambda index: use[names[index]])[:number]
        owning_thread = thread if in_this_thread else None
        new = _Claim(host, [names[index] for index in taken], owning_thread)
        _claims.setdefault(owner, []).append(new)
    return taken


def release_claims(owner: object) -> None:
    """Release the GPUs that `owner` has claimed.

    This takes no lock, since a finalizer may call it in the middle of `claim`.
    """
    _claims.pop(owner, None)


def _forget() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
