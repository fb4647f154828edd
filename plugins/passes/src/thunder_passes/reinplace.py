"""Puts writes back in place.

Writing one token to a cache of megabytes takes microseconds in place, and a millisecond as a copy and a store.
"""

from __future__ import annotations

from typing import Any

from thunder_core import BoundSymbol, Tag, TensorProxy, Trace, layout, transform
from thunder_core.proxies import Storage
from thunder_core.symbol import swap_proxies, tensors_among
from thunder_passes.views import rebase, storages_in
from thunder_prims import prims

_UPDATES = {*prims.IN_PLACE_TWINS, prims.slice_scatter}


@transform(stage="passes", after=["dce"])
def reinplace(trace: Trace) -> Trace:
    """Turn a changed copy into a write to the original, where nothing reads the original's old values any more."""
    if trace.in_order or not any(_update_in(line) for line in trace.body):
        return trace
    body = trace.body
    chosen, stores = _choose(trace, body)
    replacements: dict[str, Any] = {}
    with trace.recording() as lines:
        for index, line in enumerate(body):
            if index in stores:
                continue
            line, views = rebase(line, replacements, keep_names=True)
            replacements.update(views)
            if index in chosen:
                replacements[line.output.name] = _write(trace, line)
            else:
                trace.record(line)
    output = swap_proxies(trace.output, replacements)
    return trace.with_body(lines, output) if chosen else trace


def _update_in(line: BoundSymbol) -> BoundSymbol | None:
    """The primitive that gives the line's result as a changed copy of one of the line's arguments."""
    last = line
    while last.subsymbols:
        last = last.subsymbols[-1]
    if last.sym not in _UPDATES or last.output is not line.output or Tag.TAIL in line.marks:
        return None
    return last if any(last.args[0] is arg for arg in line.flat_proxy_args) else None


def _choose(trace: Trace, body: list[BoundSymbol]) -> tuple[set[int], set[int]]:
    """The positions of the updates to do in place, and of the stores that are then not needed."""
    last_read: dict[Storage, int] = {}
    makers: dict[str, int] = {}
    for index, line in enumerate(body):
        makers.update((out.name, index) for out in line.flat_proxy_outs)
        if Tag.TAIL not in line.marks or not line.is_view:
            reads = line.args[:1] if line.sym is prims.copy_ else line.flat_proxy_args
            last_read.update((tensor.storage, index) for tensor in tensors_among(reads))
    outside, results = storages_in(trace.args), storages_in(trace.output)
    last_check = max((index for index, line in enumerate(body) if Tag.CHECK in line.tags), default=-1)

    def target(index: int) -> TensorProxy | None:
        update = _update_in(body[index])
        if update is None:
            return None
        old, new = update.args[0], update.output
        is_free = last_read[old.storage] == index and old.storage not in storages_in(update.args[1:])
        return old if is_free and layout.same_layout(old.shape, old.strides, new.strides) else None

    chosen, stores = set(), set()
    for index, line in enumerate(body):
        if line.sym is prims.copy_ and Tag.TAIL not in line.marks:
            value, argument = line.args
            chain = []
            while value is not None and value is not argument and value.storage not in results:
                chain.append(makers.get(value.name, -1))
                value = target(chain[-1]) if chain[-1] > last_check else None
            if value is argument:
                chosen.update(chain)
                stores.add(index)
        elif (old := target(index)) is not None and old.storage not in outside | results:
            # A fuser does better with a slice's update as it is, and only a temporary of the trace's own may change.
            update = _update_in(line)
            if update is not None and update.sym is not prims.slice_scatter:
                chosen.add(index)
    return chosen, stores


def _write(trace: Trace, line: BoundSymbol) -> TensorProxy:
    *preparations, update = line.leaves()
    trace.scope += preparations
    with trace.recording(like=update) as lines:
        if update.sym is prims.slice_scatter:
            prims.copy_(update.args[1], prims.slice(update.args[0], *update.args[2:]))
        else:
            prims.IN_PLACE_TWINS[update.sym](*update.args)
    trace.scope += lines
    destination: TensorProxy = update.args[0]
    return destination
