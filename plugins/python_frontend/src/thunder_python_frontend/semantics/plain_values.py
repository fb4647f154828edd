"""Turns the program's values into plain ones, which C code may read without the tracer."""

from __future__ import annotations

import collections
import decimal
import re
import types
from collections.abc import Callable
from typing import Any

import torch

from thunder_core import NumberProxy, Size
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import (
    MAPPINGS,
    NAMED,
    Address,
    DeferredText,
    SymbolicShape,
    container_base,
    has_type,
    is_array,
    is_atom,
    rebuild_tuple,
)

_SAMPLES: tuple[Any, ...] = ({}, collections.OrderedDict())
VIEWS = tuple(type(view) for sample in _SAMPLES for view in (sample.keys(), sample.values(), sample.items()))


SELF_CONTAINED = (
    *NAMED, types.FunctionType, types.BuiltinFunctionType, types.GenericAlias, types.UnionType,
    re.Pattern, re.Match, decimal.Decimal, str, bytes, int, float,
)  # fmt: skip


def concrete(state: TracingState, value: Any) -> Any:
    """Give a real value in place of a stand-in, and guard that it is the same on every call."""
    kind = type(value)
    if kind is Size:
        return value.__index__()
    if issubclass(kind, NumberProxy):
        return value.specialize()
    if kind is SymbolicShape:
        return torch.Size([concrete(state, size) for size in value])
    if kind is DeferredText:
        return value.function(*plain(state, value.args), **plain(state, value.kwargs))
    if kind is Address:
        return state.externals.guard_address(value)
    return value


def plain(state: TracingState, value: object) -> Any:
    """Give a value that C code may read all of: real, wholly guarded, and with no method of the user's to call."""

    def leaf(item: object) -> Any:
        if is_array(item):
            return state.arrays.readable(item)
        item = concrete(state, item)
        if not has_type(item, (*SELF_CONTAINED, torch.Size)) and not is_atom(item):
            what = "the contents of a tensor" if has_type(item, torch.Tensor) else f"a {type(item).__name__}"
            state.fall_back(f"it hands {what} to a function that is not written in Python")
        return item

    return copy_containers(state, value, leaf)


def copy_containers(state: TracingState, value: Any, leaf: Callable[[Any], Any]) -> Any:
    """Copy nested built-in containers as they are now, and apply `leaf` to everything else."""
    if is_atom(value):
        return value
    kind = type(value)
    if kind is slice:
        return slice(*copy_containers(state, (value.start, value.stop, value.step), leaf))
    if issubclass(kind, tuple):
        return rebuild_tuple(value, [copy_containers(state, item, leaf) for item in tuple.__iter__(value)])
    if kind in VIEWS:
        return [copy_containers(state, item, leaf) for item in value]
    if kind is not container_base(kind):
        return leaf(value)
    items = [copy_containers(state, item, leaf) for item in items_of(state, value)]
    return kind(dict(items)) if kind in MAPPINGS else kind(items)


def items_of(state: TracingState, container: Any) -> list[Any]:
    """List the items of a built-in container, or its key and value pairs, whatever a subclass overrides."""
    if has_type(container, tuple):
        return list(tuple.__iter__(container))
    contents = state.shadows.contents(container)
    base = container_base(type(contents))
    return list(base.items(contents) if base in MAPPINGS else base.__iter__(contents))
