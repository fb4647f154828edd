"""Runs symbols on real tensors, outside any trace, so that every stage of a program is Python that runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_core.executors.ranking import get_always_executors
from thunder_core.ir.context import tracectx
from thunder_core.ir.proxies import proxy_like
from thunder_core.ir.symbol import Symbol
from thunder_core.ir.trace import Trace
from thunder_core.pipeline.claiming import transform_for_execution
from thunder_core.plugins import registry
from thunder_core.pytree import tree_leaves, tree_map

__all__ = [
    "call_eagerly", "run_in_order",
]  # fmt: skip


def trace_on_proxies(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Trace, list[torch.Tensor]]:
    """The trace of a function that calls symbols, and the tensors that are its arguments."""
    tensors = list({id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}.values())
    trace = Trace(grad_enabled=torch.is_grad_enabled())
    with trace.recording() as lines:
        proxies = {id(tensor): proxy_like(tensor) for tensor in tensors}
        trace.args = tuple(proxies.values())
        args, kwargs = tree_map(lambda leaf: proxies.get(id(leaf), leaf), (args, kwargs))
        output = function(*args, **kwargs)
    return trace.with_body(lines, output), tensors


def run_in_order(trace: Trace) -> Callable[..., Any]:
    """A function that runs the lines one by one in PyTorch, under whatever grad mode its caller has."""
    trace = trace.with_body(trace.body, is_imperative=True)
    return transform_for_execution(trace, get_always_executors()).python_callable()


def _is_pytorchs(symbol: Symbol) -> bool:
    """Whether it stands for a function of PyTorch, which takes more than its decomposition does."""
    return registry().language("torch").functions.get(symbol.python_impl) is symbol


def call_eagerly(symbol: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(symbol, Symbol) and symbol.python_impl and (symbol.language is None or _is_pytorchs(symbol)):
        return symbol.python_impl(*args, **kwargs)
    trace, tensors = trace_on_proxies(symbol, args, kwargs)
    function = run_in_order(trace)
    with tracectx(None):
        return function(*tensors)
