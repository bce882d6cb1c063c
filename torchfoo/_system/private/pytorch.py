"""Every use of a private API of torch's is in this file. `torch_apis.py` lists those APIs."""

import functools
import gc
import importlib
import json
import math
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed.distributed_c10d as c10d

from torchfoo._system.private import torch_apis

# The first optimizer or DDP imports this, which costs as much as torch itself.
DYNAMO = "torch._dynamo"
# What some releases of torch import in a process's first training step, at 8 ms a rank.
LAZY_IMPORTS = ("torch.profiler._cupti_monitor",)
_DYNAMOS_GLOBALS = (
    *("___", "__builtins_dict__", "__compiled_fn", "__import_", "__resume_at"),
    *("__gen_rand_values", "__warnings_warn_wrapper"),
)
_OPTIMIZERS_GLOBALS = vars(sys.modules[torch.optim.Optimizer.__module__])
_OWN_HOOK = "torchfoo"  # its key in a tensor's table of hooks, where torch's keys are numbers
_next_private_name = 10**9  # torch names a group by a count
# In the unsharded parameter, FSDP2 notes a number that is unique only in its own process.
FSDP_MARK = "_fsdp_orig_uid"


def groups() -> dict[str, Any]:
    """Return the groups that this rank is in, by name. A name is the same in every rank."""
    return {name: group for group, name in list(c10d._world.pg_names.items())}


def members(group: Any) -> list[int]:
    """Return the global ranks of a group's members."""
    return list(c10d._world.pg_group_ranks.get(group, ()))


def store_of(group: Any) -> Any:
    """Return a group's store."""
    if hasattr(group, "get_group_store"):  # torch 2.8 lacks it
        return group.get_group_store()
    return c10d._get_process_group_store(group)


def backend_for(group: Any, device: torch.device) -> Any:
    """Return a group's backend for this device, or `None`."""
    with suppress(RuntimeError):  # a group that is written in Python has none
        return group._get_backend(device)
    return None


def backends(group: Any) -> list[Any]:
    """Return a group's distinct backends."""
    found = (backend_for(group, device) for device in group._device_types)
    return list({backend.name(): backend for backend in found if backend}.values())


def sequence_number(backend: Any) -> int:
    """Return how many operations a backend has posted, or 0 if it doesn't count them."""
    try:
        return backend._get_sequence_number_for_group()
    except (RuntimeError, AttributeError):  # the backend doesn't count
        return 0


def source_of(work: Any) -> int:
    """Return the rank that a receive got its message from."""
    return work._source_rank()


def timeout_of(backend: Any) -> float:
    """Return a backend's timeout in seconds, or infinity if it shows none."""
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    return timeout.total_seconds() if timeout else math.inf


# A group's method that posts a batch of sends and receives, and gives their one `Work`.
BATCH_METHOD = "_end_coalescing"


def is_batching(group: Any) -> bool:
    """Return whether `batch_isend_irecv` holds this group's messages back, to post as one."""
    return group in c10d._world.pg_coalesce_state


def nccl_name() -> str:
    """Return the name of the nccl backend that is in use. From torch 2.15 that is a new one."""
    names = {backend.name() for group in groups().values() for backend in backends(group)}
    return "nccl2" if "nccl2" in names else "nccl"


def _flight_record(backend: str, entries: bool) -> dict[str, Any]:
    """Return what the flight recorder of this backend holds. Each has its own."""
    name = "_dump_nccl_trace_json" if backend == "nccl" else "_dump_fr_trace_json"
    dump = getattr(torch._C._distributed_c10d, name, None)
    # torch 2.8 and 2.9 read the recorder's size at its first use, and that is set with the group.
    if not (dump and groups()):
        return {}
    if backend != "nccl2":
        # Asked for the active entries alone, nccl's would leave out one that is still connecting.
        return json.loads(dump(entries, backend == "gloo"))
    with suppress(TypeError):  # torch 2.14's takes no backend
        return json.loads(dump(entries, False, backend=backend))
    return {}


def unfinished_statuses(backend: str) -> list[object]:
    """Return the flight recorder's status of each group that has unfinished operations.

    This is quick, and changes whenever an operation ends. It may list a group that is in fact done.
    """
    return [
        status
        for status in _flight_record(backend, entries=False).get("pg_status", {}).items()
        if status[1]["last_enqueued_collective"] != status[1]["last_completed_collective"]
    ]


class Entry(NamedTuple):
    """An entry describes one collective in the flight recorder."""

    group: str
    number: int
    timeout: float
    name: str
    elements: int  # of its inputs
    dtype: str
    is_done: bool


def width_of(dtype: str) -> int:
    """Return a dtype's size in bytes, given the flight recorder's name for it."""
    names = {"Byte": "uint8", "Char": "int8", "ComplexFloat": "cfloat", "ComplexDouble": "cdouble"}
    return getattr(torch, names.get(dtype, dtype.lower()), torch.uint8).itemsize


def recorded_collectives(backend: str) -> list[Entry]:
    """Return the collectives in the flight recorder, oldest first.

    These are gloo's unfinished ones, or all of nccl's, for which the recorder queries CUDA events.
    """
    entries = _flight_record(backend, entries=True).get("entries", ())
    latest = {entry["process_group"][0]: entry["pg_id"] for entry in entries}  # names are reused
    found = []
    for entry in entries:
        group = entry["process_group"][0]
        (maker, _, name) = entry["profiling_name"].partition(":")
        if maker == backend and entry["pg_id"] == latest[group] and not entry["is_p2p"]:
            timing = entry["collective_seq_id"], entry["timeout_ms"] / 1000
            inputs = sum(map(math.prod, entry["input_sizes"])), "".join(entry["input_dtypes"][:1])
            is_done = entry["retired"] or entry["state"] == "completed"  # gloo only retires
            found.append(Entry(group, *timing, name.strip("_"), *inputs, is_done))
    return found


def splits() -> tuple[str, int] | None:
    """Return the default group's name and the number of groups begun, if each is split from it."""
    world: Any = c10d._world.default_pg
    if world and world.bound_device_id:
        return (world.group_name, c10d._world.group_count)
    return None


def group_being_made(frame: FrameType | None) -> tuple[str, list[int], float] | None:
    """Return the name, members and timeout of the subgroup that `new_group` is connecting."""
    while frame and frame.f_globals is vars(c10d):
        if frame.f_code.co_name == "_new_process_group_helper":
            given = frame.f_locals
            ranks = given.get("global_ranks_in_group")
            if ranks:
                return given["group_name"], list(ranks), given["timeout"].total_seconds()
        frame = frame.f_back
    return None


@contextmanager
def default_timeout(seconds: float | None) -> Iterator[None]:
    """Set torch's default timeout for new groups in this block.

    Subgroups and device meshes that set no timeout get torch's default, not their parent's:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/distributed_c10d.py#L836
    """
    original = c10d._get_default_timeout
    if seconds is not None:
        c10d._get_default_timeout = lambda backend: timedelta(seconds=seconds)
    try:
        yield
    finally:
        c10d._get_default_timeout = original


@contextmanager
def replacing_default_group(group: Any, applies: Callable[[], bool]) -> Iterator[None]:
    """Make `group` the default one in this block, for the threads in which `applies()` holds.

    Other ranks know nothing of the groups that are made meanwhile, so those get names of their own.
    """
    global _next_private_name
    world: Any = type(c10d._world)
    original = world.default_pg
    shared_count = c10d._world.group_count
    world.default_pg = original.getter(lambda self: group if applies() else original.fget(self))
    c10d._world.group_count = _next_private_name
    try:
        yield
    finally:
        _next_private_name = c10d._world.group_count
        c10d._world.group_count = shared_count
        world.default_pg = original


def new_group_of_one(backend: str) -> Any:
    """Make a group in which this rank is rank 0 of 1, without waiting for any other rank."""
    world: Any = c10d._world.default_pg
    bound_device = world.bound_device_id
    world.bound_device_id = None  # with one, a new group is a split that every rank must enter
    try:
        group: Any = c10d.new_group([world.rank()], backend=backend, use_local_synchronization=True)
    finally:
        world.bound_device_id = bound_device
    c10d._world.pg_group_ranks[group] = {0: 0}
    return group


@contextmanager
def checking_operations(check: Callable[[Any], object]) -> Iterator[None]:
    """Call `check` with the group of each collective, send and receive, even one from C++.

    Those all go through torch's dispatcher, where no other kernel has this key.
    """
    key = torch.DispatchKey.BackendSelect

    def kernel(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
        if boxed is not None:  # the group comes ahead of any other such argument
            check(c10d.ProcessGroup.unbox(boxed))
        return getattr(torch.ops.c10d, name).default.redispatch(keys.remove(key), *args, **kwargs)

    library = torch.library.Library("c10d", "IMPL")
    try:
        for name in _operation_names():
            library.impl(name, functools.partial(kernel, name), key.name, with_keyset=True)
        yield
    finally:
        del library  # which takes its kernels back


@functools.cache
def _operation_names() -> list[str]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return [name for space, _, name in names if space == "c10d"]


_served_port: int | None = None


def use_existing_store(port: int) -> None:
    """Make `init_process_group` connect to the store on this port from now on, and not serve it.

    torch's variable for that holds for every port, and for the programs that a rank starts:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/rendezvous.py#L188
    """
    global _served_port
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    original = rendezvous._create_c10d_store

    def create_store(
        hostname: str, port: int, rank: int, world_size: int, timeout: timedelta, *more: Any
    ) -> Any:
        if port != _served_port:
            return original(hostname, port, rank, world_size, timeout, *more)
        return torch.distributed.TCPStore(hostname, port, world_size, False, timeout)

    if _served_port is None:
        rendezvous._create_c10d_store = create_store
    _served_port = port


def invalidate_meshes() -> None:
    """Make the meshes of an earlier default group unequal to any new one.

    DTensor's caches are keyed by mesh, and would give a new mesh the old one's groups. They can't
    simply be cleared, since each of autograd's threads has its own. Equality is defined in
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/device_mesh.py#L682
    """
    if "torch.distributed.tensor" in sys.modules:
        kind = torch.distributed.device_mesh.DeviceMesh
        for mesh in (each for each in gc.get_objects() if type(each) is kind):
            mesh._thread_id = -id(mesh)  # one of the fields that equality compares
        with suppress(AttributeError):  # torch 2.8 doesn't compare the meshes in a list of tensors
            dispatcher = sys.modules["torch.distributed.tensor"].DTensor._op_dispatcher
            dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()


def avoid_earlier_group_names(earlier_runs: int) -> None:
    """Start torch's count of groups above that of earlier runs.

    Groups are named by a count, and one would find an earlier group's keys in the store:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/distributed_c10d.py#L5486
    """
    c10d._world.group_count = 10000 * earlier_runs


def skip_frames_of(*funcs: Any) -> None:
    """Stop dynamo from compiling these or what they call, unless it is tracing their caller."""
    if not torch_apis.has("keeping torch.compile out of its hooks"):
        return
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for func in funcs:
        frames.set_code_exec_strategy(func.__code__, frames._FrameExecStrategy(skip, skip))


def hide_from_dynamo(func: Any) -> None:
    """Do what `torch.compiler.disable` does, without importing dynamo."""
    skip_frames_of(func)
    func._torchdynamo_disable = True


_has_full_graph_step = False


def has_full_graph_step() -> bool:
    """Return whether this process has compiled an optimizer's step with `fullgraph=True`."""
    return _has_full_graph_step


def _tracer() -> Any:
    return sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()


def is_compiling_full_graph() -> bool:
    """Return whether dynamo is tracing with `fullgraph=True`, which allows no graph break."""
    return _tracer().one_graph


def wrap_traced_step(around: Callable[[], AbstractContextManager[None]]) -> None:
    """Have the graph that dynamo is tracing, which has an optimizer's step, run in `around()`."""
    global _has_full_graph_step
    _has_full_graph_step = True
    tracer = _tracer()
    backend = tracer.output.compiler_fn

    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        graph = backend(*args, **kwargs)

        def run(*inputs: Any) -> Any:
            with around():
                return graph(*inputs)

        return run

    tracer.output.compiler_fn = compile_graph


# This is `torch.compiler.assume_constant_result`, without its import of dynamo.
for _func in (is_compiling_full_graph, wrap_traced_step):
    vars(_func)["_dynamo_marked_constant"] = True


def is_in_nested_step() -> bool:
    """Return whether the `optimizer.step()` that runs this hook was called by another's."""
    frame: FrameType | None = sys._getframe(1)
    steps = 0
    while frame:
        # torch runs the hooks in a wrapper around `step`, which `profile_hook_step` makes.
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/optimizer.py#L508
        steps += frame.f_code.co_name == "wrapper" and frame.f_globals is _OPTIMIZERS_GLOBALS
        frame = frame.f_back
    return steps > 1


def backward_id() -> int | None:
    """Return the id of the backward pass that this thread is working on, if any."""
    task = torch._C._current_graph_task_id()
    return None if task < 0 else task


def queue_callback(callback: Callable[[], None]) -> None:
    """Have autograd call `callback` at the end of the current backward pass, as DDP does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_compiled_autograd() -> bool:
    """Return whether compiled autograd runs this backward pass, which drops queued callbacks."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)


def current_autograd_node() -> Any:
    """Return the node that this thread is running. A reentrant pass ends inside one."""
    return torch._C._current_autograd_node()


def current_stream_id(tensor: torch.Tensor) -> int | None:
    """Return the current stream of the tensor's GPU. The public way takes ten times as long."""
    return None if not tensor.is_cuda else torch._C._cuda_getCurrentRawStream(tensor.get_device())


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Join tensors in one dimension, with a loop in C++. A lone contiguous one isn't copied."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def unflatten_into(tensors: list[torch.Tensor], flat: torch.Tensor) -> None:
    """Copy the parts of `flat` back into the tensors that `flatten` joined, with loops in C++."""
    parts = torch._C._nn.unflatten_dense_tensors(flat, tensors)
    # torch gives an empty tensor's part the shape (0,).
    if any(not each.numel() for each in tensors):
        parts = [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]
    torch._foreach_copy_(tensors, parts)


def has_hidden_alias(tensor: torch.Tensor) -> bool:
    """Return whether another tensor has this one's storage, though this one isn't a view."""
    storage = tensor.untyped_storage()  # on torch 2.8, it counts only while it is held
    users = torch._C._storage_Use_Count(storage._cdata)
    return users > 2 and tensor._base is None  # the storage's Python object counts as one


def is_data_parallel_wrapper(module: torch.nn.Module) -> bool:
    """Return whether this is a wrapper of torch's DDP or of the first FSDP."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return isinstance(module, (torch.nn.parallel.DistributedDataParallel, fsdp))


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    """Return whether either FSDP shards this module's own parameters."""
    return "_is_fsdp_managed_module" in module.__dict__


def is_fsdp1_shard(parameter: torch.Tensor) -> bool:
    """Return whether the first FSDP has flattened this parameter, or has made it."""
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def is_local_batch_norm(module: torch.nn.Module) -> bool:
    """Return whether this is a BatchNorm of any kind that takes its statistics within a rank."""
    is_batch_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
    return is_batch_norm and not isinstance(module, torch.nn.SyncBatchNorm)


@contextmanager
def observing_clipping(observe: Callable[[Any, float, Any], None]) -> Iterator[None]:
    """Have `clip_grad_norm_` pass its parameters, `max_norm` and total norm to `observe`.

    Replacing the public function would miss the modules that have imported it by name.
    """
    module: Any = torch.nn.utils.clip_grad
    original = module._clip_grads_with_norm_

    def clip(parameters: Any, max_norm: float, total_norm: Any, *args: Any) -> None:
        observe(parameters, max_norm, total_norm)
        original(parameters, max_norm, total_norm, *args)

    module._clip_grads_with_norm_ = clip
    try:
        yield
    finally:
        module._clip_grads_with_norm_ = original


def has_ddp_settings(module: torch.nn.Module) -> bool:
    """Return whether a library has told torch's DDP to ignore some of the module's tensors."""
    return bool(getattr(module, "_ddp_params_and_buffers_to_ignore", None))


def abort_group() -> None:
    """Abort all process groups.

    Destroying an nccl group waits for collectives that a failed peer will never join.
    """
    c10d._abort_process_group()


def is_cuda_lost_to_fork() -> bool:
    """Return whether this process was forked from one that had started CUDA."""
    return torch.cuda._is_in_bad_fork()


def recomputing_with_default_generator() -> AbstractContextManager[None]:
    """Have code that is compiled in this block recompute dropout with the GPU's default generator.

    Under activation checkpointing torch otherwise gives it private ones, which no seed reaches:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/_functorch/config.py#L372
    """
    config = importlib.import_module("torch._functorch.config")
    return config.patch(graphsafe_rng_functionalization=False)


def pending_cuda_seeding() -> tuple[object, int | None]:
    """Return the last seeding call that waits for CUDA to start, and its seed if it names one."""
    calls = [call[0] for call in torch.cuda._lazy_seed_tracker.get_calls() if call]
    if not calls:
        return None, None
    cells = dict(zip(calls[-1].__code__.co_freevars, calls[-1].__closure__ or (), strict=True))
    if "seed" not in cells:  # as for `seed_all`
        return calls[-1], None
    return calls[-1], cells["seed"].cell_contents


def default_device_type() -> str:
    """Return the type of the default device, without making a CUDA context.

    `torch.get_default_device` makes a tensor to learn the index, and so a CUDA context:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/__init__.py#L1234
    """
    modes = torch.overrides._get_current_function_mode_stack()[::-1]
    if not modes:
        return "cpu"
    kind = getattr(sys.modules.get("torch.utils._device"), "DeviceContext", ())
    return next((mode.device.type for mode in modes if isinstance(mode, kind)), "cpu")


def backend_flags() -> tuple[Any, ...]:
    """Return the values behind the flags of `torch.backends`, which are quicker to read.

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/backends/cuda/__init__.py
    """
    core: Any = torch._C
    precision = core._get_fp32_precision_getter
    return (
        core._get_cudnn_enabled(),
        core._get_cudnn_benchmark(),
        core._get_cudnn_deterministic(),
        core._get_cudnn_allow_tf32(),
        core._get_mkldnn_enabled(),
        core._get_cublas_allow_tf32(),
        core._get_cublas_allow_fp16_reduced_precision_reduction(),
        core._get_cublas_allow_bf16_reduced_precision_reduction(),
        precision("generic", "all"),
        *[precision("cuda", operation) for operation in ("all", "matmul", "conv", "rnn")],
    )


def storage_identity(storage: torch.UntypedStorage) -> int:
    """Return a number that identifies a storage, which tied tensors share.

    Its address won't do: empty storages all have the same.
    """
    return storage._cdata


def untyped(storage: Any) -> tuple[torch.UntypedStorage, torch.dtype]:
    """Return the untyped storage behind any storage, and its dtype.

    Tensors are always rebuilt from a `TypedStorage`, whose public methods all warn.
    """
    if isinstance(storage, torch.UntypedStorage):  # of a newer dtype, such as float8
        return storage, torch.uint8
    return storage._untyped_storage, storage.dtype


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """Wrap a storage in a `TypedStorage`, without torch's deprecation warning."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def shared_handle(storage: torch.UntypedStorage) -> int | tuple[Any, ...] | None:
    """Return the descriptor or name behind a `share_memory_()` storage, or `None`.

    torch's own reducer hands a descriptor out once, from a thread that never ends.
    """
    if storage.device.type != "cpu" or not storage.is_shared() or not storage.nbytes():
        return None
    try:
        fd = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:
        by_name = torch.multiprocessing.get_sharing_strategy() == "file_system"
        return storage._share_filename_cpu_() if by_name else None
    return fd if fd >= 0 else None  # a mapped file says it is shared, too


def open_shared(handle: int | tuple[Any, ...], size: int) -> torch.UntypedStorage:
    """Open the shared storage that a result of `shared_handle` names."""
    if isinstance(handle, int):
        return torch.UntypedStorage._new_shared_fd_cpu(handle, size)  # type: ignore[attr-defined]
    return torch.UntypedStorage._new_shared_filename_cpu(*handle)


def version(tensor: torch.Tensor) -> int:
    """Return the count of a tensor's in-place changes, or 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def hooks(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the user's hooks on a tensor, by their attribute. torch's pickling drops them."""
    after = tensor._post_accumulate_grad_hooks
    if after and _OWN_HOOK in after:
        after = OrderedDict((key, hook) for key, hook in after.items() if key != _OWN_HOOK)
    return {"_backward_hooks": tensor._backward_hooks, "_post_accumulate_grad_hooks": after}


def set_hooks(tensor: torch.Tensor, name: str, table: dict[Any, Any]) -> None:
    """Replace what `hooks` gives under `name`. The table stays, since its handles refer to it."""
    if getattr(tensor, name) is None:
        setattr(tensor, name, OrderedDict())
    existing = getattr(tensor, name)
    for key in existing.keys() - {_OWN_HOOK}:
        del existing[key]
    existing.update(table)


def set_own_hook(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None] | None) -> None:
    """Set or remove torchfoo's post-accumulate hook, which `hooks` leaves out.

    Unlike `register_post_accumulate_grad_hook`, this takes a frozen or a lazy parameter.
    """
    with without_modes():
        if hook is None:
            (parameter._post_accumulate_grad_hooks or {}).pop(_OWN_HOOK, None)
            return
        if parameter._post_accumulate_grad_hooks is None:
            parameter._post_accumulate_grad_hooks = OrderedDict()
        parameter._post_accumulate_grad_hooks[_OWN_HOOK] = hook


class without_modes:
    """Keep tensor subclasses, and modes like `FakeTensorMode`, from running code in this block.

    It is entered several times for each tensor of a call, and a class is quicker than a generator.
    """

    def __enter__(self) -> None:
        self.guards: Any = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()
        self.guards[0].__enter__()
        self.guards[1].__enter__()

    def __exit__(self, *error: object) -> None:
        self.guards[1].__exit__(*error)
        self.guards[0].__exit__(*error)


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Return the dicts in which `Module.to` and sharding replace a module's tensors."""
    return [vars(module)[name] for name in ("_parameters", "_buffers") if name in vars(module)]


def module_tables(module: torch.nn.Module) -> list[Any]:
    """Return the containers in which torch keeps a module's tensors, layers and hooks."""
    return [value for name, value in _attributes(module).items() if name in _table_names()]


def users_attributes(module: torch.nn.Module) -> list[Any]:
    """Return a module's layers, and the values of the attributes that torch hasn't made."""
    own = _attributes(module)
    others = (value for name, value in own.items() if name not in _table_names())
    return [*others, *own.get("_modules", {}).values()]


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    return object.__getattribute__(module, "__dict__")


@functools.cache
def _table_names() -> set[str]:
    return {name for name, each in vars(torch.nn.Module()).items() if isinstance(each, dict | set)}


def fsdp_modules() -> list[Any]:
    """Return all modules that `fully_shard` has been applied to, in this process."""
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = list(getattr(registry, "_module_state_mapping", ()))
    return [module for module in modules if hasattr(type(module), "reshard")]


@contextmanager
def without_fsdp(sharded: list[Any]) -> Iterator[None]:
    """Remove the class, attributes and hooks that FSDP2 gave these modules, for this block."""
    with ExitStack() as undo:
        for module in {part for each in sharded for part in each.modules()}:
            attributes = vars(module)
            tables = [v for k, v in attributes.items() if "_hooks" in k and isinstance(v, dict)]
            # A hook has the same key in each table that says something of it.
            hook_keys = [key for table in tables for key in table if _is_fsdp_hook(table[key])]
            for table in tables:
                undo.enter_context(_without_keys(table, hook_keys))
            # `make_fsdp` sets the last on a module that is on the meta device.
            marks = "__composable_api", "_is_fsdp_managed", "_fsdp_use_orig_params", "to_empty"
            undo.enter_context(
                _without_keys(attributes, [name for name in attributes if name.startswith(marks)])
            )
        for module in sharded:
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = type(module).__bases__[-1]
        yield


def _is_fsdp_hook(hook: Any) -> bool:
    wrapped = getattr(hook, "hook", hook)  # as a hook of `load_state_dict` is
    home = str(getattr(wrapped, "__module__", ""))
    return home.startswith("torch.distributed.fsdp") or home.endswith((".fsdp", ".unfilled"))


@contextmanager
def _without_keys(table: dict[Any, Any], keys: list[Any]) -> Iterator[None]:
    original = dict(table)
    for key in keys:
        table.pop(key, None)
    try:
        yield
    finally:
        table.clear()
        table.update(original)


def offloaded_parameters(module: torch.nn.Module) -> set[int]:
    """Return the ids of the module's sharded parameters that FSDP2 keeps on the CPU."""
    groups = (group for part in module.modules() for group in fsdp_groups(part))
    return {id(p.sharded_param) for group in groups for p in group.fsdp_params if p.offload_to_cpu}


def fsdp_groups(module: Any) -> list[Any]:
    """Return the groups of parameters that FSDP2 gathers for this module itself."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))  # torch 2.8


def filling_in_gradients(group: Any, note: Callable[[Any, dict[Any, bool]], None]) -> None:
    """Have an FSDP2 group reduce zeros for each trained parameter that this rank hasn't used.

    FSDP2 reduces only the gradients that a rank has, so ranks that use different parameters would
    mix theirs up. Its own `set_reduce_scatter_unused_params` is missing in torch 2.8, and makes
    zeros of the wrong dtype after `no_sync`. Before each reduction, `note` gets the group's mesh,
    and whether this rank has used each sharded parameter. See `post_backward` in
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py
    """
    original = group.post_backward

    def post_backward(*args: Any) -> None:
        if not all(hasattr(each, "_unsharded_param") for each in group.fsdp_params):
            return  # its module has never run, and torch would fail under `no_sync`
        trained = [each for each in group.fsdp_params if each.sharded_param.requires_grad]
        if group.reduce_grads and trained:
            note(group.mesh_info.mesh, _fill_in_gradients(trained))
        original(*args)

    group.post_backward = post_backward


def _fill_in_gradients(trained: list[Any]) -> dict[Any, bool]:
    # After `no_sync`, torch 2.13 has the gradients in this attribute. torch 2.16 keeps `.grad`.
    accumulated = [vars(each).get("unsharded_accumulated_grad") for each in trained]
    has_accumulated = any(each is not None for each in accumulated)
    used = {}
    for each, earlier in zip(trained, accumulated, strict=True):
        full = each._unsharded_param
        used[each.sharded_param] = earlier is not None or full.grad is not None
        if not used[each.sharded_param]:
            full.grad = torch.zeros_like(full, dtype=getattr(full, "grad_dtype", None))
        if has_accumulated and earlier is None:  # all gradients of one reduction need one dtype
            each.to_accumulated_grad_if_needed()
    return used


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply `change` to each tensor, in the containers that FSDP2 enters to cast inputs."""
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(change, value)


def has_context(gpu: int) -> bool:
    """Return whether this process has a CUDA context on this GPU. Asking makes none."""
    return torch._C._cuda_hasPrimaryContext(gpu)  # type: ignore[attr-defined]


def is_view(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is a view of another."""
    return tensor._base is not None


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Return the module's own dict of parameters.

    Unlike `setattr`, the dict takes a tensor that isn't a `Parameter`.
    """
    return module._parameters


def members_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the module's own tables of parameters and of children, which is quick."""
    return module._parameters, module._modules


def saved_storage_id(storage: Any, key: str, size: int) -> tuple[Any, ...]:
    """Return `torch.save`'s id for the record `key`, of `size` bytes and this storage's type."""
    if isinstance(storage, torch.UntypedStorage):
        return "storage", torch.UntypedStorage, key, "cpu", size
    kind = getattr(torch, storage._pickle_storage_type())
    return "storage", kind, key, "cpu", size // storage.dtype.itemsize


def compiled_in_place(model: torch.nn.Module) -> dict[str, Any]:
    """Return the attribute that `model.compile()` sets as a dict, which is empty if it hasn't."""
    compiled = vars(model).get("_compiled_call_impl")
    return {} if compiled is None else {"_compiled_call_impl": compiled}


def new_leaf(kind: type, data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Return a leaf tensor of class `kind` that shares the memory of `data`.

    A subclass's own `__new__` may want other arguments, and `as_subclass` makes a view.
    """
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def is_parametrized(model: torch.nn.Module) -> bool:
    """Return whether the module has parametrizations."""
    has_prefix = type(model).__name__.startswith("Parametrized")  # quicker than torch's own test
    return has_prefix and torch.nn.utils.parametrize.is_parametrized(model)


def new_parametrized(kind: Any, names: list[str]) -> torch.nn.Module:
    """Return an empty model with these parametrized tensors.

    The public way would initialize them.
    """
    model = kind.__new__(kind)
    torch.nn.utils.parametrize._inject_new_class(model)
    for name in names:
        torch.nn.utils.parametrize._inject_property(model, name)
    return model


def hooked_classes(kind: type) -> list[type]:
    """Return the classes in an optimizer's MRO whose `step` runs hooks.

    An optimizer's class gets a `step` that runs hooks when its first instance is made:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/optim/optimizer.py#L561
    """
    return [cls for cls in kind.__mro__ if hasattr(vars(cls).get("step"), "hooked")]


def new_optimizer(kind: Any, hooked: list[Any]) -> torch.optim.Optimizer:
    """Return an empty optimizer, after making the `hooked` classes run hooks.

    They must be hooked before a scheduler's wrapper finds `step`.
    """
    for cls in hooked:
        cls.__new__(cls)._patch_step_function()
    return kind.__new__(kind)


def without_orig_mod(key: str) -> str:
    """Return a state dict's key without `_orig_mod`.

    `torch.compile` keeps the module as a child, whose name gets into the keys of its state.
    """
    return re.sub(r"(?<![^.])_orig_mod(\.|$)", "", key).rstrip(".")


def renamed(weights: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """Return a module's state dict with its keys renamed, in its metadata too.

    The metadata has the layers' versions by name, which their loading consults.
    """
    result: Any = OrderedDict((rename(key), value) for key, value in weights.items())
    if hasattr(weights, "_metadata"):
        result._metadata = {rename(key): value for key, value in weights._metadata.items()}
    return result


def release_sparse_tensors() -> None:
    """Empty the list in which torch keeps every unpickled sparse tensor, as `torch.load` does."""
    torch._utils._validate_loaded_sparse_tensors()


def resume_within(loader: Any, context: AbstractContextManager[None]) -> None:
    """Have a loader resume from its loaded state inside `context`.

    A `StatefulDataLoader` takes up its loaded state at its next `iter()`, with no hook there.
    """

    def get_iterator() -> Any:
        del loader._get_iterator
        with context:
            return loader._get_iterator()

    if getattr(loader, "next_iter_state", None) is not None:
        loader._get_iterator = get_iterator


def is_iterator_of_persistent_workers(obj: object) -> bool:
    """Return whether this is the iterator of a `DataLoader` with persistent workers."""
    is_iterator = type(obj).__name__ == "_MultiProcessingDataLoaderIter"
    return is_iterator and vars(obj).get("_persistent_workers", False)


def persistent_buffers(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """Return the module's own persistent buffers, with their names.

    `state_dict` would tell too, but runs hooks, and takes ten times as long.
    """
    attributes = vars(module)
    buffers = attributes.get("_buffers")
    if not buffers:
        return []
    caches = attributes.get("_non_persistent_buffers_set", ())
    return [(name, tensor) for name, tensor in buffers.items() if name not in caches]


def is_dynamos_global(name: str) -> bool:
    """Return whether dynamo adds this global to a compiled function's module, in each process."""
    return name.startswith(_DYNAMOS_GLOBALS)


def has_compiled() -> bool:
    """Return whether `torch.compile` has been applied to anything in this process."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(backends.values())  # `torch.compiler.disable` leaves `None` there
