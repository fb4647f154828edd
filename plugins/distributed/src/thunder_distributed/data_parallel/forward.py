"""The `forward` of a data-parallel module: as Python runs it, and as a frontend traces it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_core.runtime.wrappers import call_with_items, passes_on
from thunder_distributed import private
from thunder_distributed.data_parallel import accumulation, plan_symbols, uncompiled
from thunder_distributed.data_parallel.plan import FSDPType, Plan


def replace_forward(module: torch.nn.Module, wrapper: Callable[..., Any], *args: Any) -> None:
    """Put a wrapper around one instance's `forward`. The module keeps its class, and `forward` its signature."""
    vars(module)["forward"] = functools.update_wrapper(functools.partial(wrapper, *args), module.forward, updated=())


def _has_work(plan: Plan, syncs: bool) -> bool:
    if not plan.places:
        return False
    table, name = plan.places[0]
    if not isinstance(table[name], torch.nn.Parameter):  # the module calls itself, or a checkpoint calls it again
        return False
    for (table, name), index in zip(plan.places, plan.holders):
        if table[name] is not plan.parameters[index]:
            raise RuntimeError(
                f"The parameter {plan.names[index]} has been replaced since ddp or fsdp took the module."
                " Copy into it instead, or wrap the module afterwards"
            )
    return plan.strategy is not None or (syncs and torch.is_grad_enabled())


@passes_on
def run_forward(plan: Plan, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a data-parallel module's `forward` as Python."""
    syncs = accumulation.syncs(plan)
    if not _has_work(plan, syncs):
        return forward(*args, **kwargs)
    return uncompiled.call_with_parameters(plan, syncs, forward, args, kwargs)


def _visit_parameters(module: torch.nn.Module | None) -> None:
    """Read every parameter through its module, since a trace names a tensor after the way it was first reached."""
    if module is not None:
        list(private.parameters_of(module).values())
        for child in private.children_of(module).values():
            _visit_parameters(child)


def trace_forward(plan: Plan, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What a frontend traces in place of `run_forward`."""
    _visit_parameters(plan.module)
    syncs = accumulation.syncs(plan)
    if not _has_work(plan, syncs):
        return forward(*args, **kwargs)
    if plan.strategy is None:
        plan_symbols.track(plan, plan.parameters)
        return forward(*args, **kwargs)
    unshard = plan_symbols.unshard_unsaved if plan.strategy is FSDPType.ZERO3 else plan_symbols.unshard
    gathered = unshard(plan, plan.parameters, syncs)
    values = [value if shard.requires_grad else value.detach() for value, shard in zip(gathered, plan.parameters)]
    result = call_with_items(plan.places, [values[index] for index in plan.holders], forward, args, kwargs)
    if plan.strategy is FSDPType.ZERO3:
        plan_symbols.end_of_call(plan)
    return result
