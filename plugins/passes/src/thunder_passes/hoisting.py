"""Moves stores up to where the program made them, so that later lines read the argument and not a changed copy.

Writing one token to a cache of megabytes takes microseconds in place, and a millisecond as a copy.

A call starts again if a check fails or a line raises. A store may come before either if making it again does no harm.
Any other is then recorded in the call's journal, and only Python can go on from there. That is no loss after an error.
Before a check it is worth it only to save a large copy.
"""

from __future__ import annotations

import collections
from typing import Any

from thunder_core import (
    BoundSymbol,
    Compilation,
    Storage,
    Tag,
    TensorProxy,
    Trace,
    names_in,
    prune,
    swap_proxies,
    tensors_among,
)
from thunder_core.ir.proxies import size_in_bytes
from thunder_passes.errors import is_costly_draw
from thunder_passes.stores import Store, after_store, note_writes, record_in_place, store_of
from thunder_passes.views import rebase, storages_in
from thunder_prims import prims

LARGE_BYTES = 1 << 20


def hoist_stores(trace: Trace, compilation: Compilation) -> Trace:
    """Move each store up to where the program made it, if that is safe."""
    body = trace.body
    if not any(line.sym is after_store or store_of(line) for line in body):
        return trace
    plan = _Plan(trace, compilation)
    lines = _rewritten(trace, plan)
    return trace.with_body(lines[:-1], lines[-1].args[0])


class _Plan:
    """Which stores move. For each argument they are the first few, since its stores keep their order."""

    def __init__(self, trace: Trace, compilation: Compilation) -> None:
        self.may_run_as_python = compilation.data.may_skip_compiling
        self.body = body = trace.body
        self.lines: dict[Store, list[BoundSymbol]] = collections.defaultdict(list)
        for line in body:
            if (store := store_of(line)) is not None and line.sym is not prims.require_in_range:
                self.lines[store].append(line)
        self.stores = {store.number: store for store in self.lines}
        self.markers: dict[Store, list[BoundSymbol]] = collections.defaultdict(list)
        for line in body:
            if line.sym is after_store and line.args[1] in self.stores:
                self.markers[self.stores[line.args[1]]].append(line)
        self.positions = {line: position for position, line in enumerate(body)}
        pure = {name: store for store in self.lines for name in store.pure_results}
        self.pure_lines: dict[Store, BoundSymbol] = {}
        for line in body:
            store = pure.get(line.flat_proxy_outs[0].name) if line.flat_proxy_outs else None
            if store is not None and names_in(line.flat_proxy_outs) == store.pure_results:
                self.pure_lines[store] = line
        self.idle = {line for store, line in self.pure_lines.items() if store.opaque is None}
        live = prune(body, trace.output, keep=lambda line: line.has_effect and line not in self.idle)
        self.live = set(live)
        self.last_reads: dict[Storage, float] = {}
        for line in live:
            if not (line.is_view or Tag.RESTORES_ALIASING in line.marks):
                reads = storages_in(line.flat_proxy_args) - storages_in(line.written)
                self.last_reads.update(dict.fromkeys(reads, self.positions[line]))
        self.last_reads.update(dict.fromkeys(storages_in(trace.output) - storages_in(trace.args), float("inf")))
        self.last_check = max((self.positions[line] for line in live if Tag.BARRIER in line.tags), default=-1)
        self.first_costly_draw = next((self.positions[line] for line in body if is_costly_draw(line)), len(body))
        # A store cannot raise, unless it has moved and nothing has tried it before.
        stops = [line for line in live if Tag.MAY_RAISE in line.tags and not line.written]
        self.last_error = max((self.positions[line] for line in stops), default=-1)
        # For each argument, the last store whose changed copy would have to be made.
        copied = (s for s in self.lines if s.opaque is not None or not self.live.isdisjoint(self.markers[s]))
        self.last_copied = {root.storage: s.number for s in sorted(copied, key=lambda s: s.number) for root in s.roots}
        self.last_stop = max(self.last_check, self.last_error)
        self.moved = self._choose()

    def position(self, store: Store) -> int:
        """The position in the trace that a store would move to."""
        return self.positions[self.markers[store][-1]]

    def _choose(self) -> set[Store]:
        values = {root.storage: root.storage for store in self.lines for root in store.roots}
        moved = set()
        for store in sorted(self.lines, key=lambda store: store.number):
            if self._can_move(store, values):
                moved.add(store)
                values.update((store.roots[m.args[2]].storage, m.output.storage) for m in self.markers[store])
            else:
                for root in store.roots:
                    values.pop(root.storage, None)
        return moved

    def _can_move(self, store: Store, values: dict[Storage, Storage]) -> bool:
        """Whether a store can move.

        `values` gives, for each argument whose stores have all moved so far, the value that it stands for.
        """
        markers = self.markers[store]
        if not store.can_move or len(markers) != len(store.roots) or any(r.storage not in values for r in store.roots):
            return False
        position = self.position(store)
        if position < self.last_check and not store.is_repeatable and not self._saves_a_large_copy(store):
            return False
        if self.first_costly_draw < position < self.last_stop:  # the next attempt would store other numbers
            return False
        if store.opaque is not None and store not in self.pure_lines:
            return False
        if any(self.last_reads.get(marker.output.storage) == float("inf") for marker in markers):
            return False
        return all(self.last_reads.get(values[root.storage], -1) <= position for root in store.roots)

    def _saves_a_large_copy(self, store: Store) -> bool:
        if not self.may_run_as_python or sum(map(size_in_bytes, store.roots)) < LARGE_BYTES:
            return False
        return any(store.number <= self.last_copied.get(root.storage, -1) for root in store.roots)


def _rewritten(trace: Trace, plan: _Plan) -> list[BoundSymbol]:
    """The trace's lines with the stores moved, followed by the `return`."""
    replacements: dict[str, Any] = {}
    superseded = {plan.pure_lines[store] for store in plan.moved if store.opaque is not None}
    skipped = {line for store in plan.moved for line in plan.lines[store]}
    last_markers = {plan.markers[store][-1]: store for store in plan.moved}
    rebased: dict[BoundSymbol, BoundSymbol] = {}
    lines: list[BoundSymbol] = []

    def on_present_values(line: BoundSymbol) -> BoundSymbol:
        new, views = rebase(line, replacements, keep_names=True)
        replacements.update(views)
        rebased[line] = new
        return new

    for line in plan.body:
        store = store_of(line)
        if line in skipped or (store in plan.moved and store is not None and store.is_repeatable):
            continue  # a repeatable store may as well find a bad index itself
        new = on_present_values(line)
        if line.sym is not after_store:
            if line not in superseded:
                lines.append(new)
            continue
        store = plan.stores.get(line.args[1])
        replacements[line.output.name] = store.roots[line.args[2]] if store and store in plan.moved else new.args[0]
        if (store := last_markers.get(line)) is not None:
            if store.opaque is None:
                *views, write = map(on_present_values, plan.lines[store])
            else:
                views = []
                write = _in_place(store.opaque, rebased[plan.pure_lines[store]])
                write = write.replace(marks=plan.lines[store][-1].marks)
            lines += [*views, *_restartable(trace, store, write, plan)]
    output = swap_proxies(trace.output, replacements)
    idle = {rebased[line] for line in plan.idle}
    lines = prune(lines, output, keep=lambda line: line.has_effect and line not in idle)
    return [*lines, trace.bound_symbols[-1].replace(args=(output,))]


def _in_place(original: BoundSymbol, pure: BoundSymbol) -> BoundSymbol:
    """The program's own line, on the arguments that its pure form has now."""
    written = names_in(original.written)
    pairs = zip(original.flat_args, pure.flat_args)
    targets = {new.name: new for old, new in pairs if isinstance(old, TensorProxy) and old.name in written}
    line = record_in_place(original, list(targets.values()), pure.args, pure.kwargs)
    return line.replace(location=pure.location, output=pure.output[0] if original.flat_proxy_outs else None)


def _restartable(trace: Trace, store: Store, write: BoundSymbol, plan: _Plan) -> list[BoundSymbol]:
    """A store that has moved, with what it takes for the call to start again after it."""
    if store.is_repeatable:
        return [write.marked(Tag.REPEATABLE)]
    if store.opaque is None and plan.position(store) > plan.last_stop:
        return [write]
    # The journal finds the elements that an index selects by watching the operator, which is slow.
    is_seen = not store.is_unseen or (bool(write.flat_proxy_outs) and plan.position(store) < plan.last_stop)
    is_watched = is_seen and write.sym is not prims.copy_
    targets = tensors_among(write.written)
    with trace.recording(like=write) as before:
        if not is_watched:
            for target in targets:
                note_writes(target, 1, is_seen)
    with trace.recording(like=write) as after:
        if store.idle_writes:
            for target in targets:
                note_writes(target, store.idle_writes, False)
    return [*before, write.marked(Tag.JOURNALED if is_watched else Tag.REPEATABLE), *after]
