"""Removes writes, so that every later pass sees pure code.

A write to a view becomes a new value of its *root*, the first tensor that had the storage. Other views are made again
from that value when they are next read. What the caller can observe is restored at the end: stores to the arguments,
and then the *tail*, which makes the results that share memory.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from thunder_core import (
    BoundSymbol,
    CannotCompile,
    Storage,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    get_compile_option,
    proxies_in,
    tensors_among,
    transform,
)
from thunder_core.ir.trace import with_own_proxies
from thunder_core.pytree import tree_leaves
from thunder_passes.aliases import NoPureForm
from thunder_passes.data_writes import changes_what_autograd_saved
from thunder_passes.views import storages_in
from thunder_passes.writes import WriteRemover
from thunder_prims import prims
from thunder_prims.annotations import argument_facts


@transform(stage="functionalize")
def functionalize(trace: Trace) -> Trace:
    """Turn writes into pure values, and store to the arguments at the end."""
    written = {tensor.storage for line in trace.body for tensor in line.written}
    arguments = tensors_among(tree_leaves(trace.args))
    results = tensors_among(proxies_in(trace.output))
    shared = {storage for storage, count in collections.Counter(r.storage for r in results).items() if count > 1}
    views = [result for result in results if not any(result is argument for argument in arguments)]
    shared |= storages_in(views) & storages_in(arguments)
    if not written and not shared:
        return trace
    if written and any(tensor.requires_grad for line in trace.body for tensor in tensors_among(line.flat_proxy_args)):
        trace = with_own_proxies(trace)  # a write may give a tensor a history, and so change `requires_grad` downstream
        arguments = tensors_among(tree_leaves(trace.args))
    targets = [argument for argument in arguments if argument.storage in written]
    overlapping = any(target.name in argument_facts(trace).overlapping for target in targets)
    with trace.recording() as guard:
        unchecked = get_compile_option("disable_inplace_copy_check")
        if targets and len(arguments) > 1 and not unchecked:
            others = [argument for argument in arguments if argument.storage not in written]
            current_builder().check(prims.overlaps(targets, others), overlapping)
        # Autograd takes the gradient of a write to a view straight to its base, past the view's own hooks.
        histories = _with_history_rewritten(trace, targets)
        is_hooked = any(target.name in argument_facts(trace).hooked_views for target in histories)
        if histories:
            current_builder().check(prims.has_hooked_view(histories), is_hooked)
    try:
        if overlapping or is_hooked or trace.is_imperative or changes_what_autograd_saved(trace):
            raise NoPureForm
        with trace.recording() as lines:
            output = WriteRemover(trace, written, shared).run()
    except NoPureForm:
        return _as_imperative(trace, guard, storages_in(targets))
    with trace.recording() as early:
        # Autograd may refuse a store of the tail. By then the other arguments would have been written.
        tracked = [line.args[0] for line in lines if line.sym is prims.take_history]
        if tracked:
            prims.require_writable(tracked)
    return trace.with_body([*guard, *early, *lines], output)


def _with_history_rewritten(trace: Trace, targets: Sequence[TensorProxy]) -> list[TensorProxy]:
    """The arguments whose autograd history a write replaces."""
    tracked = storages_in([line.written for line in trace.body if Tag.NO_GRAD not in line.marks])
    return [t for t in targets if t.requires_grad and t.storage in tracked and t.name not in trace.parameters]


def _as_imperative(trace: Trace, guard: list[BoundSymbol], outside: set[Storage]) -> Trace:
    """The trace with its writes left in place, to run line by line."""
    has_written = False
    for line in trace.body:
        if has_written and Tag.CHECK in line.tags:
            raise CannotCompile("it branches on data after a write that cannot be put off", line.location)
        has_written |= any(tensor.storage in outside for tensor in line.written)
    return trace.with_body([*guard, *trace.body], is_imperative=True)
