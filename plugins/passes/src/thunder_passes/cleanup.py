"""Passes that remove work: dead lines, repeated lines, idle views and casts, and tensors that are no longer needed."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from thunder_core import (
    BoundSymbol,
    Proxy,
    Tag,
    TensorProxy,
    Trace,
    get_compile_option,
    names_in,
    prune,
    tensors_among,
    transform,
)
from thunder_core.ir import layout
from thunder_core.ir.sizes import Expression, known_same_shape
from thunder_core.ir.symbol import UNDROPPABLE
from thunder_core.ir.trace import with_deletions
from thunder_passes.views import rebase, storages_in
from thunder_prims import prims
from thunder_prims.dtypes import can_skip_cast
from thunder_prims.tags import OperatorTag

__all__ = ["cse", "dce"]

_UNIQUE = (UNDROPPABLE | {Tag.RANDOM, Tag.OPAQUE, Tag.RESTORES_ALIASING, Tag.LEAF}) - {Tag.MAY_RAISE}


@transform(stage="passes", after=["cse", "remove_casts"], takes_imperative=True)
def dce(trace: Trace) -> Trace:
    """Drop the lines that neither the result nor an effect needs."""
    body = trace.body
    kept = prune(
        body, trace.output, keep=lambda line: line.has_effect or (trace.is_imperative and not line.flat_proxy_outs)
    )
    return trace if len(kept) == len(body) else trace.with_body(kept)


def _key(value: Any) -> Any:
    """A hashable form of an argument, equal only for arguments that give the same result."""
    if isinstance(value, Proxy):
        return value.name
    if isinstance(value, (tuple, list)):
        return type(value), *map(_key, value)
    if isinstance(value, dict):
        return dict, *((name, _key(item)) for name, item in value.items())
    if isinstance(value, slice):
        return slice, *map(_key, (value.start, value.stop, value.step))
    if isinstance(value, (Expression, int, float, complex, str)):
        return type(value), repr(value)  # 1, 1.0 and True are equal, and so are the zeros
    return type(value), value if type(value).__module__ == "torch" else id(value)


def _is_idle_view(line: BoundSymbol) -> bool:
    """Whether a line makes a view with the same shape and layout as its base."""
    if len(line.flat_proxy_args) != 1 or not isinstance(line.output, TensorProxy) or not line.is_view:
        return False
    base = line.flat_proxy_args[0]
    view = line.output
    harmless = all(leaf.sym.module == "prims" for leaf in line.leaves())
    return (
        harmless
        and isinstance(base, TensorProxy)
        and known_same_shape((*view.shape, view.offset), (*base.shape, base.offset))
        and layout.same_layout(view.shape, view.strides, base.strides)
    )


def _observable(trace: Trace) -> set[Any]:
    """The memory that leaves the trace or is written. Two such tensors stay two, however equal they are."""
    return storages_in([trace.output, [line.written for line in trace.body]])


@transform(stage="passes")
def cse(trace: Trace) -> Trace:
    """Compute equal values once."""
    if trace.is_imperative:  # the pipeline skips it then, but a user's transform may call it
        return trace
    observable = _observable(trace)
    results = names_in(trace.output)
    first_seen: dict[Hashable, BoundSymbol] = {}
    replacements: dict[str, Any] = {}
    lines = []
    for line in trace.body:
        if line.flat_proxy_outs and _UNIQUE.isdisjoint(line.tags) and results.isdisjoint(names_in(line.output)):
            swapped = line.replace(subsymbols=()).swap(replacements)
            if _is_idle_view(line):
                replacements[line.output.name] = swapped.flat_proxy_args[0]
                continue
            if observable.isdisjoint(storages_in(line.flat_proxy_outs)):
                outs = [(out.dtype, _key(out.strides)) for out in tensors_among(line.flat_proxy_outs)]
                operator = line.sym, OperatorTag.HALF_PRECISION in line.marks  # which may change its last bits
                earlier = first_seen.setdefault((operator, _key((swapped.args, swapped.kwargs)), *outs), line)
                if earlier is not line:
                    pairs = zip(line.flat_proxy_outs, earlier.flat_proxy_outs)
                    replacements.update((out.name, replacements.get(same.name, same)) for out, same in pairs)
                    continue
        lines.append(_with_replacements(line, replacements))
    return trace.with_body(lines) if replacements else trace


def _with_replacements(line: BoundSymbol, replacements: dict[str, Any]) -> BoundSymbol:
    """The line with its arguments replaced. Its results keep their names, and views follow their new base."""
    if not any(arg.name in replacements for arg in line.flat_proxy_args):
        return line
    line, views = rebase(line, replacements, keep_names=True)
    replacements.update(views)
    return line


@transform(stage="passes", before=["cse"])
def remove_casts(trace: Trace) -> Trace:
    """Shorten chains of casts. One that rounds stays, unless `lossy_casts` is set."""
    lossy = bool(get_compile_option("lossy_casts"))
    observable = _observable(trace)
    sources: dict[str, TensorProxy] = {}
    replacements: dict[str, Any] = {}
    lines = []
    changed = False
    for line in (_with_replacements(line, replacements) for line in trace.body):
        leaves = list(line.leaves()) if len(line.subsymbols) <= 1 else []
        if len(leaves) == 1 and leaves[0].sym is prims.convert_element_type and Tag.RESTORES_ALIASING not in line.marks:
            middle = leaves[0].args[0]
            result = line.output
            source = sources.get(middle.name)
            if source is not None and can_skip_cast(source.dtype, middle.dtype, result.dtype, lossy):
                changed = True
                middle = source
                same = source.dtype == result.dtype and layout.same_layout(source.shape, source.strides, result.strides)
                if same and result.storage not in observable:
                    replacements[result.name] = source
                    continue
                line = leaves[0].replace(args=(source, result.dtype))
            sources[result.name] = middle
        lines.append(line)
    return trace.with_body(lines) if changed else trace


@transform(stage="passes", before=["remove_casts"], takes_imperative=True)
def decompose(trace: Trace) -> Trace:
    """Replace each line by its primitives, if `only_execute_prims` is set."""
    if not get_compile_option("only_execute_prims"):
        return trace
    return trace.with_body(leaf for line in trace.body for leaf in line.leaves())


@transform(stage="finishing")
def free_dead_tensors(trace: Trace) -> Trace:
    """Delete each tensor after its last use, so that the next lines can have its memory."""
    return trace.with_body(with_deletions(trace, trace.body))
