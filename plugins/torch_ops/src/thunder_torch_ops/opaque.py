"""Opaque symbols: any PyTorch operator that has no decomposition. PyTorch runs it and differentiates it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from thunder_core import NumberProxy, Size, Symbol, Tag, TensorProxy, tracectx
from thunder_core.ir.proxies import proxy_like
from thunder_core.pytree import tree_leaves, tree_map
from thunder_torch_ops import private
from thunder_torch_ops.autocast import AutocastState
from thunder_torch_ops.definition import path_of
from thunder_torch_ops.dispatch.draws import Draws
from thunder_torch_ops.dispatch.lazy import LazyMemory

__all__ = ["OpaqueCall", "for_proxies", "name_of", "opaque_symbol"]

Positions = tuple[tuple[int, ...], ...]


@attrs.frozen
class OpaqueCall:
    """Calls `function` as the user's program did, but on copies of the tensors that it writes.

    `written` has each one's positions among the leaves of the arguments. Identity cannot tell, since CSE may have
    merged two equal tensors. The copies follow the function's own result.
    """

    function: Callable[..., Any]
    autocast: AutocastState
    written: Positions = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        copies = [leaves[positions[0]].clone() for positions in self.written]
        by_position = {position: copy for positions, copy in zip(self.written, copies) for position in positions}
        replaced = (by_position.get(position, leaf) for position, leaf in enumerate(leaves))
        args, kwargs = tree_map(lambda _: next(replaced), (args, kwargs))
        with contextlib.ExitStack() as contexts:
            for device_type, dtype in self.autocast:
                contexts.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            result = self.function(*args, **kwargs)
        return (result, *copies) if self.written else result


def name_of(function: Any) -> str:
    """The dotted name of a function of PyTorch's, or of an operator."""
    return private.operator_name(function) if private.is_operator(function) else path_of(function)


def opaque_symbol(
    function: Callable[..., Any],
    tags: frozenset[Tag] = frozenset(),
    autocast: AutocastState = (),
    written: Positions = (),
) -> Symbol:
    """Make a symbol that PyTorch runs. `written` are the positions of the arguments that it runs on copies of."""
    path = name_of(function)
    run = OpaqueCall(function, autocast, written) if autocast or written else function
    name = path.removesuffix(".default").rpartition(".")[2].strip("_")
    if written:
        name += "_on_copies"
    # Its id is not that of the decomposed symbol for the same function, whose rules and executors would not fit.
    meta = functools.partial(_meta_by_trial, run)
    return Symbol(
        name,
        meta,
        f"opaque.{path}",
        is_prim=True,
        calls_pytorch=True,
        tags=tags | {Tag.OPAQUE, Tag.MAY_RAISE},
        python_impl=run,
    )


def _meta_by_trial(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Describe an operator's result by running it on ones. A transform or a rule has no examples to run it on."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, TensorProxy):
            shape = [int(size) for size in value.shape]
            return torch.full(shape, value.dtype.is_floating_point, dtype=value.dtype, device=value.device)
        return int(value) if isinstance(value, Size) else value.value if isinstance(value, NumberProxy) else value

    args, kwargs = tree_map(stand_in, (args, kwargs))
    with tracectx(None):
        result = LazyMemory(list, Draws()).run(function, *args, **kwargs)
    inputs = {private.storage_identity(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
    for leaf in tree_leaves(result):
        if not isinstance(leaf, torch.Tensor) or private.storage_identity(leaf) in inputs:
            raise NotImplementedError(
                f"{name_of(function)} can be traced only in a jitted function, and not on proxies"
            )
    return tree_map(proxy_like, result)


def for_proxies(name_or_function: Any) -> Symbol | None:
    """What a proxy uses for a method or a function that the language does not define."""
    function = getattr(torch.Tensor, name_or_function, None) if isinstance(name_or_function, str) else name_or_function
    return opaque_symbol(function) if callable(function) else None
