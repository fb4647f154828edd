"""Gives every rank the first rank's model, one module at a time, so that a sharded one is never whole in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from thunder_core.runtime.jit import compiler_of
from thunder_core.runtime.wrappers import call_with_items
from thunder_distributed import private
from thunder_distributed.collectives import prims
from thunder_distributed.collectives.groups import device_for, require_agreement
from thunder_distributed.sharding import Sharding, record_sharding, shardings_in

Initializer = Callable[[torch.nn.Module], Any]


def unwrapped(module: Any, caller: str) -> torch.nn.Module:
    """The module that `jit` was given. It shares every attribute with what `jit` returned."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"{caller} takes a torch.nn.Module, not {type(module).__name__}")
    compiler = compiler_of(module)
    original = None if compiler is None else getattr(compiler.data.fn, "__self__", compiler.data.fn)
    return original if isinstance(original, torch.nn.Module) else module


def distribute(
    module: torch.nn.Module,
    group: ProcessGroup,
    shardings: dict[torch.Tensor, Sharding],
    device: torch.device | None = None,
    initialize: Initializer | None = None,
) -> None:
    """Give every rank the first rank's parameters and buffers, or its shard of them.

    Parameters change in place, so ties hold, and so does an optimizer that has not yet stepped.
    """
    done = {tensor for tensor, sharding in shardings_in(module).items() if sharding.group is group}
    named = (*module.named_parameters(), *module.named_buffers())
    for name, tensor in named:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet. Call the module once, so that its lazy layers are made")
    shapes = [
        (name, t.shape, t.dtype, t.requires_grad, t.is_meta, t in shardings) for name, t in named if t not in done
    ]
    require_agreement(shapes, group, "The names, shapes, dtypes and requires_grad of parameters and buffers")
    for owner in _children_first(module):
        tensors = [*owner.parameters(recurse=False), *owner.buffers(recurse=False)]
        if any(tensor.is_meta for tensor in tensors):
            _materialize(owner, shardings, device or device_for(group), initialize or _reset)
        for tensor in tensors:
            if tensor not in done:
                done.add(tensor)
                _take_from_first_rank(tensor, group, shardings.get(tensor), device)
        for name, parameter in private.parameters_of(owner).items():
            if parameter in shardings:
                record_sharding(owner, name, shardings[parameter])


def _take_from_first_rank(
    tensor: torch.Tensor, group: ProcessGroup, sharding: Sharding | None, device: torch.device | None
) -> None:
    value = prims.broadcast(tensor.detach().to(device or tensor.device), dist.get_global_rank(group, 0), group)
    tensor.grad = None
    if sharding is None and value.device == tensor.device:
        tensor.detach().copy_(value)  # which keeps its strides, and what shares its memory
    else:
        tensor.data = value if sharding is None else sharding.local(value)


def _children_first(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The order in which constructors end, so that one seed gives the weights that it gives on a real device."""
    for child in module.children():
        yield from _children_first(child)
    yield module


def _reset(owner: torch.nn.Module) -> None:
    """Initialize one module by its `reset_parameters()`."""
    reset = getattr(owner, "reset_parameters", None) or getattr(owner, "_reset_parameters", None)
    if reset is None:
        raise ValueError(
            f"{type(owner).__name__} has tensors on the meta device and no reset_parameters()."
            " Pass fsdp an initialize= that fills one module's own parameters and buffers"
        )
    reset()


@torch.no_grad()
def _materialize(
    owner: torch.nn.Module, shardings: dict[torch.Tensor, Sharding], device: torch.device, initialize: Initializer
) -> None:
    """Give values to a module's own meta tensors. One that has values already, as a tied weight may, keeps them."""
    tables = (private.parameters_of(owner), private.buffers_of(owner))
    places = [(table, name) for table in tables for name in table if table[name] is not None]

    def whole(tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty(shardings.get(tensor, tensor).shape, dtype=tensor.dtype, device=device)
        return torch.nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else empty

    def fill() -> list[torch.Tensor]:
        initialize(owner)
        return [table[name] for table, name in places]  # it may assign as well as write

    filled = call_with_items(places, [whole(table[name]) for table, name in places], fill, (), {})
    for (table, name), value in zip(places, filled):
        if table[name].is_meta:
            torch.utils.swap_tensors(table[name], value)
