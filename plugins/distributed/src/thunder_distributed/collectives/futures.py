"""Transforms that place each collective's `wait`.

Between the first and the last of them there are no futures: a collective is one line from a tensor to a tensor.
"""

from __future__ import annotations

from typing import Any

from thunder_core import BoundSymbol, Tag, Trace, names_in, tensors_among, transform
from thunder_distributed.collectives import prims


def _is_collective(line: BoundSymbol) -> bool:
    return line.sym in prims.ADJOINTS


def _with(line: BoundSymbol, output: Any, **changes: Any) -> BoundSymbol:
    arguments = prims.named_arguments(line.sym, line.args, line.kwargs)
    args = tuple(changes.get(name, value) for name, value in arguments.items())
    return line.replace(args=args, kwargs={}, output=output)


def _opened(lines: list[BoundSymbol]) -> list[BoundSymbol]:
    """The lines, with the collectives that a composite holds brought to the top."""
    result = []
    for line in lines:
        hides_one = Tag.COLLECTIVE in line.tags and line.subsymbols and line.sym.executor is None
        result += _opened(list(line.subsymbols)) if hides_one else [line]
    return result


@transform(stage="autodiff", position="first")
def join_futures(trace: Trace) -> Trace:
    """Merge each collective that a transform has started with its later `wait`."""
    if not any(Tag.COLLECTIVE in line.tags for line in trace.bound_symbols):
        return trace
    body = _opened(trace.body)
    results = {line.args[0].name: line.output for line in body if line.sym is prims.wait}
    if len(results) < sum(line.sym is prims.wait for line in body):
        raise RuntimeError("A future gives its tensor once, and this trace waits for one twice")
    lines = []
    for line in body:
        if isinstance(line.output, prims.FutureProxy):
            line = _with(line, results.get(line.output.name, line.output.like), do_async=False, skip_clone=False)
        if line.sym is not prims.wait:
            lines.append(line)
    return trace.with_body(lines) if lines != trace.body else trace


@transform(stage="passes", position="last")
def split_collectives(trace: Trace) -> Trace:
    """Give each collective a `wait` of its own."""
    if not any(Tag.COLLECTIVE in line.tags for line in trace.bound_symbols):
        return trace
    lines = []
    for line in _opened(trace.body):
        if _is_collective(line) and not isinstance(line.output, prims.FutureProxy):
            future = prims.FutureProxy(line.output)
            lines.append(_with(line, future, do_async=True))
            line = line.replace(sym=prims.wait, args=(future,), kwargs={})
        lines.append(line)
    return trace.with_body(lines) if lines != trace.body else trace


@transform(stage="finishing", position="first")
def sink_waits(trace: Trace) -> Trace:
    """Move each `wait` down to the line that needs its result, or that overwrites what its collective is sending."""
    if not any(line.sym.id == prims.wait.id for line in trace.bound_symbols):
        return trace
    body = trace.body
    makers = {out.name: line for line in body for out in line.flat_proxy_outs}
    read = names_in([trace.output, [line.flat_proxy_args for line in body]])
    lines: list[BoundSymbol] = []
    sinking: dict[BoundSymbol, set[Any]] = {}
    for line in body:
        if line.sym.id == prims.wait.id and line.output.name in read:  # an unread one stays, which frees its buffers
            sent = tensors_among(makers[line.args[0].name].flat_proxy_args)
            sinking[line] = {line.output.name, *(tensor.storage for tensor in sent)}
            continue
        touched = {arg.name for arg in line.flat_proxy_args} | {tensor.storage for tensor in line.written}
        # What follows an effect in Python, such as a hook, may write to anything.
        is_opaque = Tag.EFFECT in line.tags and not str(line.sym.id).startswith("distributed.")
        for wait in [wait for wait, stops in sinking.items() if is_opaque or not stops.isdisjoint(touched)]:
            del sinking[wait]
            lines.append(wait)
        lines.append(line)
    return trace.with_body([*lines, *sinking])


TRANSFORMS = [join_futures, split_collectives, sink_waits]
