"""Finds the regions that a fusion executor compiles.

Each line gets a *level*: the number of times that a path to it has had to leave fused code. The fusible lines of one
level form a region. A path between two of them never passes through an unfused line, since that would raise the
level, so there can be no cycle, and the whole search takes linear time.

Gathering a level's lines keeps all their tensors alive at once. Where that would need more memory than the program's
own order, as for a loss in chunks, the program is cut into pieces, and no region crosses a cut.
"""

from __future__ import annotations

import collections
import graphlib
import heapq
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch

from thunder_core.fusion.dependencies import Dependencies, dependencies
from thunder_core.fusion.liveness import Liveness, Step, cuts_within_peak
from thunder_core.fusion.recompute import Recomputation
from thunder_core.fusion.repeats import cuts_at_repeats
from thunder_core.ir.proxies import Proxy
from thunder_core.ir.sizes import Assumptions, variables_in
from thunder_core.ir.symbol import BoundSymbol, Tag, names_in, proxies_in, tensors_among
from thunder_core.ir.trace import Trace, prune

if TYPE_CHECKING:
    from thunder_core.pipeline.compilation import Compilation

__all__ = [
    "make_region",
]  # fmt: skip

MAX_LINES = 4000  # in one region, because a code generator's time grows faster than the length of its function
SPARE_BYTES = 4 << 20  # over the peak of the program's own order, which are not worth a region more


@attrs.frozen
class Region:
    """Lines that one fusion is to run.

    `lines` are as the user wrote them, and `primitives` what they decompose into, less what nothing needs.
    """

    name: str
    lines: tuple[BoundSymbol, ...]
    primitives: tuple[BoundSymbol, ...]
    inputs: tuple[Proxy, ...]
    outputs: tuple[Proxy, ...]
    assumptions: Assumptions = attrs.field(factory=Assumptions, eq=False, repr=False)  # of its program, about sizes
    compilation: Compilation | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def device(self) -> torch.device:
        return device_of(self.lines[-1])

    @property
    def is_shape_only(self) -> bool:
        return all(Tag.SHAPE in line.tags for line in self.primitives)

    def as_trace(self) -> Trace:
        """The region as a function of its inputs."""
        trace = Trace(self.name, self.inputs, assumptions=self.assumptions, grad_enabled=False)
        pending = list(self.lines)
        while pending:  # new lines must not take the names of these
            line = pending.pop()
            pending += line.subsymbols
            trace.names.reserve(proxy.name for proxy in line.flat_proxy_outs)
        trace.names.reserve(proxy.name for proxy in self.inputs)
        return trace.with_body(self.lines, self.outputs)


def device_of(line: BoundSymbol) -> torch.device:
    """The device that a line computes on."""
    tensors = tensors_among((*line.flat_proxy_outs, *line.flat_proxy_args))
    return tensors[0].device if tensors else torch.device("cpu")


def partition(
    lines: Sequence[BoundSymbol],
    output: Any,
    fusible: Callable[[BoundSymbol], bool],
    *,
    consecutive: bool = False,
    owned: Sequence[Proxy] = (),
) -> list[BoundSymbol | Region]:
    """The lines in a valid order, with fusible ones gathered into regions. The lines may free the `owned` inputs.

    A view costs nothing inside a kernel and copies nothing outside, so it is repeated in each region that reads it,
    and also stays where it is if anything else does.
    """
    graph = _Graph(lines, [fusible(line) for line in lines])
    kept = {tensor.storage for tensor in tensors_among(proxies_in(output))}

    def parts_with(cuts: Collection[int]) -> list[BoundSymbol | Region]:
        graph.assign_levels(consecutive, cuts)
        if not consecutive:
            graph.sink_floating_lines(cuts)
        return _with_boundaries(graph, graph.ordered_groups(), output)

    def liveness(parts: Sequence[BoundSymbol | Region]) -> Liveness:
        steps = [
            Step(p.inputs, p.outputs) if isinstance(p, Region) else Step(p.flat_proxy_args, p.flat_proxy_outs)
            for p in parts
        ]
        return Liveness(steps, owned, kept)

    parts = parts_with(())
    if (peak := liveness(parts).peak) <= SPARE_BYTES or peak <= (eager := liveness(lines)).peak + SPARE_BYTES:
        return parts
    unfused = (line for line, is_fused in zip(lines, graph.fused) if not is_fused and not line.is_view)
    in_memory = kept | {
        t.storage for line in unfused for t in tensors_among(line.flat_proxy_args + line.flat_proxy_outs)
    }
    in_pieces = parts_with(set(cuts_within_peak(eager, in_memory)))
    return in_pieces if liveness(in_pieces).peak < peak - SPARE_BYTES else parts


class _Graph:
    def __init__(self, lines: Sequence[BoundSymbol], fusible: list[bool]) -> None:
        self.lines = lines
        self.needs: Dependencies = dependencies(lines)
        self.is_view = [can and line.is_view for line, can in zip(lines, fusible)]
        self.fused = [can and not view for can, view in zip(fusible, self.is_view)]
        self.devices = [device_of(line) if can else None for line, can in zip(lines, fusible)]
        self.levels: list[int] = []
        # What each line really waits for, looking through views, and whether it may share a kernel with that.
        self.sources: list[dict[int, bool]] = []
        for index in range(len(lines)):
            self.sources.append(self._sources(index))

    def _sources(self, index: int) -> dict[int, bool]:
        sources: dict[int, bool] = {}
        for earlier in self.needs.values[index] | self.needs.readers[index]:
            for source, together in self.sources[earlier].items() if self.is_view[earlier] else [(earlier, True)]:
                sources[source] = together and sources.get(source, True)
        return sources | dict.fromkeys(self.needs.finished[index], False)

    def _gap(self, source: int, index: int) -> int:
        """How many levels must lie between two lines. Unfused lines run just before the region of their level."""
        if not self.fused[source]:
            return 0
        return int(
            not (self.fused[index] and self.sources[index][source] and self.devices[source] == self.devices[index])
        )

    def assign_levels(self, consecutive: bool, cuts: Collection[int]) -> None:
        self.levels = []
        floor = 0
        highest = 0
        for index, sources in enumerate(self.sources):
            floor = highest + 1 if index in cuts else floor
            level = max((self.levels[source] + self._gap(source, index) for source in sources), default=0)
            level = max(level, floor) if cuts else level
            if consecutive and not self.is_view[index]:
                floor = level = max(level, floor + (not self.fused[index]))
            self.levels.append(level)
            highest = max(highest, level)

    def sink_floating_lines(self, cuts: Collection[int]) -> None:
        """Move work that waits for nothing at its level, such as the cast of a weight, down to its first use."""
        anchored: list[bool] = []
        users: list[list[int]] = [[] for _ in self.lines]
        for index, sources in enumerate(self.sources):
            feeding = (source for source, by_value in sources.items() if by_value)
            is_fed = any(anchored[s] and self.levels[s] == self.levels[index] for s in feeding)
            writes = (s for s in sources if self.fused[s] and self.lines[s].written)
            reads_a_write = any(self.levels[s] + 1 == self.levels[index] for s in writes)
            anchored.append(not self.fused[index] or is_fed or reads_a_write)
            if not self.is_view[index]:
                for source in sources:
                    users[source].append(index)
        ceilings = list(itertools.accumulate(self.levels, max))
        ceiling = max(self.levels, default=0)
        for index in reversed(range(len(self.lines))):
            ceiling = ceilings[index] if index + 1 in cuts else ceiling
            if not anchored[index] and users[index]:
                self.levels[index] = min(
                    ceiling, *(self.levels[user] - self._gap(index, user) for user in users[index])
                )

    def ordered_groups(self) -> list[list[int]]:
        """Regions and single lines, as close to the original order as their dependencies allow."""
        members = collections.defaultdict(list)
        for index in range(len(self.lines)):
            members[(self.levels[index], self.devices[index]) if self.fused[index] else index].append(index)
        pieces = (piece for some in members.values() for piece in self._pieces(some))
        groups = {group[-1]: group for group in pieces}
        leader = {index: last for last, group in groups.items() for index in group}
        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        for last, group in groups.items():
            sources = [self.sources[index] for index in group] if self.fused[last] else [self.needs.of(last)]
            sorter.add(last, *{leader[source] for some in sources for source in some} - {last})
        sorter.prepare()
        ready: list[int] = []
        ordered = []
        while sorter.is_active():
            for last in sorter.get_ready():
                heapq.heappush(ready, last)
            ordered.append(groups[ready[0]])
            sorter.done(heapq.heappop(ready))
        return ordered

    def _pieces(self, members: list[int]) -> Iterator[list[int]]:
        for start, stop in itertools.pairwise([0, *cuts_at_repeats(self.lines, members), len(members)]):
            yield from (members[at : min(at + MAX_LINES, stop)] for at in range(start, stop, MAX_LINES))

    def with_views(self, group: list[int]) -> list[int]:
        members = set(group)
        pending = list(group)
        while pending:
            views = {source for source in self.needs.values[pending.pop()] if self.is_view[source]} - members
            members |= views
            pending += views
        return sorted(members)


def _with_boundaries(graph: _Graph, groups: list[list[int]], output: Any) -> list[BoundSymbol | Region]:
    read_somewhere = names_in(output).union(*({arg.name for arg in line.flat_proxy_args} for line in graph.lines))
    needed = names_in(output)
    result: list[BoundSymbol | Region] = []
    regions = {index: group[-1] for group in groups for index in group if graph.fused[index]}
    recomputation = Recomputation(
        graph.lines, regions, {index for index, view in enumerate(graph.is_view) if view}, needed
    )
    for group in reversed(groups):
        if not graph.fused[group[0]]:
            line = graph.lines[group[0]]
            if not graph.is_view[group[0]] or any(out.name in needed for out in line.flat_proxy_outs):
                needed.update(arg.name for arg in line.flat_proxy_args)
                result.append(line)
            continue
        outputs = []
        for line in (graph.lines[index] for index in group):
            outputs += [out for out in line.flat_proxy_outs if out.name in needed]
            if Tag.MAY_RAISE in line.tags and read_somewhere.isdisjoint(names_in(line.flat_proxy_outs)):
                outputs += line.flat_proxy_outs  # only computing it shows whether it raises
        members = graph.with_views([*group, *recomputation.lines_for(group)])
        region = make_region([graph.lines[index] for index in members], outputs)
        needed.update(proxy.name for proxy in region.inputs)
        result.append(region)
    return result[::-1]


def make_region(lines: Sequence[BoundSymbol], outputs: Sequence[Proxy], name: str = "") -> Region:
    """A region of these lines that gives these outputs. Its inputs are worked out."""
    leaves = (leaf for line in lines for leaf in line.leaves())
    primitives = prune(leaves, list(outputs), keep=lambda leaf: Tag.WRITE in leaf.tags)
    defined = {out.name for line in lines for out in line.flat_proxy_outs}
    defined.update(out.name for leaf in primitives for out in leaf.flat_proxy_outs)
    inputs = {arg.name: arg for line in lines for arg in line.flat_proxy_args if arg.name not in defined}
    touched = [proxy for leaf in primitives for proxy in (*leaf.flat_proxy_args, *leaf.flat_proxy_outs)]
    sizes = (
        size for tensor in tensors_among((*touched, *inputs.values())) for size in (*tensor.shape, *tensor.strides)
    )
    inputs.update((proxy.name, proxy) for proxy in (*touched, *variables_in(sizes)) if proxy.name not in defined)
    return Region(name, tuple(lines), tuple(primitives), tuple(inputs.values()), tuple(outputs))
