"""Reductions that several programs share.

Programs cannot wait for each other, and atomics would make results differ from run to run. So each program stores a
partial result, and later loops combine those.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from thunder_loops import Access, Buffer, Loop, Store, Target
from thunder_loops.graph import builders, statistics
from thunder_loops.graph.values import Graph, Stored, Value
from thunder_loops.ir.axes import in_memory_order
from thunder_loops.ir.extents import contiguous_strides, numel
from thunder_loops.ir.loops import Body
from thunder_loops.scheduling.lowering import lower
from thunder_triton.schedule.kernels import reduced_axes


def with_partials(
    loop: Loop, stores: Sequence[Store], parts: int, target: Target, deferred: Collection[int] = ()
) -> tuple[Loop, list[Loop]]:
    """The loop with these stores going to the first of `parts` dense buffers, and the loops that combine those.

    The stores all reduce over the same axes. They leave the `deferred` ones among those to the later loops too.
    """
    if not stores:
        return loop, []
    reduced = reduced_axes(stores[0])
    kept = [axis for axis in range(len(loop.extents)) if axis not in reduced or axis in deferred]
    shape = (parts, *(loop.extents[axis] for axis in kept))
    dims = [0, *(dim for dim, axis in enumerate(kept, 1) if axis in deferred)]
    steps = dict(zip(kept, contiguous_strides(shape)[1:]))
    body = Body()
    renumbered = dict(zip(loop.stores, body.extend(loop)))
    new_stores = [new for old, new in renumbered.items() if old not in stores]
    partials: dict[tuple[int, str], Value] = {}

    def partial(value: int, combine: str) -> Value:
        if (value, combine) not in partials:
            buffer = Buffer("partials", body.instructions[value].dtype, numel(shape))
            strides = tuple(steps.get(axis, 0) for axis in range(len(loop.extents)))
            new_stores.append(Store(Access(buffer, strides), value, combine))
            partials[value, combine] = Stored(shape, buffer.dtype, (), Access(buffer, contiguous_strides(shape)))
        return partials[value, combine]

    moments: dict[int, tuple[Value, Value]] = {}
    graph = Graph()
    for access, value, combine in (renumbered[store] for store in stores):
        assert combine is not None
        if combine in ("mean", "squared_deviations"):
            if value not in moments:
                counts, means, squares = (partial(value, name) for name in ("count", "mean", "squared_deviations"))
                moments[value] = statistics.combined_moments(counts, means, squares, dims)
            mean, deviations = moments[value]
            result = mean if combine == "mean" else deviations
        elif combine == "shifted_exp_sum":
            result = statistics.combined_exp_sums(partial(value, "amax"), partial(value, combine), dims)
        else:
            result = builders.reduced("sum" if combine == "count" else combine, partial(value, combine), dims)
        strides = tuple(stride for axis, stride in enumerate(access.strides) if axis not in reduced)
        graph.outputs.append((result, access._replace(strides=strides)))
    finishing = [in_memory_order(step) for step in lower(graph, target) if isinstance(step, Loop)]
    return body.loop(loop.extents, new_stores), finishing
