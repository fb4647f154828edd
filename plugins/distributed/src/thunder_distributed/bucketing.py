"""Turns the lines for a whole plan into a collective for each bucket, and spreads those through the trace.

Only their moments depend on the trace. Their order is the plan's, and they pass none of the program's own collectives:
a rank that runs as Python gathers before all of those, and reduces after.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from thunder_core import BoundSymbol, Tag, Trace, transform
from thunder_core.symbol import names_in
from thunder_distributed import plan_symbols as symbols
from thunder_distributed import prims
from thunder_distributed.plan import FSDPType, Plan

_ENDING_BACKWARD = (symbols.reduce_gradients, symbols.keep_gradients)
_WHOLE = (*symbols.UNSHARDING, *_ENDING_BACKWARD)


@transform(stage="passes", before=["decompose", "remove_casts", "cse", "dce"])
def bucket_collectives(trace: Trace) -> Trace:
    if trace.in_order or not any(line.sym in _WHOLE for line in trace.bound_symbols):
        return trace
    spreader = _Spreader(trace, _with_missing_gathers(trace.body))
    for position, line in enumerate(spreader.lines):
        if line.sym in symbols.UNSHARDING:
            spreader.gather(position)
    for position, line in enumerate(spreader.lines):
        if line.sym is symbols.reduce_gradients:
            spreader.reduce(position)
    return trace.with_body(spreader.result())


def _with_missing_gathers(body: list[BoundSymbol]) -> list[BoundSymbol]:
    """Under ZeRO-3 a backward that needs no parameter still gathers, because that of another rank may need one."""
    lines = []
    gathered: set[Plan] = set()
    for line in body:
        if line.sym is symbols.unshard_unsaved:
            gathered.add(line.args[0])
        elif line.sym in _ENDING_BACKWARD and (plan := line.args[0]).strategy is FSDPType.ZERO3:
            if plan not in gathered:
                lines.append(line.replace(sym=symbols.unshard_unsaved, args=(plan, (), True), output=()))
            gathered.discard(plan)
        lines.append(line)
    return lines


class _Spreader:
    """New lines go before a position among the old ones."""

    def __init__(self, trace: Trace, lines: list[BoundSymbol]) -> None:
        self.trace, self.lines = trace, lines
        self.inserted: dict[int, list[BoundSymbol]] = collections.defaultdict(list)
        self.defined_at = {out.name: position for position, line in enumerate(lines) for out in line.flat_proxy_outs}
        self.first_read: dict[str, int] = {}
        for position, line in reversed(list(enumerate(lines))):
            self.first_read.update((arg.name, position) for arg in line.flat_proxy_args)
        self.is_backward = any(line.sym in _ENDING_BACKWARD for line in lines)

    def result(self) -> Iterator[BoundSymbol]:
        for position, line in enumerate(self.lines):
            yield from self.inserted[position]
            if line.sym is symbols.keep_gradients or line.sym not in _WHOLE:
                yield line
        yield from self.inserted[len(self.lines)]

    @contextmanager
    def _before(self, position: int, like: BoundSymbol) -> Iterator[list[BoundSymbol]]:
        with self.trace.recording(like=like) as lines:
            yield lines
        self.inserted[position] += lines

    def gather(self, position: int) -> None:
        """Each bucket arrives just before it is needed, and sets out when the one before it has arrived."""
        line = self.lines[position]
        plan, shards, _ = line.args
        buckets = plan.gathers(for_backward=self.is_backward)
        later = range(position + 1, len(self.lines))
        deadline = next((index for index in later if _holds_gathers(self.lines[index], plan)), len(self.lines))
        arrivals: list[int] = []
        for bucket in reversed(buckets):
            reads = (self.first_read.get(line.output[index].name, deadline) for index in bucket.members if shards)
            deadline = min([deadline, *reads])
            arrivals.insert(0, deadline)
        for bucket, departure, arrival in zip(buckets, [position, *arrivals], arrivals):
            with self._before(departure, line):
                own = tuple(shards[index] for index in bucket.members if shards)
                future = plan.start_gather(symbols.pack_shards(bucket, own) if own else symbols.pack_own_shards(bucket))
            with self._before(arrival, line) as lines:
                meanwhile = self.lines[max(departure, position + 1) : arrival]
                if line.sym is symbols.unshard_unsaved and meanwhile:
                    symbols.after(*_last_product(meanwhile))
                rows = prims.wait(future)
                if shards:
                    outputs = tuple(line.output[index] for index in bucket.members)
                    lines.append(symbols.unpack_parameters.bind(bucket, rows, output=outputs))

    def reduce(self, position: int) -> None:
        """Each bucket sets out as soon as its gradients exist."""
        line = self.lines[position]
        plan, members, grads = line.args
        local, outputs = dict(zip(members, grads)), dict(zip(members, line.output))
        buckets = plan.reductions(members)
        earlier = reversed(range(position))
        ready = next((index + 1 for index in earlier if _holds_reductions(self.lines[index], plan)), 0)
        departures = []
        for bucket in buckets:
            names = names_in([local[index] for index in bucket.members])
            ready = max([ready, *(self.defined_at.get(name, -1) + 1 for name in names)])
            departures.append(ready)
        # The buffer of a sharded bucket is as large as whole gradients, so only one is kept at a time.
        arrivals = [*departures[1:], position] if plan.strategy else [position] * len(buckets)
        waiting = []
        for bucket, departure, arrival in zip(buckets, departures, arrivals):
            with self._before(departure, line):
                packed = symbols.pack_gradients(plan, bucket, tuple(local[index] for index in bucket.members))
                future = bucket.start_reduction(packed)
            # Autograd takes `None` for a gradient. A line that adds two calls' gradients does not.
            doubtful = tuple(
                place
                for place, index in enumerate(bucket.members)
                if local[index] is None and outputs[index].name not in self.first_read
            )
            with self.trace.recording(like=line) as lines:
                results = tuple(outputs[index] for index in bucket.members)
                lines.append(symbols.unpack_gradients.bind(bucket, prims.wait(future), doubtful, output=results))
            if plan.strategy:
                self.inserted[arrival] += lines
            else:
                waiting += lines
        self.inserted[position] += waiting


def _holds_gathers(line: BoundSymbol, plan: Plan) -> bool:
    if line.sym in _ENDING_BACKWARD and line.args[0] is plan:
        return True
    return not line.tags.isdisjoint({Tag.COLLECTIVE, Tag.WRITE})


def _holds_reductions(line: BoundSymbol, plan: Plan) -> bool:
    return Tag.COLLECTIVE in line.tags and not (line.sym in symbols.UNSHARDING and line.args[0] is plan)


def _last_product(lines: Sequence[BoundSymbol]) -> Sequence[Any]:
    """A result of these lines that is stored in any case, so that waiting for it costs nothing."""
    products = (line for line in reversed(lines) if any(Tag.MATMUL in leaf.tags for leaf in line.leaves()))
    return next(products, lines[-1]).flat_proxy_outs[:1]
