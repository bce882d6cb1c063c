"""Average the gradients of one backward pass, in rounds that overlap with the pass itself."""

import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchfoo._system import devices
from torchfoo._system.private import pytorch
from torchfoo._train.averaging import buckets
from torchfoo._train.averaging.tracking import Name, Tracked, Tracker
from torchfoo._train.collectives import transfer

Exchange = Callable[[Any], dict[int, Any]]  # gives the ranks' distinct reports


class _Report(NamedTuple):
    """What a rank tells the others at the start of a round."""

    is_finished: bool  # its backward pass has ended
    ready: list[int]  # the numbers of the parameters whose gradients wait to be averaged
    sparse: list[int]  # those of them that are sparse
    new: list[Name]  # the parameters that have a gradient, and no number yet
    uncompared: list[Name]  # new parameters, not yet checked for equality across ranks
    collectives: int  # how many this rank has issued on the default group
    extra: Any


class BackwardPass:
    """The gradients that one outermost `backward()` has produced so far.

    Only autograd's engine holds it, so it vanishes with its all-reduces if the pass raises.

    Attributes:
        is_open: This is false once the pass has finished or failed.
    """

    def __init__(self, tracker: Tracker, exchange: Exchange) -> None:
        self._tracker = tracker
        self._exchange = exchange
        self._ready: dict[Tracked, torch.Tensor] = {}  # with each one's parameter
        self._in_flight: dict[Tracked, tuple[torch.Tensor, torch.Tensor]] = {}  # and the gradient
        self._reduction = buckets.Reduction()
        self._bytes = 0
        self._next_round = buckets.BUCKET_BYTES
        self._streams: set[int | None] = set()
        self.is_open = True

    def add(self, tracked: Tracked, parameter: torch.Tensor) -> None:
        """Note that a parameter's gradient has been accumulated."""
        self._ready[tracked] = parameter
        self._bytes += parameter.numel() * parameter.element_size()
        self._streams.add(pytorch.current_stream_id(parameter))

    def is_round_due(self) -> bool:
        """Return whether enough gradients are ready to start averaging them."""
        # Gradients that other streams are still computing can't be read from this one.
        return self._bytes >= self._next_round and len(self._streams) == 1

    def start_round(self, current: Tracked) -> None:
        """Start averaging what is ready in all ranks, except `current`, whose hooks still run."""
        # Rounds grow with the model, so that a large one has a few dozen and not hundreds.
        self._next_round = self._bytes + max(buckets.BUCKET_BYTES, self._bytes // 8)
        parameter = self._ready.pop(current)
        self._start_common(self._report(is_finished=False), clears_grad=True)
        self._ready[current] = parameter

    def finish(self, extra: Any = None) -> dict[int, Any]:
        """Average all gradients that any rank has. Return the ranks' distinct `extra` values."""
        self.is_open = False
        while True:
            reports = self._report(is_finished=True, extra=extra)
            if not all(each.is_finished for each in reports.values()):
                self._start_common(reports, clears_grad=False)
            elif any(each.new or each.uncompared for each in reports.values()):
                trained = {name for each in reports.values() for name in each.new}
                names = trained.union(*(each.uncompared for each in reports.values()))
                self._number_new_parameters(sorted(names), trained)
            else:
                break
        ready = set[int]().union(*(each.ready for each in reports.values()))
        sparse = set[int]().union(*(each.sparse for each in reports.values()))
        if sparse:  # a gradient stays sparse only if no rank's is dense
            sparse = sparse.difference(*(set(r.ready) - set(r.sparse) for r in reports.values()))
        self._start(ready - sparse, clears_grad=False)
        for tracked, parameter in self._in_order(sparse):
            parameter.grad = buckets.average_sparse(parameter.grad)
            tracked.averaged_gradient = weakref.ref(parameter.grad)
        self._await_in_flight()
        return {rank: each.extra for rank, each in reports.items()}

    def _report(self, is_finished: bool, extra: Any = None) -> dict[int, _Report]:
        uncompared = sorted(each.name for each in self._uncompared()) if is_finished else []
        report = _Report(is_finished, [], [], [], uncompared, transfer.count_collectives(), extra)
        for tracked, parameter in self._ready.items():
            gradient = parameter.grad
            if gradient is None:  # another hook has cleared it
                continue
            if tracked.number is None:
                report.new.append(tracked.name)
                continue
            report.ready.append(tracked.number)
            if gradient.is_sparse:
                report.sparse.append(tracked.number)
        return {rank: _Report(*each) for rank, each in self._exchange(tuple(report)).items()}

    def _start_common(self, reports: dict[int, _Report], clears_grad: bool) -> None:
        """Start averaging the dense gradients that every unfinished rank has ready."""
        # A collective of the pass itself, as of SyncBatchNorm, may have run in only some ranks.
        if len({each.collectives for each in reports.values()}) > 1:
            return
        unfinished = [set(each.ready) for each in reports.values() if not each.is_finished]
        common = set.intersection(*unfinished)
        self._start(common.difference(*(each.sparse for each in reports.values())), clears_grad)

    def _start(self, numbers: set[int], clears_grad: bool) -> None:
        """Start averaging these parameters' gradients.

        Reentrant checkpointing may reach a parameter again. With `clears_grad`, `.grad` is `None`
        while its all-reduce runs, and what arrives meanwhile is added when that has ended. The sum
        is then averaged again, which is exact, since its first part is the same in all ranks.
        """
        chosen = self._in_order(numbers)
        if self._in_flight and any(tracked in self._in_flight for tracked, _ in chosen):
            self._await_in_flight()
        gradients = []
        for tracked, parameter in chosen:
            gradient = _writable_gradient(tracked, parameter)
            gradients.append(gradient)
            self._in_flight[tracked] = parameter, gradient
            self._ready.pop(tracked, None)
            if clears_grad:
                parameter.grad = None
        self._reduction.start(gradients)

    def _await_in_flight(self) -> None:
        self._reduction.finish()
        for tracked, (parameter, gradient) in self._in_flight.items():
            later = parameter.grad
            if later is not gradient:
                parameter.grad = gradient if later is None else gradient.add_(later)
            tracked.averaged_gradient = weakref.ref(gradient)
        self._in_flight.clear()

    def _in_order(self, numbers: set[int]) -> list[tuple[Tracked, torch.Tensor]]:
        """Return these parameters sorted by name, so that a resumed run has the same order."""
        if not numbers <= self._tracker.by_number.keys():
            raise RuntimeError(
                "make_ddp: another rank has a gradient for a parameter that this rank has dropped. "
                "Make the same changes to the model in every rank"
            )
        chosen = map(self._tracker.by_number.__getitem__, sorted(numbers))
        return [(each, each.ref()) for each in sorted(chosen, key=lambda each: each.name)]

    def _uncompared(self) -> list[Tracked]:
        new = list(self._tracker.uncompared)
        return [each for each in new if not torch.nn.parameter.is_lazy(each.ref())]

    def _number_new_parameters(self, names: list[Name], trained: set[Name]) -> None:
        """Assign indices to the new parameters, if their names are the same in all ranks.

        One that isn't in `trained` may be missing in some ranks, like a layer that only rank 0 has.
        """
        uncompared = set(self._uncompared())
        candidates = [
            each
            for each in list(self._tracker.parameters.values())
            if each.name in trained or each in uncompared
        ]
        # A replaced parameter has the name of its successor, so keep the newest of each name.
        candidates.sort(key=lambda each: (each.number is None, each in self._ready))
        by_name = {each.name: each for each in candidates}
        found = [by_name.get(name) for name in names]
        self._tracker.uncompared.difference_update(found)
        own = [_fingerprint(each.ref()) if each else None for each in found]
        reports = self._exchange((own, list(self._tracker.by_number))).values()
        agreed = []
        for name, tracked, *fingerprints in zip(
            names, found, *(r for r, _ in reports), strict=True
        ):
            if len(set(fingerprints)) == 1 and tracked:
                agreed.append(tracked)
            elif name in trained or None not in fingerprints:
                raise RuntimeError(
                    f"make_ddp: the parameter {name[1]} is new since make_ddp, and differs between "
                    "ranks or exists in only some. Call make_ddp again after changing the model, "
                    "to broadcast rank 0's weights. Run a lazy layer once before that"
                )
        self._tracker.assign_numbers(agreed, {each for _, numbers in reports for each in numbers})


def _fingerprint(parameter: torch.Tensor) -> object:
    if torch.nn.parameter.is_lazy(parameter):
        return None
    data = parameter.detach().to(devices.CPU).reshape(-1).contiguous().view(torch.uint8)
    return parameter.shape, parameter.dtype, zlib.crc32(data.numpy())  # type: ignore[arg-type]


def _writable_gradient(tracked: Tracked, parameter: torch.Tensor) -> torch.Tensor:
    """Return the parameter's gradient, after making it dense and giving it memory of its own."""
    gradient = parameter.grad
    if gradient is None:
        dtype = getattr(parameter, "grad_dtype", None)  # newer releases of torch let it differ
        gradient = parameter.grad = torch.zeros_like(parameter, dtype=dtype)
    elif gradient.is_sparse:
        gradient = parameter.grad = torch.zeros_like(parameter).add_(gradient)
    elif gradient is not tracked.averaged_gradient() and pytorch.has_hidden_alias(gradient):
        # After `a.view(-1) + b.view(-1)`, autograd gives `a` and `b` gradients on one storage.
        gradient = parameter.grad = gradient.clone()
    return gradient


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Have autograd call `callback` when the outermost running backward pass has ended."""
    pytorch.skip_frames_of(_call_if_outermost)
    pytorch.queue_callback(functools.partial(_call_if_outermost, callback))


def _call_if_outermost(callback: Callable[[], None]) -> None:
    node = pytorch.current_autograd_node()
    if node is None:
        callback()
        return

    # This inner pass belongs to a reentrant checkpoint, which is `node` in the pass around it.
    def queue_in_outer_pass(*_: object) -> None:
        handle.remove()
        at_end_of_backward(callback)

    handle = node.register_hook(queue_in_outer_pass)
