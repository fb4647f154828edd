"""Runs a node's forward pass again, unfused, for PyTorch's autograd to differentiate.

A compiled backward knows nothing of how what it saved depends on the inputs, which `create_graph=True` needs.

The caller may have written to a weight through `.data` since the forward pass. Eager then reads the new weight, and the
old values of everything that it computed from it. So the replay overwrites each value that backward reads with the one
that forward had.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_autodiff import opaque
from thunder_autodiff.nodes import Node
from thunder_autodiff.primal import Primal
from thunder_autodiff.rematerialization import checkpoint_of, free_values
from thunder_autodiff.tape import Tape
from thunder_core import (
    AnyProxy,
    BoundSymbol,
    Proxy,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    names_in,
    prune,
    tensors_among,
)
from thunder_core.ir.symbol import UNDROPPABLE
from thunder_core.ir.trace import redirect
from thunder_core.pipeline.eager import imperative_callable
from thunder_prims import prims
from thunder_torch_ops.autograd_symbols import register_hook

_NOT_REPLAYED = (UNDROPPABLE | {Tag.RANDOM}) - {Tag.MAY_RAISE}


def replay_trace(trace: Trace, node: Node, primal: Primal) -> Trace | None:
    """The node's forward lines, or `None` if a line with a gradient cannot run twice.

    The trace takes the node's inputs, and then constants such as random numbers, which are kept and not drawn again.
    """
    boundary = names_in(node.inputs)
    outputs = names_in(node.outputs)
    own = {out.name for step in node.steps for out in step.line.flat_proxy_outs}

    def parts(line: BoundSymbol) -> list[BoundSymbol]:
        defined = {out.name for leaf in line.leaves() for out in leaf.flat_proxy_outs}
        hides_an_output = not outputs.isdisjoint(defined - names_in(line.flat_proxy_outs))
        if hides_an_output or not _NOT_REPLAYED.isdisjoint(line.tags) or not boundary.isdisjoint(defined):
            return [new for part in line.subsymbols for new in parts(part)]
        return [line]

    lines = [new for line in primal.between(boundary, outputs, own) for new in parts(line)]
    lines = prune(lines, node.outputs, keep=lambda line: line.sym is register_hook and line.args[0].name in own)
    constants = free_values(lines, node.outputs, node.inputs)
    if any(value.name in own and value.requires_grad for value in tensors_among(constants)):
        return None
    return trace.with_body(lines, tuple(node.outputs), name="replay", args=(*node.inputs, *constants))


class _OldValues:
    """The values that the forward pass had, by name, for one replay."""

    def __init__(self, values: dict[str, Any], arguments: Sequence[Any]) -> None:
        self._values = values
        self._outside = {_address(value) for value in arguments if isinstance(value, torch.Tensor)}

    def restore(self, name: str, tensor: torch.Tensor) -> None:
        """Give a tensor of the replay its old values, unseen by autograd. The caller's memory is left alone."""
        old = self._values.get(name)
        is_expanded = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))
        if isinstance(old, torch.Tensor) and _address(tensor) not in self._outside and not is_expanded:
            tensor.data.copy_(old.data)

    def read(self, name: str) -> torch.Tensor:
        """The value that the forward pass had under this name."""
        old: torch.Tensor = self._values[name]
        return old.detach()


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


_restore = Symbol(
    "restore",
    lambda *args: None,
    "autodiff.restore",
    is_prim=True,
    calls_pytorch=True,
    tags={Tag.EFFECT},
    python_impl=_OldValues.restore,
)
_read = Symbol(
    "old_value", lambda *args: None, "autodiff.old_value", is_prim=True, calls_pytorch=True, python_impl=_OldValues.read
)


def compile_replay(
    replay: Trace, tape: Tape, saved: Sequence[Proxy], recomputing: Sequence[BoundSymbol]
) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
    """A function of the replay's arguments and the saved values. `recomputing` are the lines that backward repeats."""
    recomputing = [line for line in recomputing if line.flat_proxy_outs and checkpoint_of(line) is None]
    recomputing = _computable(recomputing, saved)
    known = [*saved, *(out for line in recomputing for out in line.flat_proxy_outs)]
    recompute = imperative_callable(replay.with_body(recomputing, tuple(known), name="old_values", args=tuple(saved)))
    ends = {graph.name: tape.graphs[graph.name] for graph in known if graph.name in tape.graphs}
    names = names_in(known).union(*map(names_in, ends.values()))
    with replay.recording() as lines:
        old_values = AnyProxy(name="old_values")
        for line in replay.body:
            _record_restoring(line, replay, tape, names, old_values)
    forward = imperative_callable(replay.with_body(lines, args=(old_values, *replay.args)))

    def run(arguments: Sequence[Any], saved_values: Sequence[Any]) -> Any:
        with torch.no_grad():
            values = dict(zip((value.name for value in known), recompute(*saved_values)))
        for graph, proxies in ends.items():
            pairs = zip(proxies, opaque.ends_of(values[graph]))
            values |= {proxy.name: end for proxy, end in pairs if isinstance(end, torch.Tensor)}
        return forward(_OldValues(values, arguments), *arguments)

    return run


def _computable(lines: Sequence[BoundSymbol], given: Sequence[Proxy]) -> list[BoundSymbol]:
    known = names_in(given)
    kept = []
    for line in lines:
        if known.issuperset(names_in(line.flat_proxy_args)):
            known |= names_in(line.flat_proxy_outs)
            kept.append(line)
    return kept


def _record_restoring(line: BoundSymbol, trace: Trace, tape: Tape, known: set[str], old_values: AnyProxy) -> None:
    """Record a line, and after it what restores those of its values that are `known`."""
    results = names_in(line.flat_proxy_outs)
    computing = (leaf for leaf in line.leaves() if not leaf.is_view and leaf.sym is not prims.convert_element_type)
    inner = {out.name for leaf in computing for out in leaf.flat_proxy_outs} - results
    substitute = next((tape.replays[name] for name in results if name in tape.replays), None)
    if substitute is not None and substitute.kept.name in known and line.flat_proxy_args[0].name not in known:
        with trace.recording(like=line) as lines:
            kept = TensorProxy(like=substitute.kept)
            current_builder().record(_read.bind(old_values, substitute.kept.name, output=kept))
            result = substitute.function(kept)
        current_builder().extend(redirect(lines, result, line))
    elif line in tape.decomposed and not known.isdisjoint(inner):
        for part in line.subsymbols:
            _record_restoring(part, trace, tape, known, old_values)
        return
    else:
        current_builder().record(line)
    for out in tensors_among(line.flat_proxy_outs):
        if out.name in known:
            current_builder().record(_restore.bind(old_values, out.name, out, output=None))
