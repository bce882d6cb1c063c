"""Follow the backward passes and optimizer steps of the models that `make_ddp` was given."""

import functools
import numbers
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from torchfoo._system.private import pytorch
from torchfoo._train.averaging import agreement, checks
from torchfoo._train.averaging.agreement import Phase
from torchfoo._train.averaging.backward import BackwardPass, at_end_of_backward
from torchfoo._train.averaging.buffers import ModelBuffers
from torchfoo._train.averaging.same_batches import SameBatchesCheck
from torchfoo._train.averaging.tracking import ModelRecord, Tracked, Tracker, dead_reference
from torchfoo._train.collectives.basic import all_reduce
from torchfoo._train.containers import is_dtensor

_STEP_IN_BACKWARD = (
    "make_ddp: an optimizer steps during a backward pass, as from a hook, but gradients are "
    "averaged only by the time that backward() returns. Step after it"
)
_COMPILED_AUTOGRAD = (
    "make_ddp: compiled autograd doesn't tell when a backward pass ends, so its gradients can't be "
    "averaged. Turn compiled_autograd off, or pass make_ddp an option, to get torch's DDP wrapper"
)
_CHANGED_BEFORE_AVERAGING = (
    "make_ddp: the gradient of {} has been changed, as by clipping, before any backward pass has "
    "averaged it. Make the last pass of a step outside no_sync. If the parameter is in a layer "
    "that you have inserted, call make_ddp again after that"
)


class Context(Protocol):
    """What the averager needs to know of the call that it runs in, and has to tell it."""

    def may_average(self) -> bool:
        """Return whether the running code is code that all ranks run."""

    def current_batch(self) -> object:
        """Return what names the loader's current batch in all ranks, or `None`."""

    def note_backward(self) -> None:
        """Note that a backward pass has reached one of the parameters."""

    def note_averaged_pass(self) -> None:
        """Note that a backward pass has been averaged."""


class Averager:
    """Makes each parameter's `.grad` the mean over all ranks, by the time `backward()` returns.

    Attributes:
        collectives_in_backward: The autograd nodes that will wait for other ranks when they run.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        pytorch.hide_from_dynamo(Averager._on_gradient)
        self.tracker = Tracker(self._on_gradient)
        self.same_batches = SameBatchesCheck()
        self.collectives_in_backward = weakref.WeakSet[Any]()
        self._checker = checks.Checker()
        self._lock = threading.RLock()  # a model on two devices has two of autograd's threads
        self._pass: Callable[[], BackwardPass | None] = dead_reference  # a weak reference
        self._task: int | None = None  # autograd's id for the pass that the last hook ran in
        self._is_task_shared = False  # whether all ranks run that pass
        self._local: dict[Tracked, int] = {}  # gradients to be averaged later, with their versions
        self._passes = 0
        self._has_seen_optimizer = False
        # Each of these lists has a set of ids of modules and parameters for each open block.
        self._in_no_sync: list[set[int]] = []
        self._accumulating: list[set[int]] = []
        self._keeping_buffers: list[set[int]] = []

    def add(self, root: nn.Module, call: object | None) -> None:
        """Average the gradients of `root` until `call` ends. This is a collective."""
        tracker = self.tracker
        parameters = [each for each in root.parameters() if not nn.parameter.is_lazy(each)]
        known = [tracker.parameters.get(id(each)) for each in parameters]
        own = tracker.next_model_number, [each and each.number for each in known]
        reports = agreement.exchange(Phase.MAKE_DDP, None, (*own, list(tracker.by_number)))
        model_numbers, numberings, taken = zip(*reports.values(), strict=True)
        tracker.add_model(root, ModelRecord(max(model_numbers), call))
        tracked = [tracker.parameters[id(p)] for p in parameters if id(p) in tracker.parameters]
        if numberings.count(numberings[0]) == len(numberings):
            tracked = [each for each in tracked if each.number is None]
        tracker.assign_numbers(tracked, set[int]().union(*taken))
        for each in tracked:
            tracker.uncompared.discard(each)
            if each.is_averaged and each.ref().grad is not None:
                self._local[each] = pytorch.version(each.ref().grad)
        self._checker.compares_weights = True
        self._checker.forget_samples()

    def start_call(self) -> None:
        """Forget what an earlier call may have left in some ranks only."""
        self._checker.forget_samples()
        self._passes = 0

    @contextmanager
    def no_sync(self, ids: set[int]) -> Iterator[None]:
        """Keep the gradients, buffers and steps of these modules and parameters local."""
        with _listed(self._in_no_sync, ids), self.micro_batch(ids, is_last=False):
            yield

    @contextmanager
    def micro_batch(self, ids: set[int], is_last: bool) -> Iterator[None]:
        """Skip syncing these modules' buffers, and also their gradients unless `is_last`."""
        accumulating = set() if is_last else ids
        with _listed(self._keeping_buffers, ids), _listed(self._accumulating, accumulating):
            yield

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        """Handle a gradient that autograd has accumulated. This is each parameter's hook."""
        tracked = self.tracker.parameters.get(id(parameter))
        if tracked is None:  # `swap_tensors` has moved the hook to another tensor
            return
        with self._lock:
            task = pytorch.backward_id()
            if task != self._task:
                self._task = task
                self._is_task_shared = self._context.may_average()
                if self._is_task_shared:
                    self._context.note_backward()
            is_paused = self._accumulating and self._is_accumulating(parameter)
            if is_paused or not self._is_task_shared:
                if parameter.grad is not None:
                    self._local[tracked] = pytorch.version(parameter.grad)
                return
            backward = self._pass()
            if backward is None or not backward.is_open:
                backward = self._open_pass()
            backward.add(tracked, parameter)
            # Another rank may be waiting for this one in a collective that comes later here.
            if backward.is_round_due() and not self.collectives_in_backward:
                backward.is_open = False  # if the round fails, its traceback holds the pass
                backward.start_round(current=tracked)
                backward.is_open = True

    def _is_accumulating(self, parameter: torch.Tensor) -> bool:
        return any(id(parameter) in ids for ids in self._accumulating)

    def _open_pass(self) -> BackwardPass:
        if pytorch.is_in_compiled_autograd():
            raise RuntimeError(_COMPILED_AUTOGRAD)
        backward = self._new_pass(Phase.BACKWARD)
        self._pass = weakref.ref(backward)
        at_end_of_backward(functools.partial(self._finish_pass, backward))
        return backward

    def _new_pass(self, phase: Phase) -> BackwardPass:
        exchange = functools.partial(agreement.exchange, phase, self._context.current_batch())
        return BackwardPass(self.tracker, exchange)

    def _finish_pass(self, backward: BackwardPass) -> None:
        self._find_additions()
        had_local = bool(self._local)
        for tracked in list(self._local):
            parameter = tracked.ref()
            if parameter is None or not self._is_accumulating(parameter):
                del self._local[tracked]
                if parameter is not None and tracked.is_averaged:
                    backward.add(tracked, parameter)
        self._passes += 1
        # A loop that updates the weights by hand has no optimizer step at which to compare them.
        # Nor has one whose step is a full graph, which runs no hooks.
        if self._passes > 1 and (not self._has_seen_optimizer or pytorch.has_full_graph_step()):
            weights = self._weights_among(list(self.tracker.by_number.values()))
            self._checker.take_sample(self, [] if had_local else weights, {})
        buffers = ModelBuffers(self.tracker, set[int]().union(*self._keeping_buffers))
        own = buffers.digest, self._checker.arrived_samples(), self.same_batches.end_pass()
        reports = backward.finish(own)
        digests, samples, inputs = zip(*reports.values(), strict=True)
        buffers.take_rank_zeros(do_digests_agree=len(set(digests)) == 1)
        self._checker.compare(samples)
        self.same_batches.compare(inputs)
        self._context.note_averaged_pass()

    def _find_additions(self) -> None:
        """Track parameters that were added without an assignment, and may have a gradient."""
        for tracked in self.tracker.find_additions():
            if tracked.is_averaged and tracked.ref().grad is not None:
                self._local[tracked] = 0

    @staticmethod
    def _weights_among(tracked: list[Tracked]) -> list[Tracked]:
        return [each for each in tracked if each.is_averaged and each.number is not None]

    def before_step(
        self, optimizer: torch.optim.Optimizer, parameters: list[Any], after_closure: bool = False
    ) -> bool:
        """Check that an optimizer's step will be the same in all ranks.

        Returns whether it is a step of averaged parameters, which all ranks make together.
        """
        if not self._context.may_average():
            return False
        by_id = self.tracker.parameters
        if not all(map(by_id.__contains__, map(id, parameters))):
            self._find_additions()
        tracked = list(map(by_id.get, map(id, parameters)))
        averaged = [each for each in tracked if each and each.is_averaged]
        if not averaged:
            return False
        if any(not ids.isdisjoint(map(id, parameters)) for ids in self._in_no_sync):
            self._checker.compares_weights = False  # they differ on purpose, as in local SGD
            return False
        if pytorch.backward_id() is not None:
            raise RuntimeError(_STEP_IN_BACKWARD)
        self._has_seen_optimizer = True
        weights = [] if after_closure else self._weights_among(averaged)
        self._check_step(optimizer, parameters, tracked, weights)
        return True

    def _check_step(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: list[Any],
        tracked: list[Tracked | None],
        weights: list[Tracked],
    ) -> None:
        backward = self._new_pass(Phase.STEP)  # for gradients from `no_sync` alone
        unseen: dict[checks.Label, torch.Tensor] = {}
        changed = None
        for index, (parameter, each) in enumerate(zip(parameters, tracked, strict=True)):
            gradient = parameter.grad
            if gradient is None:
                continue
            if each is None or not each.is_averaged:
                if not (is_dtensor(parameter) or pytorch.is_fsdp1_shard(parameter)):
                    words = f"a parameter of shape {tuple(parameter.shape)}"
                    unseen[checks.Mistake.OUTSIDE.name, (index, words)] = gradient
            elif each in self._local:
                backward.add(each, parameter)
                if self._local.pop(each) != pytorch.version(gradient):
                    _, changed = each.name
            elif gradient is not each.averaged_gradient():
                unseen[checks.Mistake.ASSIGNED.name, each.name] = gradient
        self._checker.take_sample(optimizer, weights, unseen)
        own = checks.settings_of(optimizer), list(unseen), self._checker.arrived_samples(), changed
        reports = backward.finish(own)
        settings, labels, samples, paths = zip(*reports.values(), strict=True)
        checks.require_same_settings(dict(zip(reports, settings, strict=True)))
        checks.require_same_labels(labels)
        self._checker.compare(samples)
        for path in filter(None, paths):
            raise RuntimeError(_CHANGED_BEFORE_AVERAGING.format(path))


def averaged_loss(loss: Any) -> Any:
    """Return the mean over all ranks of what an optimizer's closure has returned."""
    if isinstance(loss, torch.Tensor):
        # Some optimizers call `backward()` on it themselves, so it keeps its graph.
        result = loss.clone()
        result.data.copy_(all_reduce(loss))
        return result
    return all_reduce(loss) if isinstance(loss, numbers.Real) else loss


@contextmanager
def _listed(blocks: list[set[int]], ids: set[int]) -> Iterator[None]:
    blocks.append(ids)
    try:
        yield
    finally:
        blocks.remove(ids)
