"""Traces the buffers of a plan back to the primitives whose work fills them, for profiles."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterator

from thunder_loops.graph.values import Graph, Kept, Rearranged, Reshaped, Stored, Strided, Value
from thunder_loops.ir.loops import Buffer

_VIEWS = (Rearranged, Reshaped, Strided, Stored, Kept)


def primitives_behind(graph: Graph, live: Container[Buffer]) -> dict[Buffer, set[int]]:
    """For each buffer that is still written, the positions of the region's primitives that are computed into it."""
    makers: dict[Value, int] = {}
    for position, results in enumerate(graph.results):
        for result in results:
            makers.update(dict.fromkeys(_down_to(result, makers), position))
    stored = {value for value, access in graph.memory.items() if access.buffer in live}
    found: dict[Buffer, set[int]] = collections.defaultdict(set)
    for value, access in [*graph.memory.items(), *(write[:2] for write in graph.writes)]:
        inlined = [value, *(each for operand in value.operands for each in _down_to(operand, stored))]
        working = [each for each in inlined if not isinstance(each, _VIEWS)] or [value]
        found[access.buffer].update(makers[each] for each in working if each in makers)
    return found


def _down_to(root: Value, stops: Container[Value]) -> Iterator[Value]:
    seen = set()
    pending = [root]
    while pending:
        if (value := pending.pop()) not in seen and value not in stops:
            seen.add(value)
            pending += value.operands
            yield value
