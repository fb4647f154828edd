"""Runs symbols on real tensors, outside any compiled program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_core.executors.ranking import get_always_executors
from thunder_core.ir.builder import tracectx
from thunder_core.ir.proxies import proxy_like
from thunder_core.ir.trace import Trace
from thunder_core.pipeline.claiming import transform_for_execution
from thunder_core.pytree import tree_leaves, tree_map

__all__ = ["call_eagerly", "imperative_callable", "imperative_trace"]


def imperative_trace(trace: Trace) -> Trace:
    """A finished trace that runs these lines one by one, unfused, under whatever grad mode its caller has."""
    return transform_for_execution(trace.with_body(trace.body, is_imperative=True), get_always_executors())


def imperative_callable(trace: Trace) -> Callable[..., Any]:
    """The function of `imperative_trace`."""
    return imperative_trace(trace).python_callable()


def call_eagerly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function of proxies on real tensors: trace it, and run the lines one by one."""
    tensors = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
    trace = Trace(grad_enabled=torch.is_grad_enabled())
    with trace.recording() as lines:
        proxies = {key: proxy_like(tensor) for key, tensor in tensors.items()}
        trace.args = tuple(proxies.values())
        args, kwargs = tree_map(lambda leaf: proxies.get(id(leaf), leaf), (args, kwargs))
        output = function(*args, **kwargs)
    run = imperative_callable(trace.with_body(lines, output))
    with tracectx(None):
        return run(*tensors.values())
