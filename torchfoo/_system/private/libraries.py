"""This module uses libraries' private APIs, to reach their settings and to pickle their objects."""

import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from importlib.machinery import ModuleSpec
from typing import Any

import cloudpickle.cloudpickle

_HYDRA_SINGLETONS = ("HydraConfig", "JobRuntime", "VersionBase")
_Entries = Iterator[tuple[tuple[Any, ...], Any, Any]]
set_class_state = cloudpickle.cloudpickle._class_setstate


def _items(path: tuple[Any, ...], table: dict[Any, Any], keep: Any = None) -> _Entries:
    return ((path, (key,), value) for key, value in table.items() if not keep or keep(key))


def _hydra(module: Any) -> _Entries:
    path = ("Singleton", "_instances")
    instances = module.Singleton._instances
    return _items(path, instances, lambda cls: cls.__name__ in _HYDRA_SINGLETONS)


def _omegaconf(module: Any) -> _Entries:
    path = ("BaseContainer", "_resolvers")
    resolvers = module.BaseContainer._resolvers
    return _items(path, resolvers, lambda name: not name.startswith("oc."))


def _absl(module: Any) -> _Entries:
    flags = module.FLAGS
    installed = {
        flag.name
        for name, defined in flags.flags_by_module_dict().items()
        if "-packages" in getattr(sys.modules.get(name), "__file__", "")
        for flag in defined
    }
    for name in flags:
        if flags[name].name not in installed or not flags[name].using_default_value:
            yield ("FLAGS", "__flags"), (name,), flags[name]
    if flags.is_parsed():
        yield ("FLAGS",), "__flags_parsed", True


def _gin(module: Any) -> _Entries:
    yield from _items(("_CONFIG",), module._CONFIG)
    for name in ("_REGISTRY", "_CONSTANTS"):
        table = getattr(module, name)
        yield from _items((name, "_selector_map"), table._selector_map, lambda k: k[:4] != "gin.")
        yield (name,), "_selector_tree", table._selector_tree


def _structlog(module: Any) -> _Entries:
    return ((("_CONFIG",), name, value) for name, value in vars(module._CONFIG).items())


def _safe_globals(module: Any) -> _Entries:
    """Yield the globals that have been allowed for `weights_only` loading.

    This leaves out those that torch's own modules add as they load, which a rank would have to
    import.
    """
    for entry in module._marked_safe_globals_set:
        named = entry[0] if isinstance(entry, tuple) else entry
        torchs = ("torch.distributed.", "torch.nested.", "torch._dynamo.")
        if not str(named.__module__).startswith(torchs):
            yield ("_marked_safe_globals_set",), (entry,), True


@functools.cache
def _global_hook_names(module: Any) -> list[str]:
    return [name for name in vars(module) if name.startswith("_global_")]


def _global_hooks(module: Any) -> _Entries:
    for name in _global_hook_names(module):
        table = getattr(module, name)
        if not isinstance(table, dict):
            if table is not None:
                yield (), name, table
        elif table:  # nearly all are empty, and this runs at every call
            yield from (each for each in _items((name,), table) if not _is_ours(each[2]))


def _is_ours(hook: Any) -> bool:
    """Return whether this is a hook of torchfoo's, which each process registers for itself."""
    return str(getattr(hook, "__module__", "")).startswith("torchfoo.")


@functools.cache
def _context_variables(module: Any) -> dict[Any, str]:
    overrides = {name: entry.user_override for name, entry in module._config.items()}
    return {v: name for name, v in overrides.items() if isinstance(v, contextvars.ContextVar)}


def _torch_config(module: Any) -> _Entries:
    unset = sys.modules["torch.utils._config_module"]._UNSET_SENTINEL
    names = _context_variables(module)
    if names:  # newer releases keep their overrides in these
        values = [
            (names[v], value) for v, value in contextvars.copy_context().items() if v in names
        ]
    else:
        values = [(name, entry.user_override) for name, entry in module._config.items()]
    for name, value in values:
        if value is not unset and value != module._config[name].default:
            yield (), name, value


# By module, used only if the caller imported it. Each entry is a path from that module to an
# object, one of its attributes or a `(key,)`, and the value.
STATE: dict[str, Callable[[Any], _Entries]] = {
    "hydra.core.singleton": _hydra,
    "omegaconf.basecontainer": _omegaconf,
    "absl.flags": _absl,
    "gin.config": _gin,
    "structlog._config": _structlog,
    "torch._weights_only_unpickler": _safe_globals,
    "torch.nn.modules.module": _global_hooks,
    "torch.optim.optimizer": _global_hooks,
    "torch.compiler.config": _torch_config,
    "torch._dynamo.config": _torch_config,
    "torch._inductor.config": _torch_config,
    "torch._functorch.config": _torch_config,
}

# Classes, by name so that none is imported.
SINGLETONS = {
    "absl.flags._flagvalues.FlagValues": "absl.flags:FLAGS",
    "loguru._logger.Core": "loguru:logger._core",
}
ABSL_FLAG = "absl.flags._flag.Flag"
OPTUNA_TRIAL = "optuna.trial._trial.Trial"
TRAINERS = (
    "accelerate.accelerator.Accelerator",
    "accelerate.state.AcceleratorState",
    "accelerate.state.PartialState",
    "transformers.trainer.Trainer",
    "lightning.fabric.fabric.Fabric",
    "lightning.pytorch.trainer.trainer.Trainer",
    "pytorch_lightning.trainer.trainer.Trainer",
)
TRAINING_ARGUMENTS = "transformers.training_args.TrainingArguments"
# What `TrainingArguments.device` works out for its own process, and then keeps.
PROCESS_ATTRIBUTES = ("_setup_devices", "__cached__setup_devices", "distributed_state")


def loguru_state() -> tuple[float, dict[str, int], list[tuple[str, bool]]] | None:
    """Return loguru's state, or `None` if it isn't imported.

    That is the least level that a sink takes, the levels' numbers, and what is enabled or disabled.
    """
    if "loguru" not in sys.modules:
        return None
    core = sys.modules["loguru"].logger._core
    levels = {name: level.no for name, level in core.levels.items()}
    return core.min_level, levels, [(name[:-1], on) for name, on in core.activation_list[::-1]]


def class_state(cls: type) -> tuple[dict[str, Any], Any]:
    """Return cloudpickle's state of a class, without pytest's marks and an enum's members."""
    attributes, rest = cloudpickle.cloudpickle._class_getstate(cls)
    attributes.pop("pytestmark", None)  # of no use in a rank, and it would import pytest
    if issubclass(cls, Enum):
        for name in list(attributes):
            bookkeeping = name[0] == name[-1] == "_" and name[:2] != "__"
            if name in cls.__members__ or (bookkeeping and name not in ("_missing_", "_boundary_")):
                del attributes[name]
    return attributes, rest


def member_recipe(member: Any) -> tuple[type, tuple[Any, ...], Any]:
    """Return the type, arguments and value that make an enum's member without its own `__new__`."""
    mixin = member._member_type_
    if mixin.__new__ is object.__new__:
        return object, (), member._value_
    if hasattr(mixin, "__getnewargs__"):
        return mixin, mixin.__getnewargs__(member), member._value_
    return mixin, mixin.__reduce__(member)[1], member._value_


def new_member(cls: Any, *recipe: Any) -> Any:
    """Make an enum's member from a result of `member_recipe`."""
    # An enum of tuples gets its arguments in one more tuple.
    if len(recipe) == 3:
        mixin, args, value = recipe
    else:
        mixin, args, value = recipe[0]
    member = mixin.__new__(cls, *args)
    member._value_ = value
    return member


def loaded_by_pytest(spec: ModuleSpec) -> bool:
    """Return whether pytest's assertion rewriter loads this module."""
    return type(spec.loader).__name__ == "AssertionRewritingHook"


def notebook_cells(namespace: dict[str, Any]) -> list[str]:
    """Return IPython's input history. Its public name, `In`, is one that users overwrite."""
    return namespace.get("_ih") or []


def pytest_explainer() -> Callable[..., str | None] | None:
    """Return the function with which pytest explains a failed comparison, if any."""
    return getattr(sys.modules.get("_pytest.assertion.util"), "_reprcompare", None)


def set_pytest_explainer(explain: Callable[..., str | None]) -> None:
    """Set the function with which pytest explains a failed comparison, if pytest is imported."""
    util = sys.modules.get("_pytest.assertion.util")
    if util:
        util._reprcompare = explain  # type: ignore[attr-defined]


def has_shuffle_buffer(stream: Any) -> bool:
    """Return whether a Hugging Face stream has a shuffle buffer.

    The stream's state lacks the buffer's items, which a resume would lose.
    """
    pending = [getattr(stream, "_ex_iterable", None)]
    while pending:
        node = pending.pop()
        if type(node).__name__ == "BufferShuffledExamplesIterable":
            return True
        if node is not None:
            pending += [getattr(node, "ex_iterable", None), *getattr(node, "ex_iterables", ())]
    return False


PANDAS_FRAME = "pandas.core.generic.NDFrame"


def unshare_frame(frame: Any) -> None:
    """Give a pandas frame its own copy of any memory that it shares until its first write.

    pandas makes that copy itself before it writes, but only in the process that writes. See
    https://pandas.pydata.org/docs/development/copy_on_write.html
    """
    pandas = sys.modules["pandas"]
    if pandas.__version__.startswith("1."):
        return
    if pandas.__version__.startswith("2.") and pandas.options.mode.copy_on_write is not True:
        return
    for block in frame._mgr.blocks:
        if block.refs.has_reference():
            block.values = block.values.copy()
            block.refs = type(block.refs)(block)
