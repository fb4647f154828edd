"""Shrinks what passes between two regions: the later one repeats pointwise lines, where that moves fewer bytes."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence

from thunder_core.fusion.mincut import cheapest_cut
from thunder_core.ir.proxies import Proxy, size_in_bytes
from thunder_core.ir.symbol import BoundSymbol, Tag, tensors_among

SMALLEST = 1 << 16  # bytes. Less than this stays in cache, and is not worth compiling twice
_CHEAP = frozenset({Tag.POINTWISE, Tag.VIEW})


class Recomputation:
    """Chooses the pointwise lines of earlier regions that a region recomputes, by a minimum cut.

    `regions` maps the index of each fused line to its region. The `views` go wherever they are read.
    """

    def __init__(
        self, lines: Sequence[BoundSymbol], regions: Mapping[int, int], views: set[int], results: set[str]
    ) -> None:
        self.lines = lines
        self.regions = regions
        self.views = views
        self.makers = {out.name: index for index, line in enumerate(lines) for out in line.flat_proxy_outs}
        self.written = {tensor.storage for line in lines for tensor in line.written}
        # The regions that read each value, or a view of it. `None` is for a reader that needs it in memory.
        self.readers: dict[str, set[int | None]] = collections.defaultdict(set, {name: {None} for name in results})
        for index, line in reversed(list(enumerate(lines))):
            onward = (self.readers[out.name] for out in line.flat_proxy_outs)
            readers = set().union(*onward) if index in views else {regions.get(index)}
            for arg in line.flat_proxy_args:
                self.readers[arg.name] |= readers

    def lines_for(self, members: Sequence[int]) -> set[int]:
        """The lines of earlier regions that the region of these lines does better to repeat."""
        region = self.regions[members[0]]
        own = {out.name for index in members for out in self.lines[index].flat_proxy_outs}
        needed = [arg for index in members for arg in self.lines[index].flat_proxy_args if arg.name not in own]
        costs: dict[str, float] = {}
        sources: dict[str, list[str]] = {}
        pending = list(needed)
        while pending:
            value = pending.pop()
            if value.name in costs or value.name in own:
                continue
            index = self.makers.get(value.name, -1)
            is_private = self._passes_only_to(region, value)
            costs[value.name] = math.inf if index in self.views else size_in_bytes(value) * (2 if is_private else 1)
            if index in self.views or (is_private and self._can_repeat(index, value)):
                sources[value.name] = [arg.name for arg in self.lines[index].flat_proxy_args if arg.name not in own]
                pending += self.lines[index].flat_proxy_args
        if all(self.makers[name] in self.views for name in sources):
            return set()
        names = [value.name for value in needed]
        seen = cheapest_cut(names, sources, costs)
        repeated = set()
        while names:
            if (name := names.pop()) not in seen:
                seen.add(name)
                repeated.add(self.makers[name])
                names += sources[name]
        return repeated - self.views

    def _passes_only_to(self, region: int, value: Proxy) -> bool:
        """Whether an earlier region would write this value for no other reader."""
        maker = self.regions.get(self.makers.get(value.name, -1))
        return maker is not None and self.readers[value.name] <= {maker, region}

    def _can_repeat(self, index: int, value: Proxy) -> bool:
        line = self.lines[index]
        is_cheap = all(not _CHEAP.isdisjoint(leaf.tags) for leaf in line.leaves()) and len(line.flat_proxy_outs) == 1
        reads_changing_memory = any(arg.storage in self.written for arg in tensors_among(line.flat_proxy_args))
        return is_cheap and not line.has_effect and not reads_changing_memory and size_in_bytes(value) >= SMALLEST
