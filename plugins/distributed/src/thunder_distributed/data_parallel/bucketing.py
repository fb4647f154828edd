"""Turns the lines for a whole plan into a collective for each bucket, and places those in the trace.

Only their positions depend on the trace. The order of each kind is the plan's, and `ordering` says how the two kinds
mix. None moves past one of the program's own collectives, because a rank that runs as Python gathers before all of
those, and reduces after them.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from thunder_core import AnyProxy, BoundSymbol, Tag, TensorProxy, Trace, names_in, prune, tensors_among, transform
from thunder_distributed.collectives import prims
from thunder_distributed.data_parallel import plan_symbols as symbols
from thunder_distributed.data_parallel.plan import FSDPType, Plan

_ENDING_BACKWARD = (symbols.reduce_gradients, symbols.keep_gradients)
_WHOLE = (*symbols.UNSHARDING, *_ENDING_BACKWARD)


@transform(stage="passes", position="first")
def bucket_collectives(trace: Trace) -> Trace:
    """Replace each gather and each reduction of a whole plan by those of its buckets."""
    if not any(line.sym in _WHOLE for line in trace.bound_symbols):
        return trace
    scheduler = _Scheduler(trace, _with_gathers_in_place(trace.body))
    for position, line in enumerate(scheduler.lines):
        if line.sym in symbols.UNSHARDING:
            scheduler.gather(position)
    for position, line in enumerate(scheduler.lines):
        if line.sym is symbols.reduce_gradients:
            scheduler.reduce(position)
    return trace.with_body(scheduler.result())


def _with_gathers_in_place(body: list[BoundSymbol]) -> list[BoundSymbol]:
    """Under ZeRO-3 the backward of a call begins with its gathers, wherever this trace first needs a parameter.

    It gathers even if it needs none, because that of another rank may.
    """
    lines: list[BoundSymbol] = []
    gathers: dict[Plan, BoundSymbol] = {}
    start = 0
    for line in body:
        if line.sym is symbols.begin_backward:
            start = len(lines)
            continue
        lines.append(line)
        if line.sym is symbols.unshard_unsaved:
            gathers[line.args[0]] = line
        elif line.sym in _ENDING_BACKWARD:
            plan = line.args[0]
            gather = gathers.pop(plan, None)
            if gather is None and plan.strategy is FSDPType.ZERO3:
                lines.insert(start, line.replace(sym=symbols.unshard_unsaved, args=(plan, (), True), output=()))
            elif gather is not None and (position := lines.index(gather)) > start:
                sources = prune(lines[start:position], gather.args, keep=lambda line: False)
                moved = [*sources, gather]
                lines[start:] = [*moved, *(other for other in lines[start:] if other not in moved)]
            start = len(lines)
    return lines


class _Scheduler:
    """Collects the lines for the buckets, each to be inserted before a position among the old lines."""

    def __init__(self, trace: Trace, lines: list[BoundSymbol]) -> None:
        self.trace = trace
        self.lines = lines
        self.inserted: dict[int, list[BoundSymbol]] = collections.defaultdict(list)
        self.defined_at = {out.name: position for position, line in enumerate(lines) for out in line.flat_proxy_outs}
        self.readers: dict[str, list[int]] = collections.defaultdict(list)
        for position, line in enumerate(lines):
            for arg in line.flat_proxy_args:
                self.readers[arg.name].append(position)
        self.is_backward = any(line.sym in _ENDING_BACKWARD for line in lines)
        self.orders: dict[int, AnyProxy] = {}  # by the position of the reduction
        self.optional: set[str] = set()  # the gradients that may be `None`

    def result(self) -> Iterator[BoundSymbol]:
        for position, line in enumerate(self.lines):
            yield from self.inserted[position]
            if not self.optional.isdisjoint(names_in(line.flat_proxy_args)):
                self.optional.add(line.output.name)
                yield BoundSymbol(symbols.add_gradients, line.args, {}, line.output, (), line.location, line.marks)
            elif line.sym is symbols.keep_gradients or line.sym not in _WHOLE:
                yield line
        yield from self.inserted[len(self.lines)]

    @contextmanager
    def _before(self, position: int, like: BoundSymbol) -> Iterator[list[BoundSymbol]]:
        with self.trace.recording(like=like) as lines:
            yield lines
        self.inserted[position] += lines

    def gather(self, position: int) -> None:
        """Start each bucket when the one before it has arrived, and wait for it just before its first use."""
        line = self.lines[position]
        plan, shards, _ = line.args
        buckets = plan.gathers(for_backward=self.is_backward)
        later = range(position + 1, len(self.lines))
        deadline = next((index for index in later if _holds_gathers(self.lines[index], plan)), len(self.lines))
        arrivals: list[int] = []
        for bucket in reversed(buckets):
            reads = (read for index in bucket.members if shards for read in self.readers[line.output[index].name])
            deadline = min([deadline, *reads])
            arrivals.insert(0, deadline)
        departures = [position, *arrivals[:-1]]
        order = self._order_for(position, departures)
        for bucket, departure, arrival in zip(buckets, departures, arrivals):
            with self._before(departure, line):
                own = tuple(shards[index] for index in bucket.members if shards)
                packed = symbols.pack_shards(bucket, own) if own else symbols.pack_own_shards(bucket)
                future = plan.start_gather(packed) if order is None else symbols.gather_in_order(packed, plan, order)
            with self._before(arrival, line) as lines:
                meanwhile = self.lines[max(departure, position + 1) : arrival]
                if line.sym is symbols.unshard_unsaved and meanwhile:
                    symbols.after(*_last_matmul_result(meanwhile))
                rows = prims.wait(future)
                if shards:
                    outputs = tuple(line.output[index] for index in bucket.members)
                    lines.append(symbols.unpack_parameters.bind(bucket, rows, output=outputs))

    def _order_for(self, position: int, departures: list[int]) -> AnyProxy | None:
        """Have the ranks agree on an order, if reductions follow the gathers at this position."""
        line = self.lines[position]
        plan = line.args[0]
        later = range(position + 1, len(self.lines))
        end = next((index for index in later if _ends_backward(self.lines[index], plan)), None)
        if end is None or self.lines[end].sym is not symbols.reduce_gradients or end in self.orders:
            return None
        needs = [sum(gather <= reduction for gather in departures) for reduction in self._departures(end)]
        with self._before(position, line):
            self.orders[end] = symbols.agree_on_order(plan, tuple(needs))
        return self.orders[end]

    def _departures(self, position: int) -> list[int]:
        """The position at which each bucket of a reduction starts: as soon as its gradients exist."""
        plan, members, grads = self.lines[position].args
        local = dict(zip(members, grads))
        earlier = reversed(range(position))
        ready = next((index + 1 for index in earlier if Tag.COLLECTIVE in self.lines[index].tags), 0)
        departures = []
        for bucket in plan.reductions(members):
            names = names_in([local[index] for index in bucket.members])
            ready = max([ready, *(self.defined_at.get(name, -1) + 1 for name in names)])
            departures.append(ready)
        return departures

    def _may_be_none(self, grad: TensorProxy) -> bool:
        """Whether all readers of a gradient can take `None`.

        Autograd can, and so can the sum of two calls' gradients.
        """
        readers = (self.lines[position] for position in self.readers[grad.name])
        return all(_is_plain_sum(line) and self._may_be_none(line.output) for line in readers)

    def reduce(self, position: int) -> None:
        line = self.lines[position]
        plan, members, grads = line.args
        local = dict(zip(members, grads))
        outputs = dict(zip(members, line.output))
        buckets = plan.reductions(members)
        departures = self._departures(position)
        order = self.orders.get(position)
        # The buffer of a sharded bucket is as large as whole gradients, so only one is kept at a time.
        arrivals = [*departures[1:], position] if plan.strategy else [position] * len(buckets)
        waiting = []
        for bucket, departure, arrival in zip(buckets, departures, arrivals):
            with self._before(departure, line):
                packed = symbols.pack_gradients(plan, bucket, tuple(local[index] for index in bucket.members))
                future = (
                    bucket.start_reduction(packed) if order is None else symbols.reduce_in_order(packed, bucket, order)
                )
            maybe_missing = tuple(
                place
                for place, index in enumerate(bucket.members)
                if local[index] is None and self._may_be_none(outputs[index])
            )
            self.optional.update(outputs[bucket.members[place]].name for place in maybe_missing)
            with self.trace.recording(like=line) as lines:
                results = tuple(outputs[index] for index in bucket.members)
                lines.append(symbols.unpack_gradients.bind(bucket, prims.wait(future), maybe_missing, output=results))
            if plan.strategy:
                self.inserted[arrival] += lines
            else:
                waiting += lines
        self.inserted[position] += waiting


def _ends_backward(line: BoundSymbol, plan: Plan) -> bool:
    return line.sym in _ENDING_BACKWARD and line.args[0] is plan


def _holds_gathers(line: BoundSymbol, plan: Plan) -> bool:
    return _ends_backward(line, plan) or not line.tags.isdisjoint({Tag.COLLECTIVE, Tag.WRITE})


def _is_plain_sum(line: BoundSymbol) -> bool:
    is_sum = line.sym.id in ("torch.add", "prims.add") and not line.kwargs
    return is_sum and len(tensors_among(line.args)) == len(line.args) == 2


def _last_matmul_result(lines: Sequence[BoundSymbol]) -> Sequence[Any]:
    """A result of these lines that is stored in any case, so that waiting for it costs nothing."""
    matmuls = (line for line in reversed(lines) if any(Tag.MATMUL in leaf.tags for leaf in line.leaves()))
    return next(matmuls, lines[-1]).flat_proxy_outs[:1]
