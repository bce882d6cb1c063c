"""`TrainingState` owns the hooks and the state that training needs, for as long as a call lasts.

torch's global hooks and random generators belong to the whole process. So calls that overlap, as a
nested call or a paused generator does, share one `TrainingState`. It also outlasts its call while
`Ranks.keep` holds one of its models. Code that runs in no call has one that never ends.
"""

import dataclasses
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

from torchfoo._system import devices
from torchfoo._system.private import pytorch
from torchfoo._system.process_group import can_communicate, is_distributed
from torchfoo._train import per_rank
from torchfoo._train.averaging.averager import Averager, averaged_loss
from torchfoo._train.iterations import Iteration, OpenIterations
from torchfoo._train.models import full_weights, optimizers
from torchfoo._train.unaveraged import UnaveragedCheck
from torchfoo._train.ungathered import UngatheredCheck


class Observer(Protocol):
    """An observer is told of each optimizer step, while it is among the `step_observers`."""

    def note_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Note that this optimizer is about to step."""


@dataclasses.dataclass(eq=False)
class CallScope:
    """A `CallScope` stands for one call of a user's function.

    Attributes:
        returns_every_rank: Whether each rank's value is wanted, so that ranks may well train apart.
        keeps_models: Whether its models go on averaging in later calls.
        has_models: Whether it has called `make_ddp`.
    """

    returns_every_rank: bool = False
    keeps_models: bool = False
    has_models: bool = False


class TrainingState:
    """This owns the averaged models, the loaders' open iterations and torch's global hooks.

    The hooks are installed at first need, and removed when the last call has ended.

    Attributes:
        averager: This is `None` until `make_ddp` is called in a group.
        is_in_map: Whether this rank is working on the items of a map.
        is_checking_port: Whether this call is a run of `assert_same_training`.
    """

    def __init__(self) -> None:
        self.iterations = OpenIterations()
        self.averager: Averager | None = None
        self.ungathered = UngatheredCheck()
        self.has_warned_of_labels = False
        self.is_in_map = False
        self.is_checking_port = False
        self.forward_observers: list[Callable[[nn.Module, Any], None]] = []
        self._calls: list[CallScope] = []  # those that have begun and not ended
        self._running: list[CallScope] = []  # those of them that aren't paused
        self._hooks: list[Any] = []
        self._forward_hook: Any = None
        self._compiler_setting: ExitStack | None = None
        self._is_used_outside_calls = False
        self._averages_outside_calls = False
        self._rank_local_threads: dict[int, int] = defaultdict(int)  # those in code for one rank
        self._training_thread: int | None = None

    # Weak containers are slow to make, and a call that trains nothing needs none.

    @functools.cached_property
    def unaveraged(self) -> UnaveragedCheck:
        """Return the check for weights that nothing averages."""
        return UnaveragedCheck()

    @functools.cached_property
    def step_observers(self) -> "weakref.WeakSet[Observer]":
        """Return the observers of optimizer steps."""
        return weakref.WeakSet()

    @functools.cached_property
    def _taken_over(self) -> "weakref.WeakValueDictionary[int, nn.Module]":
        """Return the modules that torch's DDP or FSDP has taken over, by id."""
        return weakref.WeakValueDictionary()

    @contextmanager
    def running(self, call: CallScope) -> Iterator[None]:
        """Run one step of a call: all of a plain function, or a generator to its next `yield`."""
        is_new = call not in self._calls
        if is_new:
            self._calls.append(call)
        self._running.append(call)
        try:
            if len(self._running) == 1:
                self._training_thread = threading.get_ident()
                if is_new and self.averager:
                    self.averager.start_call()
            if self.averager or (per_rank.once_averaged and is_distributed()):
                self.install_hooks()
            yield
        finally:
            self._running.remove(call)

    def note_return(self, call: CallScope) -> None:
        """Warn of what shows only now that the call's function has returned."""
        if self._running == [call] and not (call.returns_every_rank or call.keeps_models):
            self.ungathered.warn()

    def end(self, call: CallScope) -> None:
        """Stop averaging the call's models. After the last call, remove all hooks."""
        global _current
        if call not in self._calls:
            return
        self._calls.remove(call)
        if self.averager and call.has_models:
            self.averager.tracker.end_call(call, goes_on=call.keeps_models)
        if self._calls or self._is_used_outside_calls:
            return
        while self._hooks:
            self._hooks.pop().remove()
        self.forward_observers.clear()
        self._update_forward_hook()
        if self._compiler_setting:
            self._compiler_setting.close()
            self._compiler_setting = None
        for name in ("_taken_over", "unaveraged"):
            vars(self).pop(name, None)
        self.ungathered.forget()
        self.has_warned_of_labels = False
        has_models = self.averager and self.averager.tracker.parameters
        if not (has_models or self.iterations.newest):
            _current = TrainingState()

    @contextmanager
    def outside_calls(self) -> Iterator[None]:
        """Treat this block as a program of its own, as a script that the command runs is."""
        calls, running = self._calls, self._running
        self._calls, self._running = [], []
        try:
            yield
        finally:
            self._calls, self._running = calls, running

    def keep_models(self) -> None:
        """Have the running calls' models go on averaging, since a `Kept` may hold them."""
        for call in self._running:
            call.keeps_models = True

    def add_model(self, module: nn.Module) -> None:
        """Average this module's gradients until the running call ends. This is a collective."""
        self.install_hooks()
        self.averager = self.averager or Averager(self)
        self._training_thread = threading.get_ident()
        if self._running:
            per_rank.note_averaged(module)
            self._running[0].has_models = True
        else:
            self._averages_outside_calls = True
        self.averager.add(module, self._running[0] if self._running else None)

    def stop_averaging(self, module: nn.Module) -> None:
        """Leave this module's gradients to torch's DDP or FSDP."""
        self._taken_over.update({id(each): each for each in module.modules()})
        if self.averager:
            self.averager.tracker.stop_averaging(module)

    @contextmanager
    def rank_local(self) -> Iterator[None]:
        """Mark a block that other ranks don't run now, so that its gradients aren't averaged."""
        thread = threading.get_ident()
        self._rank_local_threads[thread] += 1
        try:
            yield
        finally:
            self._rank_local_threads[thread] -= 1
            if not self._rank_local_threads[thread]:
                del self._rank_local_threads[thread]

    @contextmanager
    def in_map(self) -> Iterator[None]:
        """Mark a block in which this rank works on the items of a map."""
        before, self.is_in_map = self.is_in_map, True
        try:
            with self.rank_local():
                yield
        finally:
            self.is_in_map = before

    def may_average(self) -> bool:
        """Return whether the running code is code that all ranks of a group run."""
        # A logging thread's `rank_zero_only` mustn't count. On a GPU, hooks have their own thread.
        rank_local = self._rank_local_threads
        if rank_local and (
            threading.get_ident() in rank_local or self._training_thread in rank_local
        ):
            return False
        return bool(self._running or self._averages_outside_calls) and can_communicate()

    def current_batch(self) -> object:
        """Return what names the loader's current batch in all ranks, or `None`."""
        return self.iterations.main_thread_step

    def note_backward(self) -> None:
        """Note a backward pass through a model whose gradients are averaged."""
        self.iterations.note_backward()
        self.ungathered.pause_counting()

    def note_averaged_pass(self) -> None:
        """Note that a backward pass has been averaged, and start or stop noting inputs."""
        assert self.averager
        self.ungathered.resume_counting()
        # `make_loader` gives each rank its own items.
        wants_inputs = self.averager.same_batches.wants_inputs and not self.iterations.newest
        self.set_forward_observer(self._note_inputs, wants_inputs)

    def _note_inputs(self, module: nn.Module, args: Any) -> None:
        if self.averager and id(module) in self.averager.tracker.modules and self.may_average():
            self.averager.same_batches.note_inputs(args)

    def install_hooks(self) -> None:
        """Install the global hooks on optimizers and modules, unless they are there."""
        self._is_used_outside_calls |= not self._calls
        if not self._hooks:
            pytorch.skip_frames_of(_before_step, _after_step, _on_assignment)
            # In a compiled step these break the graph, so only the optimizer's code is compiled.
            pytorch.hide_from_dynamo(_before_step_eagerly)
            pytorch.hide_from_dynamo(_after_step_eagerly)
            self._hooks = [
                optimizer_hooks.register_optimizer_step_pre_hook(_before_step),
                optimizer_hooks.register_optimizer_step_post_hook(_after_step),
                module_hooks.register_module_module_registration_hook(_on_assignment),
                module_hooks.register_module_parameter_registration_hook(_on_assignment),
            ]

    def seed_compiled_code(self) -> None:
        """Let a loader's seeds reach all dropout that is compiled from now to the call's end."""
        if self._compiler_setting is None and devices.may_start():
            self._compiler_setting = ExitStack()
            self._compiler_setting.enter_context(pytorch.recomputing_with_default_generator())

    def set_forward_observer(self, observer: Callable[[nn.Module, Any], None], is_on: bool) -> None:
        """Start or stop calling `observer` with each module and its arguments, before it runs."""
        if is_on == (observer in self.forward_observers):
            return
        if is_on:
            self.forward_observers.append(observer)
        else:
            self.forward_observers.remove(observer)
        self._update_forward_hook()

    def _update_forward_hook(self) -> None:
        """Have a global forward hook for just as long as there are `forward_observers`."""
        # Compiled code would be compiled again once the hook is gone, and torch warns of it.
        is_wanted = self.forward_observers and not pytorch.has_compiled()
        if is_wanted and not self._forward_hook:
            pytorch.skip_frames_of(_before_forward)
            self._forward_hook = module_hooks.register_module_forward_pre_hook(_before_forward)
        elif self._forward_hook and not is_wanted:
            self._forward_hook.remove()
            self._forward_hook = None

    def note_assignment(self, parent: nn.Module, name: str, value: Any) -> None:
        """Follow the assignment of a module or a parameter to a module."""
        if isinstance(value, nn.Module) and pytorch.is_data_parallel_wrapper(parent):
            self.stop_averaging(value)
        elif self.averager:
            self.averager.tracker.note_attribute(parent, name, value)

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        """Check an optimizer's step, and make its noise the same in all ranks.

        Returns the step's arguments, in which a closure has been wrapped.
        """
        for observer in list(self.step_observers):
            observer.note_optimizer_step(optimizer)
        self.iterations.before_step()
        parameters = optimizers.parameters_in(optimizer.param_groups)
        full_weights.check(optimizer, parameters)
        is_averaged = bool(self.averager and self.averager.before_step(optimizer, parameters))
        if not is_averaged and self._should_ranks_agree():
            self._refuse_model_of_earlier_call(parameters)
            self._note_unaveraged(optimizer, parameters)
        iteration = self.iterations.newest
        if iteration:
            iteration.seed_identically()
        closure = optimizers.closure_among(args, kwargs)
        if closure is None:
            return None

        def finish(loss: Any) -> Any:
            """Check the closure's gradients, and average its loss so that LBFGS stays in step."""
            if not (is_averaged and self.averager):
                return loss
            self.averager.before_step(optimizer, parameters, after_closure=True)
            return averaged_loss(loss)

        return optimizers.with_closure(args, kwargs, _wrap(closure, iteration, finish))

    def _should_ranks_agree(self) -> bool:
        """Return whether all ranks run this code, in a call that gives only rank 0's result."""
        return (
            bool(self._running) and self.may_average() and not self._running[0].returns_every_rank
        )

    def _note_unaveraged(self, optimizer: torch.optim.Optimizer, parameters: list[Any]) -> None:
        tracked = self.averager.tracker.parameters if self.averager else {}
        is_local_sgd = not tracked.keys().isdisjoint(map(id, parameters))  # inside `no_sync`
        if self.current_batch() and not (is_local_sgd or self._running[0].keeps_models):
            self.unaveraged.note_step(optimizer, self.current_batch())

    def _refuse_model_of_earlier_call(self, parameters: list[Any]) -> None:
        """Raise if these belong to a model that a call has stored, as if it still averaged."""
        tracked = self.averager.tracker.modules if self.averager else {}
        for key, module in list(per_rank.once_averaged.items()):
            if key not in tracked and per_rank.is_trained_unaveraged(
                module, parameters, self._taken_over
            ):
                raise RuntimeError(
                    f"this {type(module).__name__} was passed to make_ddp in an earlier call, and "
                    "the averaging of its gradients ended with that call. Now each rank would "
                    "train a copy of its own. Call make_ddp in every call that trains it"
                )


_current = TrainingState()


def current() -> TrainingState:
    """Return the state of the running call, or that of the code outside any call."""
    return _current


def note_backward(*_: object) -> None:
    """Tell the loaders of a backward pass through torch's DDP or FSDP. This serves as a hook."""
    _current.note_backward()


def _wrap(closure: Callable[..., Any], iteration: Iteration | None, finish: Any) -> Any:
    """Wrap a closure so that it draws its batch's own dropout, and its loss goes to `finish`."""

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if iteration:
            iteration.seed_per_rank()
        try:
            loss = closure(*args, **kwargs)
        finally:
            if iteration:
                iteration.seed_identically()
        return finish(loss)

    return wrapped


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and pytorch.is_compiling_full_graph():
        pytorch.wrap_traced_step(_seeded_identically)
        return None
    return _before_step_eagerly(optimizer, args, kwargs)


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not (torch.compiler.is_compiling() and pytorch.is_compiling_full_graph()):
        _after_step_eagerly()


@contextmanager
def _seeded_identically() -> Iterator[None]:
    """Give a step that runs no hooks the random numbers that the hooks would give it."""
    iteration = _current.iterations.newest
    if iteration:
        iteration.seed_identically()
    yield
    if iteration:
        iteration.seed_per_rank()


def _before_step_eagerly(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if pytorch.is_in_nested_step():  # as ZeroRedundancyOptimizer's own optimizer is
        return None
    return _current.before_step(optimizer, args, kwargs)


def _after_step_eagerly() -> None:
    iteration = _current.iterations.newest
    if iteration and not pytorch.is_in_nested_step():
        iteration.seed_per_rank()


def _on_assignment(parent: nn.Module, name: str, value: Any) -> None:
    if not torch.compiler.is_compiling():
        _current.note_assignment(parent, name, value)


def _before_forward(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        for observer in _current.forward_observers:
            observer(module, args)
