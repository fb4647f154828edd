"""Expands `torch.autograd.grad` inside a program into ordinary lines, so that a second-order step fuses whole."""

from __future__ import annotations

from collections.abc import Sequence

from thunder_autodiff.tape import FREED, Grads, Step, Tape, accumulate, needed_by
from thunder_core import (
    BoundSymbol,
    CannotCompile,
    Compilation,
    TensorProxy,
    Trace,
    current_builder,
    names_in,
    prune,
    tensors_among,
)
from thunder_core.ir.symbol import propagate_requires_grad
from thunder_core.ir.trace import redirect, with_own_proxies
from thunder_prims import clang, prims
from thunder_prims.tags import AutogradTag
from thunder_torch_ops.autograd_symbols import REENTRANT, WHOLE_GRAPH, autograd_grad, register_hook, with_backward


def expand_gradients(trace: Trace, compilation: Compilation) -> Trace:
    """Replace each call of `torch.autograd.grad` in a trace by the lines that compute its gradients."""
    if not any(line.sym is autograd_grad for line in trace.body):
        return trace
    trace = with_own_proxies(trace)
    lines: list[BoundSymbol] = []
    for line in trace.body:
        if line.sym is autograd_grad:
            lines = expand_gradient(trace, compilation, lines, line)
        else:
            propagate_requires_grad(line)
            lines.append(line)
    return trace.with_body(lines)


def _between(lines: list[BoundSymbol], inputs: set[str], outputs: Sequence[TensorProxy]) -> set[BoundSymbol]:
    """The lines on a path from an input to an output."""
    reached = set(inputs)
    downstream = []
    for line in lines:
        if not reached.isdisjoint(names_in(line.flat_proxy_args)):
            reached.update(out.name for out in tensors_among(line.flat_proxy_outs) if out.requires_grad)
            downstream.append(line)
    return set(prune(downstream, outputs, keep=lambda line: line.sym is register_hook))


def expand_gradient(
    trace: Trace, compilation: Compilation, earlier: list[BoundSymbol], call: BoundSymbol
) -> list[BoundSymbol]:
    """The `earlier` lines, and then those that compute the gradients that one `call` asks for."""
    outputs, inputs, cotangents, create_graph = call.args
    tape = Tape(trace, compilation, nested=True)
    relevant = _between(earlier, names_in(inputs), outputs)
    if create_graph and any(line.sym is with_backward and line.kwargs.get("once") for line in relevant):
        raise CannotCompile("it takes a gradient with create_graph=True through a once_differentiable", call.location)
    if WHOLE_GRAPH not in call.marks and any(REENTRANT in line.marks for line in relevant):
        raise CannotCompile("it calls torch.autograd.grad through a reentrant checkpoint", call.location)
    steps = [step for line in earlier for step in (tape.add(line) if line in relevant else [Step(line, [line])])]
    with trace.recording(like=call) as lines:
        current_builder().grad_enabled = create_graph
        seeds: Grads = {}
        for output, cotangent in zip(outputs, cotangents):
            accumulate(seeds, output, clang.full_like(output, 1) if cotangent is None else cotangent)
        backward, grads = tape.backward(tape.steps, seeds)
        lines += backward
        results: list[TensorProxy | None] = []
        for input, result in zip(inputs, call.output):
            if result is None:
                results.append(None)
                continue
            grad = grads[input.name] if input.name in grads else clang.zeros_like(input)
            # A copy, because the program may write to it, and it may be a cotangent or another input's gradient.
            results.append(prims.restride(grad, result.strides))
    lines = needed_by(redirect(lines, results, call), call.output)
    for line in lines:
        propagate_requires_grad(line)
    freed = tape.saving if AutogradTag.FREES_GRAPH in call.marks else set()
    return [line.marked(FREED) if step in freed else line for step in steps for line in step.forward] + lines
