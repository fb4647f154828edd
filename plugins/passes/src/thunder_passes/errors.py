"""Passes that keep eager's errors, and that let a call start again after one."""

from __future__ import annotations

from typing import Any

from thunder_core import (
    BoundSymbol,
    Compilation,
    FusionExecutor,
    Storage,
    Tag,
    TensorProxy,
    Trace,
    names_in,
    prune,
    swap_proxies,
    tensors_among,
    transform,
)
from thunder_core.ir.sizes import example
from thunder_passes.stores import require_valid_indexes
from thunder_passes.views import storages_in
from thunder_prims import prims
from thunder_prims.annotations import is_backward

_GATHERS = (prims.take, prims.take_along_axis)
_READING_A_PART = (prims.slice, prims.as_strided, prims.slice_scatter, prims.as_strided_scatter, *_GATHERS)
_FEW_NUMBERS = 4096


@transform(stage="passes", after=["dce"])
def check_unread_indexes(trace: Trace, compilation: Compilation) -> Trace:
    """Check the indexes or the divisors of a line that is read only in part: a fusion computes only that part."""
    has_fusers = any(isinstance(executor, FusionExecutor) for executor in compilation.executors)
    if not has_fusers or is_backward(trace):
        return trace
    read_whole = names_in(trace.output)
    lines: list[BoundSymbol] = []
    for line in reversed(trace.body):
        for leaf in reversed(list(line.leaves())):
            outs = tensors_among(leaf.flat_proxy_outs)
            is_computed = not outs or Tag.OPAQUE in leaf.tags or Tag.WRITE in leaf.tags
            is_computed |= any(out.name in read_whole and example(out.numel()) > 0 for out in outs)
            if is_computed:
                read_whole |= names_in(leaf.args[1:] if leaf.sym in _READING_A_PART else leaf.flat_proxy_args)
            elif leaf.sym in _GATHERS or (Tag.MAY_RAISE in line.tags and _divides_integers(leaf)):
                lines += reversed(_checks_for(trace, line, leaf))
                read_whole |= names_in(leaf.args[1])
        lines.append(line)
    return trace if len(lines) == len(trace.body) else trace.with_body(reversed(lines))


def _divides_integers(leaf: BoundSymbol) -> bool:
    is_division = leaf.sym in (prims.div, prims.remainder, prims.fmod)
    return is_division and not (leaf.output.is_floating_point() or leaf.output.is_complex())


def _checks_for(trace: Trace, line: BoundSymbol, leaf: BoundSymbol) -> list[BoundSymbol]:
    """The lines that check a primitive's index or divisor. That may be a value inside `line`, so it is made again."""
    values: dict[str, Any] = {}
    with trace.recording(like=leaf) as lines:
        for part in prune(line.leaves(), leaf.args[1], keep=lambda part: False):
            args, kwargs = swap_proxies((part.args, part.kwargs), values)
            values[part.output.name] = part.sym(*args, **kwargs)
        operands = swap_proxies(leaf.args, values)
        if leaf.sym in _GATHERS:
            require_valid_indexes(leaf.replace(args=operands))
        elif isinstance(operands[1], TensorProxy) and operands[1].device.type == "cpu":  # an integer divisor
            prims.require_in_range(prims.eq(operands[1], 0), 0, 1)
    return lines


@transform(stage="passes", after=["reinplace"], before=["dce"], takes_imperative=True)
def journal_effects(trace: Trace) -> Trace:
    """Have the journal record the draws and the effects that come before a line at which the call may start again."""
    body = trace.body
    if is_backward(trace) or not any(line.tags & {Tag.RANDOM, Tag.EFFECT, Tag.WRITE} for line in body):
        return trace
    checks = Tag.BARRIER if trace.assumptions.on_data else Tag.CHECK
    last_check = max((index for index, line in enumerate(body) if checks in line.tags), default=-1)
    last_error = max((index for index, line in enumerate(body) if Tag.MAY_RAISE in line.tags), default=-1)
    draws = [i for i, line in enumerate(body) if Tag.RANDOM in line.tags and Tag.JOURNALED not in line.tags]
    # The others are drawn again if the call starts again after an error, which changes the stream only.
    first_costly = next((index for index in draws if is_costly_draw(body[index])), len(body))
    last_explicit = max((index for index in draws if Tag.EFFECT in body[index].tags), default=-1)
    chosen = {i for i in draws if i < last_check or (i < last_error and (i < first_costly or i <= last_explicit))}
    outside: set[Storage] = set()
    if trace.is_imperative:
        outside = storages_in([arg for arg in tensors_among(trace.args) if not arg.requires_grad])
    for index, line in enumerate(body[: last_error + 1]):
        is_custom_effect = Tag.EFFECT in line.tags and Tag.OPAQUE in line.tags and not line.flat_proxy_outs
        is_write = not outside.isdisjoint(storages_in(line.written))
        if (is_write or (is_custom_effect and index < last_error)) and Tag.RESTORES_ALIASING not in line.marks:
            chosen.add(index)
    last_chosen = max(chosen, default=-1)
    chosen.update(index for index in draws if index < last_chosen)  # an effect may depend on them
    lines = [line.marked(Tag.JOURNALED) if index in chosen else line for index, line in enumerate(body)]
    return trace.with_body(lines) if chosen else trace


def is_costly_draw(line: BoundSymbol) -> bool:
    """Whether a line draws random numbers that cost much to journal: many of them, or a seed for a fusion."""
    if Tag.RANDOM not in line.tags:
        return False
    count = sum(example(out.numel()) for out in tensors_among(line.flat_proxy_outs))
    return line.sym is prims.philox_seed or count > _FEW_NUMBERS
