"""These checks name what is wrong with a call.

That may be arguments that don't fit, a part that can't be pickled, or a part whose copy wouldn't do
what the original does.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from torchfoo._errors import warn
from torchfoo._payload.call import Call, MapCall
from torchfoo._payload.pickling import definitions, scripts
from torchfoo._payload.pickling.pickler import KeyedPickler, Pickler
from torchfoo._payload.pickling.reducers import Packing, Purpose, is_sharded, is_trainer

_CONCURRENCY_MODULES = ("_thread", "threading", "queue", "_queue", "multiprocessing")
_USE_A_MANAGER = (
    "To share a queue, lock or event with the ranks, make it with multiprocessing.Manager()."
)
_USE_ON_CALLER = (
    "Create it inside the function; or, for a writer or another handle, leave it in the caller and "
    "pass tfoo.on_caller(its.method)."
)


class _Probe(Pickler):
    """This pickler skips the objects in `holders`, so that a cycle doesn't blame the wrong part."""

    holders: set[int]

    def persistent_id(self, obj: object) -> Any:
        """Return a placeholder for a holder, or else the object's key if it has one."""
        if id(obj) in self.holders:
            return 0
        if self.keys:
            return self.keys.key_of(obj)
        return None


@contextmanager
def naming_failure(parts: Iterable[tuple[str, Any]], pickler: Pickler) -> Iterator[None]:
    """Turn a failed pickle of the labelled `parts` into an error that names the one at fault."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise _explain(parts, error, pickler) from None


def _explain(parts: Iterable[tuple[str, Any]], error: Exception, pickler: Pickler) -> TypeError:
    holders: list[Any] = []
    label = ""
    hint = _USE_ON_CALLER if pickler.packing.purpose is Purpose.CALL else ""
    while len(holders) < 30:
        found = _first_failing(parts, holders, error, pickler)
        if not found:
            break
        part_label, obj, error = found
        if part_label[:1] in ".[" or not label:
            label += part_label
        else:
            label = f"{part_label} (used by {label})"
        holders.append(obj)
        if type(obj).__module__.partition(".")[0] in _CONCURRENCY_MODULES:
            hint = f"{hint} {_USE_A_MANAGER}".strip()
            break
        if is_sharded(type(obj)) or is_trainer(type(obj)):
            hint = ""  # the error says what to do
            break
        parts = _parts(obj)
    return TypeError(f"{label or 'the call'} can't be pickled: {error}. {hint}".strip())


def _first_failing(
    parts: Iterable[tuple[str, Any]], holders: list[Any], cause: Exception, pickler: Pickler
) -> tuple[str, Any, Exception] | None:
    """Return the label, object and error of the first part that is at fault, if any.

    A part is at fault only if it fails with the same error as its holder, since the holder may
    refuse pickling for a reason of its own.
    """
    for label, obj in parts:
        probe = pickler.probe(_Probe)
        probe.holders = set(map(id, holders))
        try:
            probe.dump(obj)
        except Exception as error:
            if not holders or str(error) == str(cause):
                return label, obj, error
    return None


def _parts(obj: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, Mapping):
        yield from ((f"[{key!r}]", value) for key, value in obj.items())
    elif isinstance(obj, list | tuple):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj))
    elif isinstance(obj, MethodType):
        yield from (("self", obj.__self__), (f"method {obj.__name__}", obj.__func__))
    elif isinstance(obj, FunctionType):
        if scripts.is_script(obj.__globals__.get("__name__", "__main__")):
            names = filter(obj.__globals__.__contains__, scripts.global_names(obj.__code__))
            yield from ((f"global {name!r}", obj.__globals__[name]) for name in names)
        yield from ((f"variable {n!r}", value) for n, value in definitions.closure_of(obj).items())
        yield "a default argument", (obj.__defaults__, obj.__kwdefaults__)
    elif not isinstance(obj, ModuleType):
        yield from ((f".{name}", value) for name, value in getattr(obj, "__dict__", {}).items())
        yield f"class {type(obj).__name__}", type(obj)


def check_arguments(call: Call) -> None:
    """Raise `TypeError` if the call's arguments don't fit its function's signature."""
    is_plain = isinstance(call.func, FunctionType) and not hasattr(call.func, "__wrapped__")
    if not is_plain:  # a decorator may change the arguments
        return
    count = _leading_arguments(call) + len(call.args)
    code = call.func.__code__
    if count == code.co_argcount and not (call.kwargs or code.co_kwonlyargcount):
        return  # the usual case. Making a signature is a tenth of the cost of packing.
    signature = _signature(call.func)
    try:
        if signature:
            signature.bind(*range(count), **call.kwargs)
    except TypeError as error:
        raise TypeError(f"{call.func.__name__}() can't take these arguments: {error}") from None


def _leading_arguments(call: Call) -> int:
    return 1 if isinstance(call, MapCall) else 0


def _signature(func: Callable[..., Any]) -> inspect.Signature | None:
    # A built-in may have none, and since Python 3.14 an annotation may name what isn't there.
    with suppress(TypeError, ValueError, NameError):
        return inspect.signature(func)
    return None


def labelled(call: Call) -> Iterator[tuple[str, Any]]:
    """Yield each argument of the call and then its function, with labels for error messages."""
    parameters = (_signature(call.func) or inspect.Signature()).parameters.values()
    names = [repr(p.name) for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    for index, value in enumerate(call.args, _leading_arguments(call)):
        name = names[index] if index < len(names) else index
        yield f"argument {name}", value
    for name, value in call.kwargs.items():
        yield f"argument {name!r}", value
    yield f"function {getattr(call.func, '__name__', call.func)}", call.func


class _WithoutOptimizers(KeyedPickler):
    """This pickler leaves optimizers out, to show which tensors the rest of a call holds."""

    def reducer_override(self, obj: Any) -> Any:
        """Replace each optimizer with an empty tuple."""
        if issubclass(type(obj), torch.optim.Optimizer):
            return tuple, ()
        return super().reducer_override(obj)


def check_graphs(packing: Packing) -> None:
    """Warn if a pickled tensor is part of the caller's autograd graph."""
    cut = [t for t in packing.tensors if not t.is_leaf and id(t) not in packing.in_models]
    if cut and torch.is_grad_enabled():
        warn(
            f"a tensor of shape {tuple(cut[0].shape)} in this call is part of the caller's "
            "autograd graph, and gradients will stop at the ranks' copy of it. Compute it inside "
            "the function, or pass tensor.detach() if that is what you mean."
        )


def check_optimizers(
    pickler: Pickler, everything: object, is_imported: Callable[[Any], object]
) -> None:
    """Warn of each optimizer whose parameters belong to nothing else in the call."""
    for optimizer in pickler.packing.optimizers:
        parameters = [p for g in vars(optimizer).get("param_groups", ()) for p in g["params"]]
        ids = set(map(id, parameters))
        if not ids or ids & pickler.packing.in_models or any(map(is_imported, parameters)):
            continue
        rest = pickler.probe(_WithoutOptimizers)
        rest.dump(everything)
        if ids.isdisjoint(map(id, rest.packing.tensors)):
            warn(
                f"the parameters of the {type(optimizer).__name__} optimizer belong to nothing "
                "else in this call, so its steps will change no model. With in_place=False a "
                "returned model is a copy: return the optimizer with it, or create the optimizer "
                "inside the function."
            )
