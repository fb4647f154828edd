"""Brings a trace's symbolic sizes up to date with what has been assumed about them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from thunder_core import statements
from thunder_core.pytree import tree_leaves, tree_map
from thunder_core.sizes import Condition, Size, substitute, variables_in
from thunder_core.symbol import BoundSymbol, tensors_among
from thunder_core.trace import Trace


def settle_sizes(trace: Trace) -> Trace:
    """Apply the equalities found so far, so that executors can tell equal sizes by looking at them."""
    replacements = trace.assumptions.replacements
    if not replacements:
        return trace

    def settled(value: Any) -> Any:
        return substitute(value, replacements) if isinstance(value, Size) else value

    def settle_tensors(values: Iterable[Any]) -> None:
        for tensor in tensors_among(values):  # in place: each stage's description stays true, and gets simpler
            tensor.shape, tensor.strides = tuple(map(settled, tensor.shape)), tuple(map(settled, tensor.strides))
            tensor.offset = settled(tensor.offset)

    def settle(line: BoundSymbol) -> BoundSymbol:
        settle_tensors(line.flat_proxy_outs)
        subsymbols = tuple(map(settle, line.subsymbols))
        if subsymbols == line.subsymbols and not any(arg.name in replacements for arg in line.flat_proxy_args):
            return line
        args, kwargs = tree_map(settled, (line.args, line.kwargs))
        return line.replace(args=args, kwargs=kwargs, subsymbols=subsymbols)

    settle_tensors(tree_leaves(trace.args))
    return trace.with_body(map(settle, trace.body))


def with_assumptions_checked(trace: Trace) -> Trace:
    """Start the trace with a check of all that was assumed about its arguments."""
    conditions = trace.assumptions.conditions
    if not conditions:
        return trace
    everything = Condition(" and ".join(conditions), variables_in(conditions.values()))
    return trace.with_body([BoundSymbol(statements.check, (everything, True), {}, None), *trace.body])
