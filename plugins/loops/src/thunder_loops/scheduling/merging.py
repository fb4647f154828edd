"""Put loops over the same box into one, so that values pass between them in registers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from thunder_loops.ir.axes import coalesced, common_prefix, split_to
from thunder_loops.ir.extents import numel
from thunder_loops.ir.loops import Body, Loop
from thunder_loops.scheduling.clustering import Item, cluster, conflicts
from thunder_loops.target import Target

__all__ = ["merge_loops"]


def merge_loops(steps: Sequence[Item], target: Target) -> list[Item]:
    """Merge the loops that can share their iterations. Other steps only keep their order."""
    return _without_dead_stores(cluster(steps, functools.partial(_merged, target)))


def _merged(target: Target, first: Any, second: Any) -> Any:
    if not (isinstance(first, Loop) and isinstance(second, Loop)):
        return None
    if numel(first.extents) != numel(second.extents) or len(first.stores + second.stores) > target.max_stores:
        return None
    extents = common_prefix(first.extents, second.extents)
    if numel(extents) != numel(first.extents):
        return None
    first = split_to(first, extents)
    second = split_to(second, extents)
    if not _can_share_iterations(first, second):
        return None
    body = Body()
    stores = body.extend(first)
    stores += body.extend(second, known={store.access: store.value for store in stores})
    if len(body.instructions) > min(target.max_instructions, len(first.instructions + second.instructions) - 1):
        return None  # too large, or the two have nothing in common
    merged = body.loop(extents, stores)
    if target.max_loads is not None and len({access.buffer for access in merged.reads}) > target.max_loads:
        return None
    return coalesced(merged)


def _can_share_iterations(first: Loop, second: Loop) -> bool:
    """Whether an iteration of `second` meets no memory of `first` but that of the same iteration."""
    stored = {store.access for store in first.stores if store.combine is None}
    for early, late in conflicts(first, second):
        if late.buffer.is_input:
            if early != late or early in stored or 0 in late.strides:
                return False
        elif late not in stored:
            return False
    return True


def _without_dead_stores(steps: list[Item]) -> list[Item]:
    """Drop the stores to temporaries that nothing reads, now that their values pass in registers."""
    read = {access.buffer for step in steps for access in step.reads}
    kept: list[Any] = []
    for step in steps:
        if isinstance(step, Loop):
            stores = tuple(s for s in step.stores if s.access.buffer in read or not s.access.buffer.is_temporary)
            if not stores and not step.may_raise:
                continue
            if len(stores) < len(step.stores):
                kept.append(coalesced(Loop(step.extents, step.instructions, stores)))
                continue
        kept.append(step)
    return kept
