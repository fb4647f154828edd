"""Stores: the writes to a trace's arguments, each of which touches just the elements that eager's does.

`functionalize` puts them at the end of the trace, where they cannot fail. `reinplace` moves one up to where the
program made it, if that saves a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_core import BoundSymbol, Symbol, Tag, TensorProxy
from thunder_core.ir.journal import Journal
from thunder_prims import prims
from thunder_prims.prims.views import view_of
from thunder_prims.tags import OperatorTag


@attrs.define(eq=False)
class Store:
    """Marks the lines of one write: its store, and the checks of its indexes."""

    number: int
    roots: list[TensorProxy] = attrs.Factory(list)
    pure_results: set[str] = attrs.Factory(set)  # of the line that gives the changed copy, if that line may raise
    opaque: BoundSymbol | None = None  # the program's own line, if only PyTorch knows what it writes
    is_unseen: bool = True  # nothing has read what it overwrites
    overwrites: bool = True  # it does not read that itself
    is_repeatable: bool = False  # the same holds for every store to its memory, so that all may be made again
    can_move: bool = True
    idle_writes: int = 0  # that follow it in eager: `x[0] += 1` ends by copying the row to itself


def store_of(line: BoundSymbol) -> Store | None:
    """The store that a line is part of, if any."""
    return next((mark for mark in line.marks if isinstance(mark, Store)), None)


after_store = Symbol(
    "after_store",
    lambda value, store, position: view_of(value, value.shape, value.strides),
    "passes.after_store",
    is_prim=True,
    tags={Tag.VIEW, Tag.SHAPE},
    python_impl=lambda value, store, position: value,
)
"""Marks `value` as what an argument holds after a store. It takes the store's number and the position of that root."""


def _note_writes(tensor: torch.Tensor, count: int, is_seen: bool, journal: Journal | None = None) -> None:
    if journal is not None:
        journal.note_writes(tensor, count, [tensor] if is_seen else None)


note_writes = Symbol(
    "note_writes",
    lambda *args: None,
    "passes.note_writes",
    is_prim=True,
    tags={Tag.JOURNALED},
    python_impl=_note_writes,
)
"""Tells the journal of `count` writes to a tensor. With `is_seen`, the journal keeps the old values."""


def record_in_place(line: BoundSymbol, targets: Sequence[TensorProxy], args: Any, kwargs: Any) -> BoundSymbol:
    """A call of the function that the program called in `line`, on other arguments. No executor looks inside it."""
    function: Any = line.spelling or line.sym.python_impl
    tags = line.tags - line.marks - {OperatorTag.SELECTIVE} | {Tag.OPAQUE}
    if len(targets) != 1 or not args or args[0] is not targets[0]:
        function = _after_targets(function)
        args = (tuple(targets), *args)
    name = line.sym.name
    symbol = Symbol(
        name,
        lambda *_: None,
        f"opaque.{name}",
        is_prim=True,
        calls_pytorch=True,
        tags=tags,
        writes=(0,),
        python_impl=function,
    )
    return symbol.bind(*args, output=None, **kwargs)


def _after_targets(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda targets, /, *args, **kwargs: function(*args, **kwargs)


def accumulates(update: BoundSymbol) -> bool:
    """Whether an indexed update adds to the old values."""
    return update.sym in (prims.index_add, prims.scatter_add) or (update.sym is prims.index_put and update.args[3])


def require_valid_indexes(line: BoundSymbol) -> None:
    """Record a check of the indexes of a primitive that updates or gathers. A GPU has only its own assertions."""
    tensor, *rest = line.args
    if tensor.device.type != "cpu":
        return
    if line.sym is prims.index_put:
        for index, size in zip(rest[0], tensor.shape):
            if index is not None:
                prims.require_in_range(index, -size, size)
    else:
        index, dim = rest if line.sym in (prims.take, prims.take_along_axis) else (rest[1], rest[0])
        prims.require_in_range(index, 0, tensor.shape[dim] if tensor.ndim else 1)
