"""Greedy merging of steps that depend on each other through memory, without making a cycle."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from thunder_loops.ir.loops import Access

NEIGHBOURS_TRIED = 8  # of the steps that read the same memory; keeps the search linear


class TouchesMemory(Protocol):
    """Anything that reads and writes buffers."""

    @property
    def reads(self) -> tuple[Access, ...]:
        """The accesses that read."""

    @property
    def writes(self) -> tuple[Access, ...]:
        """The accesses that write."""


Item = TypeVar("Item", bound=TouchesMemory)


def conflicts(first: TouchesMemory, second: TouchesMemory) -> Iterator[tuple[Access, Access]]:
    """The pairs of accesses whose order matters."""
    for early in first.writes:
        for late in second.reads:
            if early.buffer.storage == late.buffer.storage:
                yield early, late
    for late in second.writes:
        # Each element of a fresh buffer is written once, so only writes to the caller's memory are ordered.
        for early in first.reads + (first.writes if late.buffer.is_input else ()):
            if early.buffer.storage == late.buffer.storage:
                yield early, late


@dataclass(eq=False)
class _Cluster(Generic[Item]):
    """A node of the graph of dependencies: one item, or several that have been merged."""

    item: Item
    number: int
    parents: set[_Cluster[Item]] = field(default_factory=set)
    children: set[_Cluster[Item]] = field(default_factory=set)
    ancestors: int = 0  # a bit for each number
    merged_into: _Cluster[Item] | None = None

    def current(self) -> _Cluster[Item]:
        cluster = self
        while cluster.merged_into is not None:
            cluster = cluster.merged_into
        return cluster

    def follows(self, other: _Cluster[Item]) -> bool:
        return bool(self.ancestors >> other.number & 1)

    def add_parent(self, parent: _Cluster[Item]) -> None:
        self.parents.add(parent)
        parent.children.add(self)
        stale = [(self, parent.ancestors | 1 << parent.number)]
        while stale:
            cluster, ancestors = stale.pop()
            if ancestors & ~cluster.ancestors:
                cluster.ancestors |= ancestors
                stale += [(child, cluster.ancestors) for child in cluster.children]

    def absorb(self, other: _Cluster[Item], item: Item) -> None:
        self.item = item
        other.merged_into = self
        for parent in other.parents:
            parent.children.remove(other)
            if parent is not self:
                self.add_parent(parent)
        for child in other.children:
            child.parents.remove(other)
            child.add_parent(self)


def cluster(items: Iterable[Item], merge: Callable[[Item, Item], Item | None]) -> list[Item]:
    """Merge each item with those that touch the same memory, where `merge(earlier, later)` agrees.

    The items come in an order that is valid, and so does the result.
    """
    clusters: list[_Cluster[Item]] = []
    readers: dict[Hashable, list[_Cluster[Item]]] = defaultdict(list)
    writers: dict[Hashable, list[_Cluster[Item]]] = defaultdict(list)
    for number, item in enumerate(items):
        new = _Cluster(item, number)
        clusters.append(new)
        read = dict.fromkeys(access.buffer.storage for access in item.reads)
        written = {access.buffer.storage: access.buffer for access in item.writes}
        parents = [writer for storage in read for writer in writers[storage]]
        neighbours = [reader for storage in read for reader in readers[storage][-NEIGHBOURS_TRIED:]]
        for storage, buffer in written.items():
            parents += readers[storage] + (writers[storage] if buffer.is_input else [])
            writers[storage].append(new)
        for storage in read:
            readers[storage].append(new)
        for parent in parents:
            new.add_parent(parent.current())
        for candidate in _latest_first(parents) + _latest_first(neighbours):
            _try_to_merge(candidate.current(), new.current(), merge)
    return _in_order([cluster for cluster in clusters if cluster.merged_into is None])


def _latest_first(clusters: list[_Cluster[Item]]) -> list[_Cluster[Item]]:
    return sorted({cluster.current() for cluster in clusters}, key=lambda cluster: -cluster.number)


def _try_to_merge(first: _Cluster[Item], second: _Cluster[Item], merge: Callable[[Item, Item], Item | None]) -> None:
    if first is second:
        return
    if first.follows(second) or (first.number > second.number and not second.follows(first)):
        first, second = second, first
    if any(parent.follows(first) for parent in second.parents):
        return  # something else has to run between the two
    if (item := merge(first.item, second.item)) is not None:
        first.absorb(second, item)


def _in_order(clusters: list[_Cluster[Item]]) -> list[Item]:
    waiting = {cluster: len(cluster.parents) for cluster in clusters}
    ready = [(cluster.number, cluster) for cluster in clusters if not cluster.parents]
    items = []
    while ready:
        _, cluster = heapq.heappop(ready)
        items.append(cluster.item)
        for child in cluster.children:
            waiting[child] -= 1
            if not waiting[child]:
                heapq.heappush(ready, (child.number, child))
    return items
