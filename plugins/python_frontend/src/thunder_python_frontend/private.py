"""Every use of PyTorch's private API in this package."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch._library import custom_ops
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext

from thunder_torch_ops.private import AtenWatcher

_C: Any = torch._C
_warnings: Any = warnings

# The C functions that `warnings` calls: after a change of its filters, and from Python 3.14 around it.
WARNINGS_LOCKING: tuple[Any, ...]
if sys.version_info >= (3, 14):
    note_changed_filters = _warnings._filters_mutated_lock_held
    WARNINGS_LOCKING = (_warnings._acquire_lock, _warnings._release_lock)
else:
    note_changed_filters = _warnings._filters_mutated
    WARNINGS_LOCKING = ()

TABLES_OF_A_MODULE = ("_parameters", "_buffers", "_modules")  # where its `__getattr__` looks
FORWARD_AD = forward_ad
FORWARD_AD_LEVEL = "_current_level"  # the attribute of `FORWARD_AD` that is negative while it is off

has_function_mode = _C._is_torch_function_mode_enabled
is_any_autocast_enabled = _C._is_any_autocast_enabled
set_grad_enabled = _C._set_grad_enabled
InferenceMode = _C._InferenceMode
current_cuda_device: Any = getattr(_C, "_cuda_getDevice", None)  # only CUDA builds have it
get_attention_order = _C._get_sdp_priority_order
set_attention_order = _C._set_sdp_priority_order
nested_from_mask = torch._nested_tensor_from_mask
is_mask_left_aligned = torch._nested_tensor_from_mask_left_aligned
dict_version = _C._dynamo.guards.dict_version  # a part of the C extension, so this does not import Dynamo

# What these report is part of what every entry guards, so a traced program sees the usual answer.
CONSTANT_QUERIES: dict[Callable[..., Any], Any] = {
    _C._get_tracing_state: None,
    _C._is_tracing: False,
    _C._is_torch_function_mode_enabled: False,
    _C._len_torch_dispatch_stack: 0,
    _C._functorch.is_legacy_batchedtensor: False,
    torch._is_functional_tensor: False,
    _C._log_api_usage_once: None,
}
OVERRIDE_QUERIES = (_C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic)
# Whether cuDNN may run attention depends on these too.
CUDNN_ATTENTION_QUERIES = (
    _C._get_deterministic_algorithms,
    _C._get_deterministic_algorithms_warn_only,
    _C._get_cudnn_enabled,
)
SETTING_QUERIES = (
    _C._get_privateuse1_backend_name,
    _C._is_autocast_available,
    *CUDNN_ATTENTION_QUERIES,
    _C._get_cpu_capability,
    _C._get_warnAlways,
    _C._get_default_device,
    _C._is_fwd_grad_enabled,
)
_FLAGS = {
    **{
        f"_get_{name}": f"_set_{name}"
        for name in (
            "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cudnn_allow_tf32", "cudnn_depthwise_kernel",
            "mkldnn_enabled", "mkldnn_deterministic", "onednn_allow_tf32", "cublas_allow_tf32",
        )
    },
    "_cuda_get_cudnn_benchmark_limit": "_cuda_set_cudnn_benchmark_limit",
    "_get_fp32_precision_getter": "_set_fp32_precision_setter",
}  # fmt: skip
# By name, the getter and the setter of each flag of `torch.backends` that this build has.
BACKEND_FLAGS = {get: (getattr(_C, get), getattr(_C, set_)) for get, set_ in _FLAGS.items() if hasattr(_C, get)}
has_compatible_copy_type = torch._has_compatible_shallow_copy_type
group_tensors = _C._group_tensors_by_device_and_dtype
parse_to = _C._nn._parse_to

# What `torch.func` and dual tensors come down to, by the name of the symbol that stands for each.
TRANSFORM_STEPS = {
    "enter_vmap": _C._functorch._vmap_increment_nesting,
    "exit_vmap": _C._functorch._vmap_decrement_nesting,
    "enter_grad": _C._functorch._grad_increment_nesting,
    "exit_grad": _C._functorch._grad_decrement_nesting,
    "enter_jvp": _C._functorch._jvp_increment_nesting,
    "exit_jvp": _C._functorch._jvp_decrement_nesting,
    "enter_duals": _C._enter_dual_level,
    "exit_duals": _C._exit_dual_level,
    "remove_batch_axis": _C._functorch._add_batch_dim,
    "add_batch_axis": _C._functorch._remove_batch_dim,
    "wrap": _C._functorch._wrap_for_grad,
    "unwrap": _C._functorch._unwrap_for_grad,
    "make_dual": torch._make_dual,
}
# No transform is around a compiled call, so these depend only on the program.
TRANSFORM_QUERIES = (
    _C._are_functorch_transforms_active,
    _C._functorch.peek_interpreter_stack,
    _C._functorch.is_functorch_wrapped_tensor,
    _C._functorch.is_batchedtensor,
)
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten  # they know the registered containers
unpack_dual = torch._unpack_dual
is_forward_mode_enabled, set_forward_mode_enabled = _C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled
is_requires_grad_allowed = _C._functorch.get_inplace_requires_grad_allowed
allow_requires_grad = _C._functorch.set_inplace_requires_grad_allowed


def foreign_mode() -> str | None:
    """Name an active mode or transform that has to see each operator, and so rules out compiled code."""
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd"
    if _C._len_torch_dispatch_stack():
        return "a TorchDispatchMode"
    if _C._is_tracing():
        return "torch.jit.trace"
    for index in range(_C._len_torch_function_stack()):
        if not isinstance(_C._get_function_stack_at(index), DeviceContext):
            return "a TorchFunctionMode"
    return None


def is_in_checkpoint() -> bool:
    """Whether a checkpoint that is not reentrant is running its function, for the first or the second time."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[1], "__module__", None) == "torch.utils.checkpoint"


Dims = Sequence[int | None]


def tensor_matcher(tensors: Sequence[torch.Tensor], shapes: Sequence[Dims], strides: Sequence[Dims]) -> Any:
    """A test that tensors are distinct and like these in all but data. `None` in a shape or strides matches anything.

    It compares dispatch keys as the calling thread has them, so it also notices autocast, inference mode,
    dispatch modes, `torch.func` and `torch.jit.trace`.
    """
    sizes = [list(shape) for shape in shapes]
    steps = [list(stride) for stride in strides]
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=steps).check


def dispatch_keys(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Give each tensor's dispatch keys as the calling thread has them, which is what `tensor_matcher` compares."""
    included = _C._dispatch_tls_local_include_set()
    excluded = _C._dispatch_tls_local_exclude_set()
    return [((_C._dispatch_keys(tensor) | included) - excluded).raw_repr() for tensor in tensors]


def uncompiled_call(module: torch.nn.Module) -> Callable[..., Any]:
    """What calling a module does, hooks included, when no compiler has been installed in it."""
    return module._call_impl


def without_redirection(attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out what has Dynamo trace another function. `functools.wraps` would pass that on to a user's wrapper."""
    return {name: value for name, value in attributes.items() if name != "_torchdynamo_inline"}


def install_call(module: torch.nn.Module, function: Callable[..., Any]) -> None:
    """Make calls of `module` go to `function`, in the way that `Module.compile` does. Copies do not inherit it."""
    module._compiled_call_impl = function


def replicate(module: torch.nn.Module) -> torch.nn.Module:
    """The shallow copy that `DataParallel` gives each device."""
    return module._replicate_for_data_parallel()


def python_kernels(operator: Any) -> list[Callable[..., Any]]:
    """The functions behind an operator that `torch.library.custom_op` has made."""
    name = getattr(operator, "_qualified_op_name", None) if type(operator) is torch._ops.OpOverloadPacket else None
    name = operator.name() if isinstance(operator, torch._ops.OpOverload) else name
    definition = operator if type(operator) is custom_ops.CustomOpDef else custom_ops.OPDEFS.get(name or "")
    return [] if definition is None else [definition._init_fn, *definition._backend_fns.values()]


@functools.cache
def node_named(name: str) -> Any:
    """Make an identity function whose results print with this name as their `grad_fn`."""

    class Named(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
            return leaf.detach()

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
            raise RuntimeError("This tensor was made for a message, and has none of the history that it shows")

    Named._backward_cls.__name__ = name
    return Named


def forget_shown_warnings() -> None:
    """Clear the record of the warnings that are shown only once, as `warnings.catch_warnings` does."""
    _warnings._filters_mutated()


def warning_filters() -> list[Any]:
    """Give the list of filters in force. From Python 3.14 each context may have its own."""
    return _warnings._get_filters() if sys.version_info >= (3, 14) else _warnings.filters


def count_watchers() -> int:
    """Count the dispatch modes that are on in this thread."""
    return torch._C._len_torch_dispatch_stack()


def remove_watchers(kept: int) -> None:
    """Take off the watchers that an interrupt has left on."""
    while count_watchers() > kept:
        torch._C._pop_torch_dispatch_stack(None)


class FunctionWatcher(torch.overrides.TorchFunctionMode):
    """Passes each call of a function of PyTorch's through `handler(function, args, kwargs)`."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(function, args, kwargs or {})


def fake_result(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A custom operator's result without its values, by its fake kernel. Raises if it has none."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._pytree import tree_map_only

    with _python_dispatch._disable_current_modes():
        mode = FakeTensorMode(allow_fallback_kernels=False)
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: mode.from_tensor(tensor.detach()), (args, kwargs))
        with mode:
            return operator(*args, **kwargs)


def has_saved_tensor_hooks() -> bool:
    """Whether hooks on saved tensors are installed, as a checkpoint's are."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_overwritten_saved_tensor(results: Sequence[torch.Tensor]) -> bool:
    """Whether a backward pass from these would find that something which it needs has been written to."""
    pending: list[Any] = [result.grad_fn for result in results]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        pending += (following for following, _ in node.next_functions)
        kind: Any = type(node)
        for name in _saved_attributes(kind):
            try:
                getattr(node, name)
            except RuntimeError as error:
                if "modified by an inplace operation" in str(error):
                    return True
    return False


@functools.cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_") and hasattr(kind, f"_raw{name}")]


IGNORED_BY_POLICIES = torch.utils.checkpoint.SAC_IGNORED_OPS
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
ITEM = torch.ops.aten._local_scalar_dense.default
without_subclass_functions = _C.DisableTorchFunctionSubclass


class DispatchWatcher(AtenWatcher):
    """Passes each ATen call through its handler as it is, since a subclass may implement a composite operator."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(operator, args, kwargs or {})


def wrapper_tensor(kind: type, shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Make a tensor of a subclass that has no memory."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device=device)


def restoring_dispatch_keys() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Make a block in which operators dispatch as they do now, though without autocast."""
    with _C._DisableAutocast():
        keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return functools.partial(_C._ForceDispatchKeyGuard, *keys)


def is_faking() -> bool:
    """Whether a mode of fake tensors is on."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def symbolic_number(node: Any) -> torch.SymInt | torch.SymFloat:
    """Make a `SymInt` or a `SymFloat` of a node."""
    import torch.fx.experimental.sym_node  # which gives the classes their operators

    return torch.SymInt(node) if node.is_int() else torch.SymFloat(node)


def jagged_axis(batch: Any) -> Any:
    """The axis along which the sequences of a jagged tensor differ in length."""
    return batch._ragged_idx


def longest_sequence(batch: Any) -> Any:
    """The greatest length in a jagged tensor, or `None` if that would have to be computed."""
    return batch._maybe_max_seqlen


def like_its_gradient(tensor: Any) -> Any:
    """Make a subclass's tensor with the metadata that it asks its gradient to have. Its values do not matter."""
    if type(tensor).__name__ != "DTensor":
        like = tensor.detach()
        return like.__coerce_tangent_metadata__() if hasattr(like, "__coerce_tangent_metadata__") else like
    from torch.distributed.tensor import Replicate  # its own methods would use up the mask of a partial embedding

    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return tensor.from_local(
        tensor._local_tensor, tensor.device_mesh, placements, shape=tensor.shape, stride=tensor.stride()
    )


def masks_in(values: Iterable[Any]) -> list[Any]:
    """Find the buffers in which `DTensor` keeps the mask of a partial embedding, between two operators."""
    return [value for value in values if type(value).__name__ == "MaskBuffer" and value.refcount]


def release_mask(buffer: Any) -> None:
    """Empty such a buffer. It is cached, so a later call would find it full."""
    buffer.data, buffer.refcount = None, 0


def is_pending(tensor: torch.Tensor) -> bool:
    """Whether it is the result of a collective, which waits for that at its first use."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def wait_for(tensor: Any) -> None:
    """Wait for the collective that fills a tensor, if there is one."""
    if is_pending(tensor) and type(tensor.elem) is torch.Tensor:
        tensor.trigger_wait()
