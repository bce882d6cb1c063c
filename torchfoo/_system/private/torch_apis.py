"""This lists the private APIs of torch's that torchfoo uses, by the feature that needs them.

None is touched as torchfoo is imported. If a release of torch lacks one, only that feature stops.
"""

import functools
import operator

import torch

from torchfoo._errors import LaunchError, warn

_C10D = "distributed.distributed_c10d"

# The names are relative to `torch`.
BY_FEATURE = {
    "several ranks": (
        *(f"{_C10D}._world.{name}" for name in ("pg_names", "pg_group_ranks", "pg_coalesce_state")),
        *(f"{_C10D}._world.{name}" for name in ("default_pg", "group_count")),
        *(
            f"{_C10D}.ProcessGroup.{n}"
            for n in ("_get_backend", "_device_types", "_end_coalescing")
        ),
        f"{_C10D}._get_default_timeout",
        f"{_C10D}._abort_process_group",
        f"{_C10D}.Work._source_rank",
        "_C.DisableTorchFunction",
        "_C._DisableTorchDispatch",
        "cuda._lazy_seed_tracker",
        "overrides._get_current_function_mode_stack",
        *(
            f"Tensor.{n}"
            for n in ("_backward_hooks", "_post_accumulate_grad_hooks", "_make_subclass")
        ),
        *(f"UntypedStorage.{n}" for n in ("_cdata", "_get_shared_fd", "_share_filename_cpu_")),
        *(f"UntypedStorage._new_shared_{kind}_cpu" for kind in ("fd", "filename")),
        *(f"nn.utils.parametrize._inject_{kind}" for kind in ("new_class", "property")),
        "optim.Optimizer._patch_step_function",
        "_utils._validate_loaded_sparse_tensors",
    ),
    "naming the collective that ranks hang in": (
        f"{_C10D}._new_process_group_helper",
        "_C._distributed_c10d.Backend._get_sequence_number_for_group",
        "_C._distributed_c10d._dump_fr_trace_json",
    ),
    "Ranks.map": ("_C._dispatch_get_all_op_names",),
    "make_ddp": (
        *(
            f"_C.{n}"
            for n in ("_current_graph_task_id", "_current_autograd_node", "_storage_Use_Count")
        ),
        *(f"_C._nn.{name}_dense_tensors" for name in ("flatten", "unflatten")),
        "autograd.Variable._execution_engine",
        "_foreach_copy_",
        "Tensor._base",
        "Tensor._version",
    ),
    "make_fsdp": (
        "_C._current_graph_task_id",
        "autograd.Variable._execution_engine",
        "Tensor._base",
    ),
    "make_loader": ("cuda._is_in_bad_fork",),
    "assert_same_training": (
        "nn.modules.batchnorm._BatchNorm",
        "nn.utils.clip_grad._clip_grads_with_norm_",
    ),
    "checkpoints": (
        "TypedStorage._pickle_storage_type",
        "UntypedStorage._cdata",
        "utils.data.DataLoader._get_iterator",
    ),
    "keeping torch.compile out of its hooks": tuple(
        f"_C._dynamo.eval_frame.{name}"
        for name in ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy")
    ),
}

# These can't be looked up in advance, so only the tests show that a release has them.
UNCHECKED = {
    "attributes of instances": (
        *("_parameters", "_buffers", "_modules", "_metadata", "_untyped_storage", "_thread_id"),
        *("_non_persistent_buffers_set", "_compiled_call_impl", "_persistent_workers", "_timeout"),
        *("_torchdynamo_disable", "_dynamo_marked_constant", "_ddp_params_and_buffers_to_ignore"),
    ),
    "in modules that are imported late": (
        *("_get_fsdp_state", "_fsdp_param_group", "_fsdp_param_groups", "_unsharded_param"),
        *("_is_fsdp_managed_module", "_fsdp_flattened", "_is_flat_param", "_fsdp_orig_uid"),
        *(
            "_fsdp_use_orig_params",
            "_MultiProcessingDataLoaderIter",
            "_composable_state",
            "_device",
        ),
        *(
            "_functorch",
            "_module_state_mapping",
            "_apply_to_tensors",
            "_op_dispatcher",
            "_create_c10d_store",
        ),
    ),
    "with a slower way, where one is missing": (
        *(f"_get_cudnn_{n}" for n in ("enabled", "benchmark", "deterministic", "allow_tf32")),
        *(f"_get_cublas_allow_{n}16_reduced_precision_reduction" for n in ("fp", "bf")),
        *("_get_cublas_allow_tf32", "_get_mkldnn_enabled", "_get_fp32_precision_getter"),
    ),
    "only in some builds": (
        *("_cuda_getCurrentRawStream", "_cuda_hasPrimaryContext", "_dump_nccl_trace_json"),
        "_get_process_group_store",
    ),
}


@functools.cache
def _missing_apis_message(feature: str) -> str | None:
    missing = []
    for name in BY_FEATURE[feature]:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            missing.append(f"torch.{name}")
    if not missing:
        return None
    return (
        f"torchfoo doesn't support torch {torch.__version__} for {feature}, since it lacks "
        f"{', '.join(missing)}. Its other features still work. For this one, install a torch from "
        "2.8 to 2.16, or a newer torchfoo"
    )


def require(feature: str) -> None:
    """Raise a `LaunchError` if this torch lacks an API that the feature needs."""
    message = _missing_apis_message(feature)
    if message:
        raise LaunchError(message)


@functools.cache
def has(feature: str) -> bool:
    """Return whether this torch has all that an optional feature needs. If not, warn once."""
    message = _missing_apis_message(feature)
    if message:
        warn(message)
    return message is None
