"""Run a reader in torch's workers, or in this process.

A *reader* answers requests, each of which brings its own seeds. So it makes no difference which
worker answers, or how long that has lived. To torch it is a map-style data set, whose keys are the
requests.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from torchfoo._system.devices import CPU
from torchfoo._system.private import pytorch

# The attributes of a `DataLoader` that say how it reads.
_OPTIONS = (
    *("num_workers", "pin_memory", "pin_memory_device", "timeout", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)


class Reader:
    """Reads and collates the items that a request names."""

    def __init__(self, data: Any, collate: Callable[[Any], Any]) -> None:
        self.data = data
        self.collate = collate

    def __getitem__(self, request: Any) -> Any:
        """Return a list of local batches, which torch may pin, and then what describes them."""
        raise NotImplementedError


class _Requests:
    """A sampler whose `current` each iteration sets, since torch forbids a new sampler."""

    current: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.current)


class Workers:
    """The workers of one loader. Its attributes give their options, except for any `changes`.

    Attributes:
        are_persistent: Whether the same copies of the data set are read in the next epoch.
    """

    def __init__(self, reader: Reader, loader: DataLoader[Any], **changes: Any) -> None:
        options = {name: getattr(loader, name) for name in _OPTIONS} | changes
        self.are_persistent = options["persistent_workers"] or not options["num_workers"]
        self._requests: Any = _Requests()
        # With a generator of its own, it leaves the program's random numbers alone.
        self._generator = torch.Generator()
        self._loader: DataLoader[Any] = DataLoader(
            reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._requests,
            collate_fn=_identity,
            generator=self._generator,
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
            **options,
        )

    def read(self, requests: Iterable[Any], seed: int) -> Iterator[Any]:
        """Return the answers, in order. Requests go to the workers in turn, from the first on.

        `seed` decides the one that `get_worker_info` gives.
        """
        if not (self._loader.num_workers or self._loader.pin_memory):
            return map(self._loader.dataset.__getitem__, requests)  # torch would only add time
        self._requests.current = requests
        self._generator.manual_seed(seed)
        # torch draws its workers' seed on the default device, which a CPU generator can't serve.
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/data/dataloader.py#L690
        with nullcontext() if pytorch.default_device_type() == "cpu" else CPU:
            return iter(self._loader)


def _identity(answer: Any) -> Any:
    return answer


def _start_worker(users_function: Callable[[int], None] | None, worker: int) -> None:
    """Run the user's `worker_init_fn`, which must find its own data set in the worker's info."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.data)  # torch forbids a plain assignment
    if users_function:
        users_function(worker)
