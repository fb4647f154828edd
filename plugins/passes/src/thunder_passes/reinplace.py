"""Puts writes back in place."""

from __future__ import annotations

from typing import Any

from thunder_core import (
    BoundSymbol,
    Compilation,
    Storage,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    prune,
    swap_proxies,
    tensors_among,
    transform,
)
from thunder_core.ir import layout
from thunder_passes.hoisting import hoist_stores
from thunder_passes.views import rebase, storages_in
from thunder_prims import prims


@transform(stage="passes", after=["cse", "remove_casts"], before=["dce"])
def reinplace(trace: Trace, compilation: Compilation) -> Trace:
    """Turn a changed copy into a write to the original, where nothing reads the original's old values any more."""
    return _update_temporaries(hoist_stores(trace, compilation))


def _update_temporaries(trace: Trace) -> Trace:
    """Do each indexed update in place if its operand is a temporary that nothing reads afterwards."""
    if not any(_update_in(line) for line in trace.body):
        return trace
    body = prune(trace.body, trace.output, keep=lambda line: line.has_effect)
    chosen = _choose(trace, body)
    replacements: dict[str, Any] = {}
    with trace.recording() as lines:
        for index, line in enumerate(body):
            line, views = rebase(line, replacements, keep_names=True)
            replacements.update(views)
            if index in chosen:
                replacements[line.output.name] = _write(trace, line)
            else:
                current_builder().record(line)
    return trace.with_body(lines, swap_proxies(trace.output, replacements)) if chosen else trace


def _update_in(line: BoundSymbol) -> BoundSymbol | None:
    """The primitive that gives the line's result as a changed copy of one of the line's arguments."""
    last = line
    while last.subsymbols:
        last = last.subsymbols[-1]
    if last.sym not in prims.IN_PLACE_FORMS or last.output is not line.output or Tag.RESTORES_ALIASING in line.marks:
        return None
    return last if any(last.args[0] is arg for arg in line.flat_proxy_args) else None


def _choose(trace: Trace, body: list[BoundSymbol]) -> set[int]:
    """The positions of the updates to do in place. Only a temporary of the trace's own may change."""
    last_read: dict[Storage, int] = {}
    for index, line in enumerate(body):
        last_read.update((tensor.storage, index) for tensor in tensors_among(line.flat_proxy_args))
    visible = storages_in([trace.args, trace.output])
    chosen = set()
    for index, update in enumerate(map(_update_in, body)):
        if update is not None:
            old = update.args[0]
            new = update.output
            is_free = last_read[old.storage] == index and old.storage not in visible
            is_free = is_free and old.storage not in storages_in(update.args[1:])
            if is_free and layout.same_layout(old.shape, old.strides, new.strides):
                chosen.add(index)
    return chosen


def _write(trace: Trace, line: BoundSymbol) -> TensorProxy:
    """Record the in-place form of an update, and give the tensor that it changes."""
    *preparations, update = line.leaves()
    current_builder().extend(preparations)
    with trace.recording(like=update) as lines:
        prims.IN_PLACE_FORMS[update.sym](*update.args)
    current_builder().extend([line.marked(Tag.REPEATABLE) for line in lines])
    destination: TensorProxy = update.args[0]
    return destination
