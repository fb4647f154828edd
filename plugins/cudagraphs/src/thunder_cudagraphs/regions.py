"""The transform for `use_cudagraphs`: finds the runs of lines in a finished trace that a graph can hold."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence

import torch

from thunder_core import (
    BoundSymbol,
    Executor,
    NumberProxy,
    Proxy,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    get_compile_data,
    get_compile_option,
    transform,
)
from thunder_core.claiming import report_failure
from thunder_core.statements import python_del
from thunder_core.symbol import names_in, proxies_in, tensors_among
from thunder_core.trace import prune
from thunder_cudagraphs import device
from thunder_cudagraphs.replaying import Replayer, Roles

# A replay runs no Python, and nothing is known of what an opaque operator does on the host.
_NEEDS_THE_HOST = frozenset({Tag.CHECK, Tag.BARRIER, Tag.EFFECT, Tag.COLLECTIVE, Tag.OPAQUE, Tag.TAIL})


class CudaGraphsExecutor(Executor):
    """It claims no line itself, but runs those that the transform has gathered."""

    def unavailable(self) -> str | None:
        return device.why_unavailable()


cudagraphs_executor = CudaGraphsExecutor("cudagraphs", priority=20)


@transform(stage="late")
def cudagraphs(trace: Trace) -> Trace:
    if trace.in_order or not get_compile_option("use_cudagraphs", "whether finished traces are replayed as graphs"):
        return trace
    body = trace.body
    devices = _devices(body, names_in(trace.args))
    runs = [(where, [line for _, line in run]) for where, run in itertools.groupby(zip(devices, body), lambda x: x[0])]
    numbers = itertools.count()
    lines: list[BoundSymbol] = []
    for position, (where, run) in enumerate(runs):
        if where is None or sum(not line.is_view and not _is_deletion(line) for line in run) < 2:
            lines += run  # a replay with its copies is more launches than one
            continue
        later = (line for _, some in runs[position + 1 :] for line in some if not _is_deletion(line))
        needed = names_in([trace.output, [line.flat_proxy_args for line in later]])
        lines += _as_graph(trace, run, needed, where, f"cudagraph_{next(numbers)}")
    return trace if lines == body else trace.with_body(_with_valid_deletions(trace, lines))


def _is_deletion(line: BoundSymbol) -> bool:
    return line.sym is python_del


def _devices(lines: Sequence[BoundSymbol], known: set[str]) -> list[torch.device | None]:
    """For each line, the device of the graph that could hold it."""
    devices: list[torch.device | None] = []
    for line in lines:
        devices.append(devices[-1] if _is_deletion(line) and devices else _device_of(line, known))
        known |= names_in(line.flat_proxy_outs)
    return devices


def _device_of(line: BoundSymbol, known: set[str]) -> torch.device | None:
    if line.sym.executor is None or line.sym.executor.name == "python" or not _NEEDS_THE_HOST.isdisjoint(line.tags):
        return None
    inputs, outputs = tensors_among(line.flat_proxy_args), tensors_among(line.flat_proxy_outs)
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
    trace: Trace, run: list[BoundSymbol], needed: set[str], where: torch.device, name: str
) -> list[BoundSymbol]:
    """A graph's results are copied out. So it gives bases, and the views that are needed later are made after it."""
    working = [line for line in run if not _is_deletion(line)]
    escaping = [out for line in working for out in line.flat_proxy_outs if out.name in needed]
    views = prune((line for line in working if line.is_view), escaping, keep=lambda line: False)
    wanted = needed | names_in([line.flat_proxy_args for line in views])
    outputs = tuple(out for line in working if not line.is_view for out in line.flat_proxy_outs if out.name in wanted)
    working = prune(working, outputs, keep=lambda line: not line.is_view)

    defined = names_in([line.flat_proxy_outs for line in working])
    read = proxies_in([line.flat_proxy_args for line in working])
    inputs = tuple(proxy for proxy in read if proxy.name not in defined)
    inner = trace.with_body(working, outputs, name=name, args=inputs, runner=None, provenance="cudagraphs")
    inner = inner.with_body(_with_valid_deletions(inner, working))
    data = get_compile_data()
    assert data is not None
    report = functools.partial(report_failure, data, cudagraphs_executor, location=working[0].location)
    replayer = Replayer(inner.python_callable(), inner.python(), where, _roles(trace, working, inputs), report)
    symbol = Symbol(name, lambda *inputs: outputs, is_fusion=True, executor=cudagraphs_executor, python_impl=replayer)
    return [BoundSymbol(symbol, inputs, {}, outputs, tuple(working), working[0].location), *views]


def _roles(trace: Trace, lines: Sequence[BoundSymbol], inputs: Sequence[Proxy]) -> Roles:
    tensors = {position: proxy for position, proxy in enumerate(inputs) if isinstance(proxy, TensorProxy)}
    written = {tensor.storage for line in lines for tensor in line.written}
    sharers = collections.Counter(tensor.storage for tensor in tensors.values())
    arguments = tensors_among(proxies_in(trace.args))
    lasting = {arg.storage for arg in arguments if arg.name in trace.parameters or arg.storage in written}
    return Roles(
        tensors=tuple(tensors),
        numbers=tuple(position for position in range(len(inputs)) if position not in tensors),
        written=tuple(position for position, tensor in tensors.items() if tensor.storage in written),
        resident=frozenset(position for position, tensor in tensors.items() if tensor.storage in lasting),
        aliased=tuple(i for i, tensor in tensors.items() if tensor.storage in written and sharers[tensor.storage] > 1),
    )


def _with_valid_deletions(trace: Trace, lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Each tensor is deleted after its last use, which regrouping has changed."""
    kept = names_in(trace.output) | {arg.name for arg in trace.args if isinstance(arg, Proxy)}
    result = []
    for line in reversed([line for line in lines if not _is_deletion(line)]):
        dead = [t for t in tensors_among((*line.flat_proxy_args, *line.flat_proxy_outs)) if t.name not in kept]
        kept.update(tensor.name for tensor in dead)
        result += [BoundSymbol(python_del, tuple(dead), {}, None, (), line.location), line] if dead else [line]
    return result[::-1]
