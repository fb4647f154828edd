"""Records draws from Python's own generators as lines of a computation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from thunder_core import AnyProxy, IntegerProxy, Symbol, Tag, Trace, current_builder
from thunder_core.ir.journal import Journal
from thunder_core.ir.proxies import number_proxy
from thunder_core.pytree import tree_leaves, tree_map


def draw_with(function: Callable[..., Any], generator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a method of `random.Random` on a generator."""
    return function(generator, *args, **kwargs)


def draw(*call: Any, journal: Journal | None = None) -> Any:
    """Make a draw, or take its result from the journal if the call has made it before."""
    return draw_with(*call) if journal is None else journal.once(draw_with, *call)


def _symbol(*tags: Tag) -> Symbol:
    return Symbol("draw", draw, "python.draw", is_prim=True, tags={Tag.RANDOM, Tag.JOURNALED, *tags}, python_impl=draw)


_draw_floats = _symbol()
_draw_integers = _symbol(Tag.BARRIER)  # a new variable of symbolic sizes may appear in any later shape


def record_draw(
    trace: Trace,
    function: Callable[..., Any],
    generator: AnyProxy,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    example: Any,
) -> Any:
    """Record a call that gives a number, a list of numbers or `None`, as it gave `example`."""
    output = tree_map(lambda value: None if value is None else number_proxy(value), example)
    has_integers = any(isinstance(leaf, IntegerProxy) for leaf in tree_leaves(output))
    symbol = _draw_integers if has_integers else _draw_floats
    current_builder().record(symbol.bind(function, generator, args, kwargs, output=output))
    return tree_map(lambda leaf: leaf.as_size() if isinstance(leaf, IntegerProxy) else leaf, output)
