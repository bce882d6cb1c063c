"""Noticing that all ranks train on the same batches, or that their weights drift apart.

In a wrapper's first steps, and now and then after them, each rank leaves notes in the group's
store. The last to leave one compares them, so no rank waits for another. A note from a GPU is left
once it has arrived. Notes are JSON, since anyone who reaches the store's port can write there.

Only the wrapper gets a hook, since the model may be copied or saved. Optimizers share a global one.
"""

import base64
import json
import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchfoo._errors import debug, users_frame
from torchfoo._system import devices
from torchfoo._system.private import pytorch
from torchfoo._train import containers
from torchfoo._train.place import current_device

_RANKS_COMPARED = 8  # the first of the group, which keeps the store's traffic small
_INPUTS_NOTED = 4  # forward passes
_STEPS_NOTED = (1, 2, 4)  # of each optimizer. A warm-up's first step may change nothing.
_STEPS_BETWEEN_NOTES = 128  # after those
_SAMPLES = 1 << 13  # numbers in a note

_SAME_BATCHES = (
    "every rank trains on the same batches, so more ranks add nothing. Split the data with "
    "tfoo.make_loader, or if it is random, give each rank a seed of its own"
)
_WEIGHTS_DIFFER = (
    "the ranks' weights differ after an optimizer step, in {!r} for one, so gradients aren't being "
    "averaged. Call what make_ddp returned, and not the module inside it. Add, unfreeze or load "
    "parameters before make_ddp, and give every rank the same optimizer settings: a scheduler "
    "that goes by the loss needs its all_reduce"
)


class _Note(NamedTuple):
    key: str  # the same in every rank
    facts: Any
    samples: list[devices.Readback]
    judge: Callable[[list[Any]], str | None]  # takes each rank's facts and samples


_checkers = weakref.WeakKeyDictionary[Any, "_Checker"]()  # by wrapper
_step_hook: Any = None
_calls = 0


def start_call() -> None:
    """Each call of a function may have one warning."""
    global _calls
    _calls += 1


def look_for(wrapper: DistributedDataParallel) -> None:
    global _step_hook
    group: Any = wrapper.process_group
    if group.size() > 1 and group.rank() < _RANKS_COMPARED:
        _checkers[wrapper] = _Checker(wrapper)
        _step_hook = _step_hook or register_optimizer_step_post_hook(_after_step)
        pytorch.skip_frames_of(_before_forward, _after_step)


def _before_forward(wrapper: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    checker = _checkers.get(wrapper)
    if checker is None:
        return
    checker.run(checker.note_inputs, wrapper, (args, kwargs))
    if checker.is_done:
        checker.hook.remove()
        del _checkers[wrapper]


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for wrapper, checker in list(_checkers.items()):
        checker.run(checker.note_weights, wrapper, optimizer)


class _Checker:
    """This rank's notes on one wrapper."""

    def __init__(self, wrapper: Any) -> None:
        self.hook = wrapper.register_forward_pre_hook(_before_forward, with_kwargs=True)
        frame = users_frame()
        self._line = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")
        self._prefix = ""
        self._passes = 0
        self._steps = Counter[object]()  # by what is stepped
        self._stepped = weakref.WeakKeyDictionary[Any, int | None]()  # that, by optimizer
        self._has_failed = False
        self._inputs: list[tuple[Any, devices.Readback]] = []
        self._unsent: list[_Note] = []
        self._wants_steps = True
        self._has_stepped = False  # since the last pass
        self._is_evaluating = False
        self._was_synced = False  # the last training pass, as it was before the evaluation
        self.run(self._take_number, wrapper, None)

    @property
    def is_done(self) -> bool:
        wants_more = self._wants_steps or self._passes < _INPUTS_NOTED
        return self._has_failed or not (wants_more or self._unsent)

    def _take_number(self, wrapper: Any, _: None) -> None:
        """Every rank of a group makes its wrappers in the same order."""
        group = wrapper.process_group
        number = pytorch.store_of(group).add(f"torchfoo/wrappers/{group.rank()}", 1)
        self._prefix = f"torchfoo/notes/{number}"

    def run(self, take_note: Callable[[Any, Any], None], wrapper: Any, subject: Any) -> None:
        if self.is_done or devices.is_capturing():
            return
        try:
            take_note(wrapper, subject)
            found = self._send(wrapper.process_group)
        except Exception:  # a check must never fail a run, as when the store's host has left
            debug("make_ddp stops its checks", exc_info=True)
            self._has_failed = True
            found = None
        if found:
            self._wants_steps = False
            warnings.warn_explicit(f"make_ddp: {found}", UserWarning, *self._line)

    def note_inputs(self, wrapper: Any, inputs: Any) -> None:
        has_stepped = self._has_stepped
        self._has_stepped = False
        if not torch.is_grad_enabled():
            self._was_synced = self._is_synced(wrapper)
            self._is_evaluating = True
            return
        self._is_evaluating = False
        if not (wrapper.module.training or has_stepped):  # many models are trained in eval mode
            return
        self._passes += 1
        if self._passes <= _INPUTS_NOTED:
            leaves = list(containers.leaves(inputs).values())
        else:
            leaves = []
        tensors = list(filter(_is_plain_tensor, leaves))
        others = [leaf for leaf in leaves if isinstance(leaf, int | float | str | None)]
        if tensors and len(tensors) + len(others) == len(leaves):  # any other kind may differ
            facts = [tensor.shape for tensor in tensors], _hash(others)
            self._inputs.append((facts, _read(_summary, tensors)))
        if len(self._inputs) == self._passes == _INPUTS_NOTED:
            facts, samples = zip(*self._inputs, strict=True)
            self._unsent.append(_Note("inputs", facts, list(samples), _judge_inputs))

    def _is_synced(self, wrapper: Any) -> bool:
        """Whether the last training pass was outside `no_sync`. Evaluating clears DDP's flag."""
        if self._is_evaluating:
            return self._was_synced
        return wrapper.require_forward_param_sync

    def note_weights(self, wrapper: Any, optimizer: torch.optim.Optimizer) -> None:
        self._has_stepped = True
        if not self._wants_steps:
            return
        if optimizer not in self._stepped:
            names = list(_weights_stepped(wrapper, optimizer))
            # With this key, the optimizers inside ZeroRedundancyOptimizer are never compared.
            if names:
                self._stepped[optimizer] = _hash([type(optimizer).__name__, *names])
            else:
                self._stepped[optimizer] = None
        key = self._stepped[optimizer]
        if key is None:
            return
        self._steps[key] += 1
        step = self._steps[key]
        is_synced = self._is_synced(wrapper) and wrapper.require_backward_grad_sync
        if not (is_synced and pytorch.averages_plainly(wrapper)):  # then weights may well differ
            self._wants_steps = False
        elif step in _STEPS_NOTED or step % _STEPS_BETWEEN_NOTES == 0:
            weights = _weights_stepped(wrapper, optimizer)
            facts = {name: torch.finfo(weight.dtype).eps for name, weight in weights.items()}
            samples = [_read(_sample, list(weights.values()))]
            self._unsent.append(_Note(f"{key}/{step}", facts, samples, _judge_weights))

    def _send(self, group: Any) -> str | None:
        """Leave the notes that are ready. Returns a mistake, if this rank is the one to tell."""
        if not self._unsent:
            return None
        store = pytorch.store_of(group)
        ranks = range(min(group.size(), _RANKS_COMPARED))
        while self._unsent and all(each.is_ready() for each in self._unsent[0].samples):
            name, facts, samples, judge = self._unsent.pop(0)
            key = f"{self._prefix}/{name}"
            tables = [_to_text(each.value) for each in samples]
            store.set(f"{key}/{group.rank()}", json.dumps([facts, tables]))
            if store.add(key, 1) < len(ranks):
                continue
            keys = [f"{key}/{rank}" for rank in ranks]
            found = judge([json.loads(store.get(each)) for each in keys])
            for each in (key, *keys):
                store.delete_key(each)
            everyones = pytorch.store_of(torch.distributed.group.WORLD)
            if found and everyones.add(f"torchfoo/warned/{_calls}", 1) == 1:
                return found
        return None


def _weights_stepped(wrapper: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
    return {
        name: weight
        for name, weight in wrapper.module.named_parameters()
        if id(weight) in stepped and _is_plain_tensor(weight) and weight.is_floating_point()
        if name not in wrapper.parameters_to_ignore
    }


def _is_plain_tensor(value: Any) -> bool:
    is_bare = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_bare and value.layout == torch.strided and not (value.is_nested or value.is_complex())


def _hash(values: list[Any]) -> int:
    return zlib.crc32(repr(values).encode())


def _read(part_of: Callable[[Any, int], Any], tensors: list[torch.Tensor]) -> devices.Readback:
    """A table with one row for each tensor."""
    width = max(_SAMPLES // len(tensors), 4)
    device = current_device()
    rows = [part_of(tensor.detach(), width).to(device, non_blocking=True) for tensor in tensors]
    return devices.Readback(torch.stack(rows))


def _sample(tensor: torch.Tensor, width: int) -> torch.Tensor:
    if not tensor.numel():
        return tensor.new_zeros(width, dtype=torch.float64)
    places = torch.arange(width, device=tensor.device) * tensor.numel() // width
    return tensor.take(places).double()


def _summary(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """With the sum, since samples of padded or sparse data may all be alike."""
    return torch.cat([_sample(tensor, width), tensor.sum(dtype=torch.float64)[None]])


def _to_text(table: torch.Tensor) -> str:
    """As a list, its numbers would take a hundred times as long."""
    return base64.b64encode(table.numpy().tobytes()).decode()


def _judge_inputs(notes: list[Any]) -> str | None:
    _, tables = notes[0]
    inputs_change = len(set(tables)) > 1
    if inputs_change and all(each == notes[0] for each in notes):
        return _SAME_BATCHES
    return None


def _judge_weights(notes: list[Any]) -> str | None:
    """The last bits may differ between unlike GPUs, or with stochastic rounding."""
    precisions, _ = notes[0]
    numbers = [numpy.frombuffer(base64.b64decode(text)) for _, (text,) in notes]
    first, *others = (each.reshape(len(precisions), -1) for each in numbers)
    for row, (name, precision) in enumerate(precisions.items()):
        allowed = 8 * precision * abs(first[row]).max()
        with numpy.errstate(all="ignore"):
            if any((abs(table[row] - first[row]) > allowed).any() for table in others):
                return _WEIGHTS_DIFFER.format(name)
    return None
