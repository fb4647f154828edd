"""`ddp` and `fsdp`. Each changes the module in place and returns it, before `jit` or after."""

from __future__ import annotations

import functools
from typing import TypeVar

import torch
from torch.distributed import ProcessGroup

from thunder_distributed.collectives.groups import require_agreement, resolve_group
from thunder_distributed.data_parallel import accumulation
from thunder_distributed.data_parallel.forward import replace_forward, run_forward
from thunder_distributed.data_parallel.plan import FSDPType, Plan
from thunder_distributed.sharding import Sharding, shardings_in
from thunder_distributed.startup import Initializer, distribute, unwrapped

__all__ = ["ddp", "fsdp"]

Module = TypeVar("Module", bound=torch.nn.Module)

_PLAN = "_thunder_plan"


def ddp(module: Module, bucket_size_in_mb: float = 25, *, process_group: ProcessGroup | None = None) -> Module:
    """Make a module data-parallel: every rank keeps all of it, and backward gives each the mean of all gradients."""
    original, group = _checked(module, "ddp", bucket_size_in_mb, process_group, None)
    if any(sharding.group is group for sharding in shardings_in(original).values()):
        raise ValueError("ddp needs another process_group than the one that the module's layers are divided among")
    if any(parameter.is_meta for parameter in original.parameters()):
        raise ValueError("ddp needs parameters with values, and these are on the meta device. fsdp can make them")
    distribute(original, group, {})
    _install(original, Plan(original, group, None, bucket_size_in_mb * 2**20))
    return module


def fsdp(
    module: Module,
    sharding_strategy: FSDPType = FSDPType.ZERO2,
    *,
    bucket_size_in_mb: float = 25,
    process_group: ProcessGroup | None = None,
    device: torch.device | str | None = None,
    initialize: Initializer | None = None,
) -> Module:
    """Shard a module: every rank keeps a part of each parameter, and so of its gradient and its optimizer state.

    A module on the meta device is filled by `initialize(module)`, or else by its `reset_parameters()`.
    """
    if not isinstance(sharding_strategy, FSDPType):
        raise TypeError(f"sharding_strategy is FSDPType.ZERO2 or FSDPType.ZERO3, not {sharding_strategy!r}")
    original, group = _checked(module, "fsdp", bucket_size_in_mb, process_group, sharding_strategy)
    if shardings_in(original):
        raise ValueError("fsdp cannot shard a module that has tensor-parallel layers. Use ddp across their replicas")
    shapes: dict[torch.Tensor, tuple[int, ...]] = {
        p: tuple(p.shape) for p in original.parameters() if not torch.nn.parameter.is_lazy(p) and p.ndim
    }
    shardings = {parameter: Sharding(shape, _first_long_axis(shape), group) for parameter, shape in shapes.items()}
    distribute(original, group, shardings, None if device is None else torch.device(device), initialize)
    _install(original, Plan(original, group, sharding_strategy, bucket_size_in_mb * 2**20))
    return module


def plans_in(module: torch.nn.Module) -> list[Plan]:
    """The plans of the data-parallel modules in `module`, itself included."""
    return [vars(part)[_PLAN] for part in module.modules() if _PLAN in vars(part)]


def _checked(
    module: torch.nn.Module, caller: str, bucket_size: float, group: ProcessGroup | None, strategy: FSDPType | None
) -> tuple[torch.nn.Module, ProcessGroup]:
    original = unwrapped(module, caller)
    if not isinstance(bucket_size, (int, float)) or not bucket_size >= 0:
        raise ValueError(f"bucket_size_in_mb is a number that is not negative, not {bucket_size!r}")
    group = resolve_group(group)
    if plans_in(original):
        raise ValueError(f"{caller} got a module of which ddp or fsdp has already taken all or part. Wrap it once")
    require_agreement((strategy, float(bucket_size)), group, "The strategy and bucket_size_in_mb")
    return original, group


def _first_long_axis(shape: tuple[int, ...]) -> int:
    return next((axis for axis, size in enumerate(shape) if size != 1), 0)


def _install(module: torch.nn.Module, plan: Plan) -> None:
    replace_forward(module, run_forward, plan, module.forward)
    vars(module).update({_PLAN: plan, "no_sync": functools.partial(accumulation.no_sync, plan)})
