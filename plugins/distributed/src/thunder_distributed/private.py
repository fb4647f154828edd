"""Every use of PyTorch's private API in this package."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree

all_leaves = _pytree.tree_leaves  # it knows the containers that libraries register, such as a model's output
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
zero_each = torch._foreach_zero_
multiply_each = torch._foreach_mul_
divide_each = torch._foreach_div_


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which a module's attributes find its parameters. Unlike `setattr`, it takes any tensor."""
    return module._parameters


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its buffers."""
    return module._buffers


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its submodules."""
    return module._modules


def version_of(tensor: torch.Tensor) -> int:
    """A count of the writes to a tensor."""
    return 0 if tensor.is_inference() else tensor._version


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Have `callback` called when the backward pass that is running has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(parameter: torch.Tensor) -> bool:
    """Whether the backward pass that is running adds to `parameter.grad`. `torch.autograd.grad` does not."""
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its way of saying that `torch.autograd.grad` captures this gradient
        return False


def leaves_used_since(first: Any, results: Iterable[torch.Tensor]) -> set[torch.Tensor]:
    """The leaves that `results` get their history from through nodes that this thread has made after node `first`."""
    start = first._sequence_nr()
    pending = [result.grad_fn for result in results]
    seen = set()
    leaves = set()
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen or node._sequence_nr() <= start:
            continue
        seen.add(node)
        if isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
            leaves.add(node.variable)
        pending += (parent for parent, _ in node.next_functions)
    return leaves


FUNCTIONAL_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd")
WRAP_RESULT = "torch.distributed._functional_collectives:_maybe_wrap_tensor"
SHARDED_PRE_FORWARD = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._pre_forward"
SHARDED_POST_FORWARD = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._post_forward"
PLACEMENTS = tuple(filter(None, [getattr(getattr(torch._C, "_distributed", None), "Placement", None)]))


def group_named(name: Any) -> Any:
    """The process group that a functional collective names."""
    return torch._C._distributed_c10d._resolve_process_group(name)


class ShardedParameter:
    """What `fully_shard` knows of one parameter."""

    def __init__(self, record: Any) -> None:
        where, mesh = record._module_info, record.mesh_info
        owners = zip((where.module, *where.shared_modules), (where.param_name, *where.shared_param_names))
        self.places = [(module._parameters, name) for module, name in owners]
        self.value = record.sharded_param
        self.shape = record._orig_size  # on this rank, once it is gathered
        self.axis = record.fsdp_placement.dim
        self.shards = getattr(mesh, "shard_process_group", None)
        self.replicas = getattr(mesh, "replicate_process_group", None)
        self.dtype = record.mp_policy.param_dtype
        self.reduce_dtype = record.mp_policy.reduce_dtype
        spec = None
        if record.is_dtensor:
            spec = getattr(record, "_unsharded_dtensor_spec", None) or record._tp_spec
        self.tensor_parallel = None if spec is None else (spec.mesh, spec.placements)


class ShardedGroup:
    """The parameters that `fully_shard` gathers together. `unusual` names a setting that only its hooks know."""

    def __init__(self, group: Any) -> None:
        self.parameters = [ShardedParameter(record) for record in group.fsdp_params]
        self.divisor = group.gradient_divide_factor
        settings = {
            "set_requires_gradient_sync(False)": not (group.reduce_grads and group.all_reduce_grads),
            "an offload_policy": type(group.offload_policy).__name__ != "OffloadPolicy",
            "set_all_reduce_hook()": group._all_reduce_hook is not None,
            "set_reduce_scatter_unused_params()": getattr(group, "reduce_scatter_unused_params", False),
            "dp_mesh_dims": getattr(group.mesh_info, "is_spmd_mesh", False),
            "a subclass that gathers itself": any(
                hasattr(each.value._local_tensor, "fsdp_pre_all_gather") for each in self.parameters
            ),
        }
        self.unusual = next((name for name, is_set in settings.items() if is_set), None)


def sharded_groups(state: Any) -> list[ShardedGroup]:
    """The groups of one call of `fully_shard`."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [ShardedGroup(group) for group in groups if group is not None]


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    from torch.distributed.utils import _apply_to_tensors

    if dtype is None:
        return tree
    return _apply_to_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)


def sharded_inputs(state: Any, args: Any, kwargs: Any) -> Any:
    """Move and cast the arguments of a sharded module, as its hook does."""
    if state._device.type != "cpu" and state._is_root is not False:
        args, kwargs = _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(state._device), (args, kwargs))
    return _cast((args, kwargs), state._mp_policy.param_dtype if state._mp_policy.cast_forward_inputs else None)


def sharded_output(state: Any, output: Any) -> Any:
    """Cast the result of a sharded module, as its hook does."""
    return _cast(output, state._mp_policy.output_dtype)
