"""Transforms that let this executor's kernels and launches do less."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from thunder_core import BoundSymbol, Executor, Trace, tensors_among, transform
from thunder_prims import prims
from thunder_prims.tags import OperatorTag

APPROXIMATED = frozenset(("exp", "tanh", "erf", "div", "reciprocal", "sqrt"))
"""The primitives that kernels also have in a faster form, for results that are rounded to 16 bits."""

_JUMPS = frozenset(("floor", "ceil", "round", "trunc", "fmod", "remainder"))


def devices_among(executors: Sequence[Executor]) -> set[str]:
    """The type of device that this executor compiles for, if it is among these."""
    return {executor.device_type for executor in executors if executor.name == "triton"}  # type: ignore[attr-defined]


@transform(stage="additional")
def mark_half_precision(trace: Trace, *, executors_list: Sequence[Executor]) -> Trace:
    """Mark the operators that round their results to 16 bits, so that kernels need not compute the other digits.

    It comes before autodiff, so that a value which backward computes again has the mark, and so the same bits.
    """
    devices = devices_among(executors_list)
    lines = [_marked(line) if _keeps_few_digits(line, devices) else line for line in trace.body]
    return trace if all(new is old for new, old in zip(lines, trace.body)) else trace.with_body(lines)


def _marked(line: BoundSymbol) -> BoundSymbol:
    """Mark a line as having half precision.

    A lone bfloat16 tanh loses its casts, so that it gets the hardware's tanh.
    """
    computed = [leaf for leaf in line.leaves() if leaf.sym is not prims.convert_element_type]
    tensors = tensors_among((*line.flat_proxy_args, line.output))
    if [leaf.sym for leaf in computed] == [prims.tanh] and [t.dtype for t in tensors] == [torch.bfloat16] * 2:
        line = line.replace(subsymbols=(computed[0].replace(args=(tensors[0],), output=line.output),))
    return line.marked(OperatorTag.HALF_PRECISION)


def _keeps_few_digits(line: BoundSymbol, devices: set[Any]) -> bool:
    results = tensors_among(line.flat_proxy_outs)
    if not results or not all(
        r.device.type in devices and r.dtype.is_floating_point and r.dtype.itemsize == 2 for r in results
    ):
        return False
    leaves = list(line.leaves())
    names = {leaf.sym.name for leaf in leaves}
    converted = (out for leaf in leaves if leaf.sym.name == "convert_element_type" for out in leaf.flat_proxy_outs)
    truncates = any(not tensor.dtype.is_floating_point for tensor in tensors_among(converted))
    return not names.isdisjoint(APPROXIMATED) and names.isdisjoint(_JUMPS) and not truncates


@transform(stage="finishing", position="first")
def trust_own_results(trace: Trace) -> Trace:
    """Let a fusion skip its checks of the tensors that an earlier one made."""
    made: set[str] = set()
    lines = []
    for line in trace.body:
        trusting = getattr(line.sym.python_impl, "trusting", None) if line.sym.is_fusion else None
        if trusting is not None:
            positions = frozenset(position for position, arg in enumerate(line.args) if arg.name in made)
            made.update(out.name for out in line.flat_proxy_outs)
            line = line.replace(sym=attrs.evolve(line.sym, python_impl=trusting(positions))) if positions else line
        elif not line.is_view:  # an operator may resize what it writes
            made.difference_update(tensor.name for tensor in line.written)
        lines.append(line)
    return trace if all(new is old for new, old in zip(lines, trace.body)) else trace.with_body(lines)
