"""The gradients of the collectives, and of the whole parameters that data parallelism gives a forward pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from thunder_core import GradRule, Symbol, TensorProxy, get_grad, put_grad
from thunder_distributed.collectives import prims
from thunder_distributed.data_parallel import plan_symbols
from thunder_distributed.data_parallel.plan import Plan
from thunder_prims.prims import detach


def _collective(symbol: Symbol, *args: Any, **kwargs: Any) -> Any:
    options = prims.named_arguments(symbol, args, kwargs)
    a = options.pop("a")
    options = {name: value for name, value in options.items() if name not in ("do_async", "skip_clone")}
    out = symbol(a, **options)
    put_grad(a, prims.ADJOINTS[symbol](get_grad(out), a.shape, **options))
    return out


def _put_reduced(plan: Plan, parameters: Sequence[TensorProxy], values: Sequence[TensorProxy], syncs: bool) -> None:
    """Reduce the parameters' gradients. One that this rank did not use takes part too, since another rank may have."""
    members = tuple(index for index, parameter in enumerate(parameters) if parameter.requires_grad)
    grads = tuple(get_grad(values[index], optional=True) for index in members)
    if not syncs:
        plan_symbols.keep_gradients(plan, members, grads)
        return
    for index, grad in zip(members, plan_symbols.reduce_gradients(plan, members, grads)):
        put_grad(parameters[index], grad)


def _replicate(plan: Plan, parameters: Sequence[TensorProxy]) -> Any:
    values = tuple(map(detach, parameters))  # a line for each, so that backward saves only those that it needs
    _put_reduced(plan, parameters, values, syncs=True)
    return values


def _unshard(symbol: Symbol, plan: Plan, shards: Sequence[TensorProxy], syncs: bool) -> Any:
    values = symbol(plan, shards, syncs)
    _put_reduced(plan, shards, values, syncs)
    return values


def _hand_out(plan: Plan, values: Sequence[TensorProxy]) -> Any:
    copies = plan_symbols.hand_out(plan, values)
    grads = [get_grad(copy, optional=True) for copy in copies]
    plan_symbols.begin_backward(plan)
    for value, grad in zip(values, grads):
        put_grad(value, grad)
    return copies


RULES = [
    *(GradRule(symbol, functools.partial(_collective, symbol)) for symbol in prims.ADJOINTS),
    *(GradRule(symbol, functools.partial(_unshard, symbol)) for symbol in plan_symbols.UNSHARDING),
    GradRule(plan_symbols.replicate, _replicate),
    GradRule(plan_symbols.hand_out, _hand_out),
]
