"""Brings a trace's symbolic sizes up to date with what has been assumed about them."""

from __future__ import annotations

from typing import Any

from thunder_core.errors import CannotCompile
from thunder_core.ir import statements
from thunder_core.ir.proxies import Proxy, TensorProxy
from thunder_core.ir.sizes import Condition, Size, variables_in
from thunder_core.ir.symbol import BoundSymbol, names_in
from thunder_core.ir.trace import Trace
from thunder_core.pytree import tree_map


def apply_size_equalities(trace: Trace) -> Trace:
    """The trace with the equalities found so far applied, so that executors can tell equal sizes by looking at them."""
    replacements = trace.assumptions.replacements
    if not replacements:
        return trace
    tensors: dict[int, TensorProxy] = {}

    def simplified(value: Any) -> Any:
        if isinstance(value, Size):
            return trace.assumptions.simplified(value)
        if not isinstance(value, TensorProxy):
            return value
        if id(value) not in tensors:
            sizes = (*value.shape, *value.strides, value.offset)
            tensors[id(value)] = value
            if any(variable.name in replacements for variable in variables_in(sizes)):
                shape, strides, offset = tree_map(simplified, (value.shape, value.strides, value.offset))
                tensors[id(value)] = value.replace(shape=shape, strides=strides, offset=offset)
        return tensors[id(value)]

    def is_affected(proxy: Proxy) -> bool:
        return proxy.name in replacements or simplified(proxy) is not proxy

    def simplify(line: BoundSymbol) -> BoundSymbol:
        subsymbols = tuple(map(simplify, line.subsymbols))
        if subsymbols == line.subsymbols and not any(map(is_affected, line.flat_proxy_args + line.flat_proxy_outs)):
            return line
        args, kwargs, output = tree_map(simplified, (line.args, line.kwargs, line.output))
        return line.replace(args=args, kwargs=kwargs, output=output, subsymbols=subsymbols)

    def only_tensors(tree: Any) -> Any:
        return tree_map(lambda leaf: simplified(leaf) if isinstance(leaf, TensorProxy) else leaf, tree)

    with trace.recording():
        return trace.with_body(map(simplify, trace.body), only_tensors(trace.output), args=only_tensors(trace.args))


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
    """The body, with a check of each condition on data that it lacks.

    A condition is recorded once, where it is first assumed. That may be in backward, or in a dropped line.
    """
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
