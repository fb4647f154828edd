"""Brings a trace's symbolic sizes up to date with what has been assumed about them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from thunder_core.errors import CannotCompile
from thunder_core.ir import statements
from thunder_core.ir.sizes import Condition, Size, substitute, variables_in
from thunder_core.ir.symbol import BoundSymbol, names_in, tensors_among
from thunder_core.ir.trace import Trace
from thunder_core.pytree import tree_leaves, tree_map


def apply_size_equalities(trace: Trace) -> Trace:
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
    """Check all that was assumed: about the arguments at the start, and about data as soon as it is known."""
    conditions = trace.assumptions.conditions
    if not conditions and not trace.assumptions.on_data:
        return trace
    body = _with_missing_checks(trace)
    if conditions:
        body.insert(0, _check(Condition(" and ".join(conditions), variables_in(conditions.values()))))
    return trace.with_body(body)


def _check(condition: Condition) -> BoundSymbol:
    return BoundSymbol(statements.check, (condition, True), {}, None)


def _with_missing_checks(trace: Trace) -> list[BoundSymbol]:
    """A condition is recorded once, where it is first assumed. That may be in backward, or in a dropped line."""
    checked = {getattr(line.args[0], "text", None) for line in trace.body if line.sym is statements.check}
    missing = [condition for text, condition in trace.assumptions.on_data.items() if text not in checked]
    defined = names_in(trace.args)
    body = []
    effect = None
    for line in trace.body:
        body.append(line)
        defined.update(out.name for out in line.flat_proxy_outs)
        effect = effect if line.is_repeatable else line
        ready = [condition for condition in missing if names_in(condition) <= defined]
        if ready and effect is not None:
            raise CannotCompile(
                f"a size depends on data after {effect.sym.name}, which cannot be repeated", line.location
            )
        body += map(_check, ready)
        missing = [condition for condition in missing if not any(condition is done for done in ready)]
    return body
