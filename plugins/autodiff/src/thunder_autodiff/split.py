"""The autodiff transform: from a computation to a forward trace, whose runner attaches the backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunder_autodiff.backward import BackwardPass
from thunder_autodiff.bridge import Bridge, GradMode
from thunder_autodiff.nested import expand_gradients
from thunder_autodiff.nodes import plan_nodes, single_node
from thunder_autodiff.primal import Primal
from thunder_autodiff.rematerialization import Rematerializer, free_values
from thunder_autodiff.tape import Step, Tape
from thunder_core import BoundSymbol, Executor, Proxy, Tag, TensorProxy, Trace, get_compile_option, transform
from thunder_core.pipeline import current_pipeline
from thunder_core.symbol import names_in, propagate_requires_grad, proxies_in, swap_proxies, tensors_among
from thunder_core.trace import prune
from thunder_prims import clang, prims
from thunder_torch_ops.autograd_symbols import new_leaf


@transform(stage="autodiff")
def inner_gradients(trace: Trace, executors_list: Sequence[Executor]) -> Trace:
    return trace if trace.in_order else expand_gradients(trace, executors_list)


@transform(stage="autodiff", after=["inner_gradients"])
def autodiff(trace: Trace, executors_list: Sequence[Executor]) -> Trace:
    body = trace.body
    if not any(arg.requires_grad for arg in tensors_among(trace.args)) and not any(
        Tag.LEAF in line.tags for line in body
    ):
        return trace
    if get_compile_option("disable_torch_autograd", "whether to compile only the forward pass"):
        return trace.with_body(_without_leaves(body), runner=GradMode(False))
    if trace.in_order:
        return trace.with_body(body, runner=GradMode(True))
    for line in body:
        propagate_requires_grad(line)
    if not torch.is_grad_enabled() and all(Tag.NO_GRAD in line.marks or not line.flat_proxy_outs for line in body):
        return trace
    core = [line for line in body if Tag.TAIL not in line.marks]
    tail = [line for line in body if Tag.TAIL in line.marks]
    results = free_values(tail, trace.output)
    arguments = names_in(trace.args)
    differentiable = [value for value in tensors_among(results) if value.requires_grad and value.name not in arguments]

    tape = Tape(trace, executors_list)
    relevant = set(prune(core, differentiable, keep=lambda line: not line.flat_proxy_outs))
    steps = {line: tape.add(line) if line in relevant else [Step(line, [line])] for line in core}
    forward = [new for some in steps.values() for step in some for new in step.forward]
    has_joint_transforms = bool(current_pipeline().stages["joint"])
    # Each node would run such a line again, and how often a collective runs must not depend on the cut.
    is_one_node = has_joint_transforms or any(Tag.RECOMPUTE in line.tags for line in core)
    nodes = (single_node if is_one_node else plan_nodes)(tape.steps, differentiable)
    primal = Primal(core)
    passes = [BackwardPass(trace, tape, node, primal) for node in nodes]
    if has_joint_transforms and passes:
        forward, steps = passes[0].transform_jointly(forward, results), {}
    results = list(proxies_in([results, [node.outputs for node in nodes], [each.inputs for each in passes]]))

    rematerializer = Rematerializer(trace, forward, results, executors_list)
    backward = [line for each in passes for line in each.lines]
    chosen = names_in(rematerializer.choose(proxies_in([each.needs for each in passes]), backward))
    for each in passes:
        each.settle(rematerializer, chosen)
    saved = proxies_in([each.saved for each in passes])
    held = proxies_in([each.replay.args[len(each.inputs) :] for each in passes])
    checks = [line for each in passes for line in each.checks]
    lines = _regrouped(steps, forward, names_in([saved, held, results, free_values(checks, ())]))
    lines = _before_stores(lines, checks)
    lines, copies = _with_copies(
        trace, lines, [v for v in tensors_among(saved) if v.storage in rematerializer.must_copy]
    )
    ending = trace.with_body(tail, name="tail", args=tuple(results), in_order=True)
    output = tuple(results), swap_proxies(saved, copies), held
    bridge = Bridge(passes, ending, saved, held, grad_was_enabled=torch.is_grad_enabled())
    return trace.with_body(_without_leaves(lines), output, runner=bridge)


def _without_leaves(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Autodiff has dealt with these lines, and PyTorch's autograd need not see them."""
    idle = (new_leaf, prims.with_history, prims.overwriting)
    return [line.replace(sym=prims.detach, args=line.args[:1]) if line.sym in idle else line for line in lines]


def _regrouped(steps: dict[BoundSymbol, list[Step]], forward: list[BoundSymbol], wanted: set[str]) -> list[BoundSymbol]:
    """The forward lines, each as whole as it can be while it shows the `wanted` values that are inside it."""

    def opened(line: BoundSymbol) -> list[BoundSymbol]:
        inside = {out.name for leaf in line.leaves() for out in leaf.flat_proxy_outs} - names_in(line.flat_proxy_outs)
        return [line] if wanted.isdisjoint(inside) else [new for part in line.subsymbols for new in opened(part)]

    if not steps:
        return [new for line in forward for new in opened(line)]
    lines = []
    for line, some in steps.items():
        unchanged = all(step.forward == [step.line] for step in some)
        lines += [line] if unchanged else [new for step in some for new in step.forward]
    return [new for line in lines for new in opened(line)]


def _with_copies(
    trace: Trace, lines: list[BoundSymbol], values: list[TensorProxy]
) -> tuple[list[BoundSymbol], dict[str, Any]]:
    """Copy the saved values whose memory may be overwritten."""
    with trace.recording() as copying:
        copies: dict[str, Proxy] = {value.name: clang.clone(value) for value in values}
    return _before_stores(lines, copying), copies


def _before_stores(lines: list[BoundSymbol], extra: list[BoundSymbol]) -> list[BoundSymbol]:
    first_store = next((index for index, line in enumerate(lines) if Tag.WRITE in line.tags), len(lines))
    return [*lines[:first_store], *extra, *lines[first_store:]]
