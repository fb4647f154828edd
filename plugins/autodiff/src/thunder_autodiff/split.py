"""The autodiff transform: from a computation to a forward trace, whose tail attaches the backward."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from thunder_autodiff import private
from thunder_autodiff.backward import BackwardPass
from thunder_autodiff.bridge import ForwardFunction, Tail, grad_mode_frame
from thunder_autodiff.nested import expand_gradients
from thunder_autodiff.nodes import plan_nodes, single_node
from thunder_autodiff.primal import Primal
from thunder_autodiff.rematerialization import Rematerializer, free_values, is_small
from thunder_autodiff.rulebook import require_only_installed_rules
from thunder_autodiff.tape import Step, Tape
from thunder_core import (
    BoundSymbol,
    CannotCompile,
    Compilation,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
    get_compile_option,
    names_in,
    proxies_in,
    prune,
    swap_proxies,
    tensors_among,
    transform,
)
from thunder_core.ir.symbol import with_requires_grad
from thunder_prims import clang, prims
from thunder_prims.tags import AutogradTag
from thunder_torch_ops.autograd_symbols import as_if_required, new_leaf, register_hook


@transform(stage="autodiff")
def inner_gradients(trace: Trace, compilation: Compilation) -> Trace:
    """Expand the gradients that the program takes itself into ordinary lines."""
    early = next((line for line in trace.body if line.sym is as_if_required), None) if trace.is_imperative else None
    if early is not None:
        raise CannotCompile("it branches on data after requires_grad_(), which cannot be put off", early.location)
    return trace if trace.is_imperative else expand_gradients(trace, compilation)


@transform(stage="autodiff", after=["inner_gradients"], inner_stages=["joint"], cache_key=require_only_installed_rules)
def autodiff(trace: Trace, compilation: Compilation) -> Trace:
    """Make the forward pass: it also gives what backward needs, and its tail attaches the backward passes."""
    has_leaves = any(Tag.LEAF in line.tags for line in trace.body)
    if not has_leaves and not any(arg.requires_grad for arg in tensors_among(trace.args)):
        return trace
    if get_compile_option("disable_torch_autograd"):
        return trace.with_body(_without_leaves(trace.body), frame=grad_mode_frame(False, compilation))
    if trace.is_imperative:
        return trace.with_body(trace.body, frame=grad_mode_frame(True, compilation))
    tracks_nothing = all(Tag.NO_GRAD in line.marks or not line.flat_proxy_outs for line in trace.body)
    if tracks_nothing and not compilation.grad_enabled:
        return trace
    changed: dict[str, TensorProxy] = {}
    body = [with_requires_grad(line, changed) for line in trace.body]
    return _split(trace.with_body(body, swap_proxies(trace.output, changed)), compilation)


def _split(trace: Trace, compilation: Compilation) -> Trace:
    """Differentiate a trace, choose what to save, and give its forward pass."""
    has_joint_transforms = bool(compilation.transforms["joint"])
    body, tail = _body_and_tail(trace, has_joint_transforms)
    results = free_values(tail, trace.output)
    arguments = names_in(trace.args)
    differentiable = [value for value in tensors_among(results) if value.requires_grad and value.name not in arguments]

    tape = Tape(trace, compilation, exposed={tensor.storage for tensor in tensors_among((*trace.args, *results))})
    relevant = set(prune(body, differentiable, keep=lambda line: not line.flat_proxy_outs))
    steps = {line: tape.add(line) if line in relevant else [Step(line, [line])] for line in body}
    forward = [new for some in steps.values() for step in some for new in step.forward]
    primal = Primal(body)
    passes = []
    if has_joint_transforms and differentiable:
        whole = BackwardPass(trace, tape, single_node(tape.steps, differentiable)[0], primal)
        if (transformed := whole.transform_jointly(forward, results)) is not None:
            forward = transformed
            steps = {}
            passes = [whole]
    if not passes:
        divide = single_node if _is_one_node(body) else plan_nodes
        nodes = divide(tape.steps, differentiable)
        passes = [BackwardPass(trace, tape, node, primal) for node in nodes]
    outputs = [each.node.outputs for each in passes]
    inputs = [each.inputs for each in passes]
    results = list(proxies_in([results, outputs, inputs]))

    needed = proxies_in([each.needs for each in passes])
    unread = [value for values in tape.unread.values() for value in values]
    cuts = names_in(inputs) & names_in(outputs)
    rematerializer = Rematerializer(trace, forward, results, needed, unread, cuts, compilation.executors)
    backward = [line for each in passes for line in each.lines]
    chosen = names_in(rematerializer.choose(backward))
    for each in passes:
        each.plan_saved_values(rematerializer, chosen)
    saved = proxies_in([each.saved for each in passes])
    written = {tensor.storage for line in body for tensor in line.written}
    overwritten = [value for value in tensors_among(proxies_in(inputs)) if value.storage in written]
    held = proxies_in([[each.replay_constants for each in passes], overwritten])
    checks = [line for each in passes for line in each.checks]
    lines = _forward_lines(steps, forward, names_in([saved, held, results, free_values(checks, ())]))

    # What backward or a replay reads is copied, if its memory may be overwritten before then.
    with trace.recording() as copying:
        originals = {v.name: v for v in tensors_among(saved) if v.storage in rematerializer.must_copy}
        originals |= {v.name: v for v in tensors_among(held) if v.storage in written}
        copies = {name: clang.clone(value) for name, value in originals.items()}
        copied = {v.name: rematerializer.originals[v.name] for v in saved if v.name in rematerializer.originals}
        weights = {name: value for name, value in copied.items() if value.name in trace.parameters and is_small(value)}
        copies |= _copied_together(weights)
        copies |= {name: clang.clone(value) for name, value in copied.items() if name not in weights}
    lines = _before_stores(lines, [*checks, *copying])

    output = tuple(results), swap_proxies(saved, copies), swap_proxies(held, copies)
    end = Tail(trace, copies)
    for argument in overwritten:
        end.keep_old_value(argument)
    makers = {out.name: each for each in passes for out in each.node.outputs}
    histories = collections.defaultdict(list)
    for line in tail:
        if line.sym is prims.take_history:
            histories[makers.get(line.args[1].name)].append(line)
    for line in histories[None]:
        end.give_history(line)
    for each in passes:
        end.attach(each)
        for line in histories[each]:
            end.give_history(line)
    frame = end.frame([line for line in tail if line.sym is not prims.take_history], output, compilation)
    annotations = (*trace.annotations, ForwardFunction(passes))
    return trace.with_body(_without_leaves(lines), output, frame=frame, annotations=annotations)


_copy_all = Symbol(
    "copy_all",
    lambda tensors: [TensorProxy(f"{tensor.name}_copy", like=tensor) for tensor in tensors],
    "autodiff.copy_all",
    is_prim=True,
    calls_pytorch=True,
    python_impl=private.copy_all,
)


def _copied_together(weights: dict[str, TensorProxy]) -> dict[str, TensorProxy]:
    """Copy small weights in one call. A model has hundreds, each of which would be a loop of its own in a fusion."""
    floats = {name: weight for name, weight in weights.items() if weight.is_floating_point() and len(weights) > 2}
    copies = dict(zip(floats, _copy_all(list(floats.values())))) if floats else {}
    return copies | {name: clang.clone(weight) for name, weight in weights.items() if name not in floats}


def _is_one_node(lines: Sequence[BoundSymbol]) -> bool:
    """Whether backward must be one node: each would repeat a `RECOMPUTE` line, which may be a collective."""
    return any(AutogradTag.RECOMPUTE in line.tags for line in lines)


def _body_and_tail(trace: Trace, has_joint_transforms: bool) -> tuple[list[BoundSymbol], list[BoundSymbol]]:
    """Divide the lines into those that autodiff handles, and those that run last, under PyTorch's autograd.

    A hook on a result goes to the tail, so that it also runs for a gradient with respect to that result.
    """
    has_many_nodes = not has_joint_transforms and not _is_one_node(trace.body)
    results = names_in(trace.output) if has_many_nodes else set()
    body: list[BoundSymbol] = []
    tail: list[BoundSymbol] = []
    for line in trace.body:
        is_late = Tag.RESTORES_ALIASING in line.marks or (line.sym is register_hook and line.args[0].name in results)
        (tail if is_late else body).append(line)
    return body, tail


def _without_leaves(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Replace the lines that only mark a history by `detach`, so that PyTorch's autograd does not see them."""
    idle = (new_leaf, as_if_required, prims.with_history, prims.overwriting)
    return [line.replace(sym=prims.detach, args=line.args[:1]) if line.sym in idle else line for line in lines]


def _forward_lines(
    steps: dict[BoundSymbol, list[Step]], forward: list[BoundSymbol], wanted: set[str]
) -> list[BoundSymbol]:
    """The forward lines, decomposed only as far as it takes to expose the `wanted` values."""

    def opened(line: BoundSymbol) -> list[BoundSymbol]:
        inside = {out.name for leaf in line.leaves() for out in leaf.flat_proxy_outs} - names_in(line.flat_proxy_outs)
        return [line] if wanted.isdisjoint(inside) else [new for part in line.subsymbols for new in opened(part)]

    if not steps:
        return [new for line in forward for new in opened(line)]
    lines = []
    for line, some in steps.items():
        if all(step.forward == [step.line] for step in some):
            lines.append(line)
        else:
            lines += [new for step in some for new in step.forward]
    return [new for line in lines for new in opened(line)]


def _before_stores(lines: list[BoundSymbol], extra: list[BoundSymbol]) -> list[BoundSymbol]:
    first_store = next((index for index, line in enumerate(lines) if Tag.WRITE in line.tags), len(lines))
    return [*lines[:first_store], *extra, *lines[first_store:]]
