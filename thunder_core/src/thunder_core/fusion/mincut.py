"""The cheapest set of values from which others can be recomputed: a minimum vertex cut.

networkx would do, but importing it takes as long as compiling a small model, and its general algorithms do not use
what holds here: every augmenting path is short, and starts at a value that is needed.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

__all__ = [
    "cheapest_cut",
]  # fmt: skip

_Vertex = tuple[str, bool]  # a value's two ends: flow enters at False and leaves at True
_SINK: _Vertex = ("", False)


def cheapest_cut(needed: Iterable[str], sources: Mapping[str, Sequence[str]], costs: Mapping[str, float]) -> set[str]:
    """Choose the cheapest values to keep, so that the `needed` ones can be recomputed from them.

    `sources` has, for each value that can be recomputed, those it takes. `costs` has the price of keeping each value.
    Of equally cheap choices, it gives the one that recomputes least.
    """
    residual: dict[_Vertex, dict[_Vertex, float]] = collections.defaultdict(dict)
    for name, cost in costs.items():
        residual[name, False][name, True] = cost
        onward = [(source, False) for source in sources[name]] if name in sources else [_SINK]
        residual[name, True].update(dict.fromkeys(onward, math.inf))
    stranded: set[_Vertex] = set()  # no flow from these can reach the sink, now or later
    for name in needed:
        while path := _augmenting_path(residual, (name, False), stranded):
            flow = min(residual[a][b] for a, b in itertools.pairwise(path))
            assert flow < math.inf, f"{name} can be neither saved nor recomputed"
            for a, b in itertools.pairwise(path):
                residual[a][b] -= flow
                residual[b][a] = residual[b].get(a, 0) + flow
    return {name for name, leaving in stranded if not leaving and (name, True) not in stranded}


def _augmenting_path(
    residual: Mapping[_Vertex, Mapping[_Vertex, float]], start: _Vertex, stranded: set[_Vertex]
) -> list[_Vertex]:
    previous = {start: start}
    queue = collections.deque([] if start in stranded else [start])
    while queue and _SINK not in previous:
        vertex = queue.popleft()
        for following, capacity in residual[vertex].items():
            if capacity > 0 and following not in previous and following not in stranded:
                previous[following] = vertex
                queue.append(following)
    if _SINK not in previous:
        stranded.update(previous)
        return []
    path = [_SINK]
    while path[-1] != start:
        path.append(previous[path[-1]])
    return path[::-1]
