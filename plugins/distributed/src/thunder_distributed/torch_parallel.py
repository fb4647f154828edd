"""The Python that is traced in place of the collectives beneath `DTensor`, and of the hooks of `fully_shard`.

The frontend takes the folder of a stand-in for library code, so this module lies at the top of the package.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_core import CannotCompile, get_compile_data
from thunder_core.runtime.wrappers import lend_items
from thunder_distributed import private, stand_ins


def _group(name: Any) -> Any:
    return private.group_named(name) if isinstance(name, str) else name


def all_reduce(input: Any, reduce_op: str, group_name: Any) -> Any:
    """Traced in place of the functional `all_reduce`."""
    return stand_ins.all_reduce(input, reduce_op, _group(group_name))


def all_gather(input: Any, group_size: int, group_name: Any) -> Any:
    """Traced in place of the functional `all_gather_into_tensor`."""
    return stand_ins.all_gather(input, _group(group_name))


def reduce_scatter(input: Any, reduce_op: str, group_size: int, group_name: Any) -> Any:
    """Traced in place of the functional `reduce_scatter_tensor`."""
    return stand_ins.reduce_scatter(input, reduce_op, _group(group_name))


def broadcast(input: Any, src: int, group_name: Any) -> Any:
    """Traced in place of the functional `broadcast`, whose `src` is a rank in the group."""
    group = _group(group_name)
    return stand_ins.broadcast(input, torch.distributed.get_global_rank(group, src), group)


def finished(tensor: Any) -> Any:
    """Traced in place of the functions that wait for a result, since the trace has the wait already."""
    return tensor


def require_that_no_rank_falls_back() -> None:
    """Leave `fully_shard` to its hooks if a rank may run as Python, where it would start other collectives."""
    data = get_compile_data()
    if data is None or data.fallback != "error":
        raise CannotCompile('the hooks of fully_shard are compiled only with fallback="error"')


class _Averaged(torch.autograd.Function):
    """Gives a shard as it is. Its gradient, which is a sum over the shards' ranks, becomes a mean over all ranks."""

    @staticmethod
    def forward(ctx: Any, shard: torch.Tensor, replicas: Any, count: float) -> torch.Tensor:
        ctx.replicas, ctx.count = replicas, count
        return shard.view_as(shard)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        total = grad if ctx.replicas is None else stand_ins.all_reduce(grad, "sum", ctx.replicas)
        return total / ctx.count, None, None


def _gathered(parameter: private.ShardedParameter, divisor: float | None) -> Any:
    shard = parameter.value.to_local()
    dtype = parameter.dtype or shard.dtype
    if shard.is_floating_point():
        shard = shard.to(parameter.reduce_dtype or dtype if shard.requires_grad else dtype)
        if torch.promote_types(shard.dtype, dtype) != shard.dtype:
            raise CannotCompile("fully_shard has a reduce_dtype that is narrower than its param_dtype")
    groups = [group for group in (parameter.shards, parameter.replicas) if group is not None]
    if shard.requires_grad:
        ranks = groups[0].size() * (groups[1].size() if len(groups) > 1 else 1)
        shard = _Averaged.apply(shard, parameter.replicas, divisor or ranks)
    whole = shard
    if parameter.shards is not None:
        axis, length = parameter.axis, parameter.shape[parameter.axis]
        padding = -(-length // parameter.shards.size()) - shard.shape[axis]
        if padding:
            rest = shard.shape[1:] if shard.ndim == len(parameter.shape) else parameter.shape[1:]
            shard = torch.cat([shard.reshape(shard.shape[0], *rest), shard.new_zeros(padding, *rest)])
        whole = stand_ins.all_gather(shard, parameter.shards, dim=axis).narrow(axis, 0, length)
    whole = whole.to(dtype) if whole.is_floating_point() else whole
    if parameter.tensor_parallel is None:
        return whole
    mesh, placements = parameter.tensor_parallel
    like = parameter.value
    return type(like).from_local(whole, mesh, placements, shape=like.shape, stride=like.stride())


def pre_forward(state: Any, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """Traced in place of the hook that gathers a module's parameters. Autodiff derives the reduction."""
    require_that_no_rank_falls_back()
    for group in private.sharded_groups(state):
        if group.unusual is not None:
            raise CannotCompile(f"fully_shard is used with {group.unusual}")
        for parameter in group.parameters:
            table, name = parameter.places[0]
            if table[name] is parameter.value:
                whole = _gathered(parameter, group.divisor)
                lend_items(parameter.places, [whole] * len(parameter.places))
            elif isinstance(table[name], torch.nn.Parameter):
                raise CannotCompile("fully_shard holds gathered parameters. Call the module's reshard() first")
    return private.sharded_inputs(state, args, kwargs)


def post_forward(state: Any, module: torch.nn.Module, input: Any, output: Any) -> Any:
    """Traced in place of the hook that puts the shards back."""
    for group in private.sharded_groups(state):
        for parameter in group.parameters:
            lend_items(parameter.places, [parameter.value] * len(parameter.places))
    return private.sharded_output(state, output)


_COLLECTIVES: dict[str, Callable[..., Any]] = {
    "all_reduce": all_reduce,
    "all_gather_into_tensor": all_gather,
    "reduce_scatter_tensor": reduce_scatter,
    "broadcast": broadcast,
    "wait_tensor": finished,
    "_wrap_tensor_autograd": finished,
}
STAND_INS: dict[Any, Callable[..., Any]] = {
    **{f"{space}::{name}": new for space in private.FUNCTIONAL_NAMESPACES for name, new in _COLLECTIVES.items()},
    private.WRAP_RESULT: finished,
    private.SHARDED_PRE_FORWARD: pre_forward,
    private.SHARDED_POST_FORWARD: post_forward,
}
