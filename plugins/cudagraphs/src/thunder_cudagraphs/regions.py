"""The transform for `use_cudagraphs`: finds the runs of lines in a finished trace that a graph can hold."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence

import torch

from thunder_core import (
    BoundSymbol,
    Frame,
    NumberProxy,
    Storage,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    get_compile_data,
    names_in,
    proxies_in,
    prune,
    tensors_among,
    transform,
)
from thunder_core.ir import statements
from thunder_core.ir.statements import python_del
from thunder_core.ir.trace import with_deletions
from thunder_core.pipeline.claiming import report_failure
from thunder_cudagraphs import device
from thunder_cudagraphs.executor import cudagraphs_executor, wants_graphs
from thunder_cudagraphs.graph import Run
from thunder_cudagraphs.replaying import Replayer
from thunder_cudagraphs.scalars import device_scalar

_RUNS_OTHER_CODE = frozenset({Tag.EFFECT, Tag.COLLECTIVE, Tag.OPAQUE, Tag.RESTORES_ALIASING, Tag.JOURNALED})
# A replay runs no Python, and nothing is known of what an opaque operator does on the host.
_NEEDS_THE_HOST = _RUNS_OTHER_CODE | {Tag.CHECK, Tag.BARRIER}


@transform(stage="late")
def cudagraphs(trace: Trace) -> Trace:
    """Replace each run of lines that needs nothing of the host by one line that replays a graph."""
    if not wants_graphs(trace):
        return trace
    body = [line for line in trace.body if line.sym is not python_del]
    runs = _runs(body, names_in(trace.args))
    last_reader = {
        arg.name: index for index, (_, run) in enumerate(runs) for line in run for arg in line.flat_proxy_args
    }
    returned = names_in(trace.output)
    visible = _visible(trace, body)
    numbers = itertools.count()
    lines: list[BoundSymbol] = []
    for index, (where, run) in enumerate(runs):
        if where is None or sum(not line.is_view for line in run) < 2:
            lines += run  # a replay with its copies is more launches than one
            continue
        made = names_in([line.flat_proxy_outs for line in run])
        needed = {name for name in made if name in returned or last_reader.get(name, index) > index}
        lines += _as_graph(trace, run, needed, visible, where, f"cudagraph_{next(numbers)}")
    return trace.with_body(with_deletions(trace, lines)) if next(numbers) else trace


def _visible(trace: Trace, body: Sequence[BoundSymbol]) -> set[Storage]:
    """The memory that the caller, or any code but ours, may get hold of."""
    handed_on = [line.flat_proxy_args for line in body if not _RUNS_OTHER_CODE.isdisjoint(line.tags)]
    return {tensor.storage for tensor in tensors_among(proxies_in([trace.results, handed_on]))}


def _runs(lines: Sequence[BoundSymbol], known: set[str]) -> list[tuple[torch.device | None, list[BoundSymbol]]]:
    """Consecutive lines, with the device of the graph that could hold them.

    Work on numbers needs nothing that a graph makes, so it goes before the run that it would have cut.
    """
    runs: list[tuple[torch.device | None, list[BoundSymbol]]] = [(None, [])]
    for line in lines:
        where = _device_of(line, known)
        known |= names_in(line.flat_proxy_outs)
        if line.sym in (statements.number, statements.integer, device_scalar):
            runs[-1 if runs[-1][0] is None else -2][1].append(line)
        elif where == runs[-1][0]:
            runs[-1][1].append(line)
        else:
            runs += [(None, []), (where, [line])] if where and runs[-1][0] else [(where, [line])]
    return runs


def _device_of(line: BoundSymbol, known: set[str]) -> torch.device | None:
    if line.sym.executor is None or not line.sym.executor.is_capturable or not _NEEDS_THE_HOST.isdisjoint(line.tags):
        return None
    inputs = tensors_among(line.flat_proxy_args)
    outputs = tensors_among(line.flat_proxy_outs)
    if len(outputs) < len(line.flat_proxy_outs):
        return None
    if not all(isinstance(arg, (TensorProxy, NumberProxy)) for arg in line.flat_proxy_args):
        return None
    if not names_in([output.shape for output in outputs]) <= known:  # its size depends on data
        return None
    storages = [output.storage for output in outputs]
    shares_memory = len(set(storages)) < len(storages) or any(tensor.storage in storages for tensor in inputs)
    if shares_memory and not line.is_view:  # copies of its results would not
        return None
    devices = [*{tensor.device for tensor in (*inputs, *outputs)}]
    return devices[0] if len(devices) == 1 and devices[0].type == device.DEVICE_TYPE else None


def _as_graph(
    trace: Trace, working: list[BoundSymbol], needed: set[str], visible: set[Storage], where: torch.device, name: str
) -> list[BoundSymbol]:
    """The line for a graph, and then the views of its results.

    It returns only bases, since results may be copied out.
    """
    escaping = [out for line in working for out in line.flat_proxy_outs if out.name in needed]
    views = prune((line for line in working if line.is_view), escaping, keep=lambda line: False)
    wanted = needed | names_in([line.flat_proxy_args for line in views])
    outputs = tuple(out for line in working if not line.is_view for out in line.flat_proxy_outs if out.name in wanted)
    working = prune(working, outputs, keep=lambda line: not line.is_view)

    defined = names_in([line.flat_proxy_outs for line in working])
    read = proxies_in([line.flat_proxy_args for line in working])
    inputs = tuple(proxy for proxy in read if proxy.name not in defined)
    inner = trace.with_body(working, outputs, name=name, args=inputs, frame=Frame(), provenance="cudagraphs")
    inner = inner.with_body(with_deletions(inner, working))
    data = get_compile_data()
    assert data is not None
    report = functools.partial(report_failure, data, cudagraphs_executor, location=working[0].location)
    replayer = Replayer(_describe(trace, inner, visible, where), inner.python(), report)
    symbol = Symbol(name, lambda *inputs: outputs, is_fusion=True, executor=cudagraphs_executor, python_impl=replayer)
    return [BoundSymbol(symbol, inputs, {}, outputs, tuple(working), working[0].location), *views]


def _describe(trace: Trace, inner: Trace, visible: set[Storage], where: torch.device) -> Run:
    tensors = {position: proxy for position, proxy in enumerate(inner.args) if isinstance(proxy, TensorProxy)}
    written = {tensor.storage for line in inner.body for tensor in line.written}
    sharers = collections.Counter(tensor.storage for tensor in tensors.values())
    arguments = tensors_among(proxies_in(trace.args))
    lasting = {arg.storage for arg in arguments if arg.name in trace.parameters or arg.storage in written}
    return Run(
        function=inner.python_callable(),
        device=where,
        tensors=tuple(tensors),
        numbers=tuple(position for position in range(len(inner.args)) if position not in tensors),
        written=tuple(position for position, tensor in tensors.items() if tensor.storage in written),
        lasting=frozenset(position for position, tensor in tensors.items() if tensor.storage in lasting),
        aliased=frozenset(i for i, each in tensors.items() if each.storage in written and sharers[each.storage] > 1),
        hidden=frozenset(position for position, tensor in enumerate(inner.output) if tensor.storage not in visible),
    )
