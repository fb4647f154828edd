"""Turns the spans of several runs into one timeline."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator, Sequence

import attrs
import torch

from thunder.profiling import machine
from thunder.profiling.recording import Call
from thunder.profiling.results import GLUE, UNCOMPILED, Machine, Step, Uncompiled
from thunder.profiling.sources import Shares, Site, working
from thunder_core import BoundSymbol, Tag

Spans = Sequence[tuple[Call | None, float]]

_MOST_OPERATORS = 4  # in a step's name


@attrs.frozen
class Timeline:
    """The steps of a call, and for each span the position of its first step."""

    steps: tuple[Step, ...]
    first_steps: tuple[int, ...]
    uncompiled: tuple[Uncompiled, ...]
    machine: Machine

    def longest_step(self, span: int) -> Step:
        """The step that stands for a span. A run that has taken another path may have more spans than these."""
        first, end, *_ = *self.first_steps[min(span, len(self.first_steps) - 1) :], len(self.steps)
        return max(self.steps[first:end], key=lambda step: step.seconds)


def timeline_of(runs: Sequence[Spans], device: torch.device) -> Timeline:
    """Each step takes its median time, over the runs that made the same calls as the last."""

    def outline(spans: Spans) -> list[object]:
        return [call and (call.site, len(call.parts)) for call, _ in spans]

    last = outline(runs[-1])
    alike = [spans for spans in runs if outline(spans) == last]
    threads = torch.get_num_threads()
    bandwidth = machine.bytes_per_second(device, threads)
    dtypes = {call.dtype for call, _ in runs[-1] if call and (call.flops or any(part.flops for part in call.parts))}
    rates = {dtype: machine.flops_per_second(device, dtype, threads) for dtype in dtypes or {torch.float32}}
    describe = functools.cache(_describe)
    steps: list[Step] = []
    first_steps = []
    begun: set[Call] = set()
    uncompiled: dict[str, Uncompiled] = {}

    def add(executor: str, name: str, is_backward: bool, seconds: float, *more: object) -> None:
        start = steps[-1].start + steps[-1].seconds if steps else 0.0
        steps.append(Step(executor, name, is_backward, start, seconds, *more))  # type: ignore[arg-type]

    is_backward = False  # a step with no source line is in the pass of the one before
    for versions in zip(*alike):
        first_steps.append(len(steps))
        call = versions[-1][0]
        seconds = statistics.median(seconds for _, seconds in versions)
        if call is not None and call.site is not None and not call.attaches_a_node:
            site = call.site
            executor = site.line.sym.executor.name if site.line.sym.executor else UNCOMPILED
            for positions, time, bytes, flops in _pieces(call, seconds, [each for each, _ in versions if each]):
                name, shares = describe(site, positions)
                least = max(bytes / bandwidth, flops / rates[call.dtype] if flops else 0.0)
                is_backward = shares[0][0].is_backward if shares else is_backward
                add(executor, name, is_backward, time, shares, bytes, flops, least, call in begun)
            begun.add(call)
            continue
        if call is None:
            add(UNCOMPILED, "Python and autograd", is_backward, seconds)
        elif (fallback := call.fallback) is None:
            add(GLUE, "guards, views and bookkeeping", is_backward, seconds)
        else:
            add(UNCOMPILED, fallback.function, is_backward, seconds)
            known = uncompiled.get(str(fallback)) or Uncompiled(
                fallback.function, fallback.reason, fallback.location, 0
            )
            uncompiled[str(fallback)] = attrs.evolve(known, seconds=known.seconds + seconds)
    peaks = Machine(threads, bandwidth, {str(dtype).removeprefix("torch."): rate for dtype, rate in rates.items()})
    slowest_first = sorted(uncompiled.values(), key=lambda each: -each.seconds)
    return Timeline(tuple(steps), tuple(first_steps), tuple(slowest_first), peaks)


def _pieces(
    call: Call, seconds: float, versions: Sequence[Call]
) -> Iterator[tuple[tuple[int, ...] | None, float, int, int]]:
    """The primitives, seconds, bytes and flops of a span's steps. A fusion's parts share the time of its launch."""
    if call.has_inner_calls:
        yield None, seconds, 0, 0
    elif not call.parts:
        yield None, seconds, call.bytes, call.flops
    else:
        times = [statistics.median(part.seconds for part in parts) for parts in zip(*(v.parts for v in versions))]
        launch = max(seconds - sum(times), 0.0) / len(times)
        for part, time in zip(call.parts, times):
            yield tuple(part.primitives), time + launch, part.bytes, part.flops


def _describe(site: Site, positions: tuple[int, ...] | None) -> tuple[str, Shares]:
    """The name and the source lines of a call, or of the part of a fusion that has these primitives."""
    fusion = site.line.sym.fusion
    if fusion is None:
        return site.line.sym.name, site.shares([site.line])
    primitives = fusion.region.primitives
    lines = working([primitives[position] for position in positions] if positions else primitives)
    return _name_of(lines, site), site.shares(lines)


def _name_of(primitives: Sequence[BoundSymbol], site: Site) -> str:
    """The operators that a loop computes, as the program calls them. Its matmuls and reductions come first."""
    ordered = sorted(primitives, key=lambda line: (Tag.MATMUL not in line.tags, Tag.REDUCTION not in line.tags))
    names = list(dict.fromkeys(map(site.operator_of, ordered)))
    return ", ".join(names[:_MOST_OPERATORS] + ["..."] * (len(names) > _MOST_OPERATORS))
