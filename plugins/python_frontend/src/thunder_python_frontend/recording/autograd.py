"""Records what a program does with autograd itself: gradients, hooks, checkpoints and custom functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_core import (
    BoundSymbol,
    CannotCompile,
    Storage,
    Tag,
    TensorProxy,
    Trace,
    names_in,
    tensors_among,
)
from thunder_core.pytree import tree_leaves
from thunder_prims import prims
from thunder_prims.dtypes import is_inexact
from thunder_prims.tags import AutogradTag
from thunder_python_frontend.recording.context import RecordingContext
from thunder_python_frontend.recording.eager_layout import strides_like
from thunder_python_frontend.recording.examples import with_history
from thunder_python_frontend.recording.queries import QUERIES, query
from thunder_python_frontend.recording.subprograms import captured_by, parameter_like
from thunder_torch_ops import autograd_symbols as symbols
from thunder_torch_ops import transform_symbols
from thunder_torch_ops.private import are_transforms_active, is_batched, is_tracked, is_wrapper


class FunctionContext:
    """The `ctx` of an `autograd.Function`, in plain Python, so that a frontend traces it like any object."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.saved_for_forward: tuple[Any, ...] = ()
        self.dirty_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()
        self.materialize_grads = True

    def save_for_backward(self, *tensors: Any) -> None:
        """Keep tensors for the backward."""
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Keep tensors for `jvp`."""
        self.saved_for_forward = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        """Declare the arguments that the forward has written to."""
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        """Declare the results that get no gradient."""
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether the backward gets zeros or `None` for a result that is not used."""
        self.materialize_grads = value


def _as_tuple(value: object) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


@query("torch.autograd.grad")
def grad(
    recorder: RecordingContext,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    """Record `torch.autograd.grad`."""
    if isinstance(inputs, dict):
        raise CannotCompile("it calls torch.autograd.grad on a dict of inputs")
    if is_grads_batched:
        options = retain_graph, create_graph, only_inputs, allow_unused, False, materialize_grads
        return _for_each_sample(recorder, grad_outputs, lambda some: grad(recorder, outputs, inputs, some, *options))
    examples = recorder.examples
    outputs = _as_tuple(outputs)
    inputs = _as_tuple(inputs)
    cotangents = (None,) * len(outputs) if grad_outputs is None else _as_tuple(grad_outputs)
    if recorder.autograd.has_hooks:
        raise CannotCompile("it takes a gradient after it has registered a hook, which would run in the middle of it")
    if any(map(examples.is_external, inputs)):
        _require_plain_leaves(recorder, [tensor for tensor in examples.external if tensor.requires_grad], inputs)
    real: Any = [[examples.real(tensor) for tensor in tensors] for tensors in (outputs, inputs, cotangents)]
    found = examples.run(
        torch.autograd.grad, *real, retain_graph, create_graph, allow_unused=allow_unused or materialize_grads
    )
    proxies = [tuple(map(examples.proxy, tensors)) for tensors in (outputs, inputs, cotangents)]
    described = tuple(None if g is None else TensorProxy(like=input) for g, input in zip(found, proxies[1]))
    is_retained = create_graph if retain_graph is None else retain_graph
    if is_transformed := any(map(is_wrapper, real[1])):  # such a gradient frees only its transform's own graph
        is_retained = True
        if not examples.has_placeholder_gradients:  # a pullback that was made under `no_grad` has no outer history
            create_graph = create_graph and any(each is not None and is_tracked(each) for each in found)
    line = symbols.autograd_grad.bind(*proxies, create_graph, output=described)
    line = line if create_graph else line.marked(Tag.NO_GRAD)
    recorder.builder.record(line if is_retained else line.marked(AutogradTag.FREES_GRAPH))
    results: list[torch.Tensor | None] = []
    for gradient, input, proxy in zip(found, real[1], described):
        if gradient is None or proxy is None:
            zeros = recorder.call(torch.zeros_like, (examples.visible(input),), {}) if materialize_grads else None
            results.append(zeros)
            continue
        # Autograd may hand out a cotangent itself, or an expanded tensor. The traced gradient is neither.
        with torch.set_grad_enabled(create_graph):
            if is_transformed or recorder.autograd.levels:
                copy = examples.run(torch.clone, gradient)
                proxy.strides = proxy.strides if is_batched(copy) else strides_like(copy, proxy.shape)
            else:
                copy = examples.run(_copied_like, gradient, input)
        examples.bind(copy, proxy)
        results.append(copy)
        if examples.has_placeholder_gradients or examples.placeholder_storages:
            examples.placeholder_storages.add(proxy.storage)
    return tuple(results)


def _for_each_sample(recorder: RecordingContext, cotangents: Any, pull_back: Callable[[Any], Any]) -> Any:
    """Record `pull_back` under a `vmap` over the cotangents."""
    stacks = _as_tuple(cotangents)
    if not all(isinstance(stack, torch.Tensor) and stack.ndim for stack in stacks):
        raise CannotCompile("it calls torch.autograd.grad with is_grads_batched=True, and a cotangent has no batch")
    size = recorder.proxy_of(stacks[0]).shape[0]
    level = recorder.call(transform_symbols.enter_vmap, (size, "error"), {})
    found = pull_back([recorder.call(transform_symbols.remove_batch_axis, (stack, 0, level), {}) for stack in stacks])
    stack = transform_symbols.add_batch_axis
    results = tuple(None if each is None else recorder.call(stack, (each, level, size, 0), {}) for each in found)
    recorder.call(transform_symbols.exit_vmap, (), {})
    return results


def _copied_like(source: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like).copy_(source)


def _require_plain_leaves(recorder: RecordingContext, tensors: Sequence[torch.Tensor], targets: Sequence[Any]) -> None:
    """Check that the tensors are leaves without hooks. An earlier history could link two of them unseen."""
    if not targets:  # the gradients go on to each tensor's `grad`
        symbol = symbols.only_fill_grad
    elif len(tensors) == len(targets) == 1:
        symbol = symbols.has_no_hooks
    else:
        symbol = symbols.are_plain_leaves
    test: Any = symbol.python_impl
    if not all(tensor.requires_grad for tensor in tensors) or not test(*tensors):
        raise CannotCompile("it takes gradients for outside tensors, and one of them has a history or a hook")
    recorder.builder.check(symbol(*map(recorder.examples.argument, tensors)), True)


def gradients(
    recorder: RecordingContext, outputs: Any, cotangents: Any, retain_graph: bool | None, create_graph: bool
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Record the gradients of all leaves, and give them as `(leaf, gradient)`."""
    leaves = [tensor for tensor in recorder.examples.external if recorder.examples.real(tensor).requires_grad]
    _require_plain_leaves(recorder, leaves, ())
    leaves += recorder.autograd.new_leaves
    if not leaves:
        raise RuntimeError("element 0 of tensors does not require grad and does not have a grad_fn")
    found = grad(recorder, outputs, leaves, cotangents, retain_graph, create_graph, allow_unused=True)
    recorder.builder.lines[-1] = recorder.builder.lines[-1].marked(symbols.WHOLE_GRAPH)
    return [(leaf, gradient) for leaf, gradient in zip(leaves, found) if gradient is not None]


@query("Tensor.requires_grad_")
def requires_grad_(recorder: RecordingContext, tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    """Record `Tensor.requires_grad_`."""
    real = recorder.examples.real(tensor)
    proxy = recorder.proxy_of(tensor)
    if recorder.autograd.may_make_variables:
        variable: torch.Tensor = recorder.call(transform_symbols.differentiate_by, (tensor,), {})
        return variable
    if are_transforms_active():
        raise CannotCompile("it calls requires_grad_() inside a transform of torch.func")
    if real.requires_grad == requires_grad:
        return tensor
    external = recorder.examples.is_external(tensor)
    if external and not requires_grad:
        raise CannotCompile("it turns off requires_grad on an outside tensor")
    real.requires_grad_(requires_grad)
    if external:
        symbol = symbols.as_if_required
    elif requires_grad:
        symbol = symbols.new_leaf
        recorder.autograd.new_leaves.append(tensor)
    else:
        symbol = prims.detach
    recorder.examples.bind(tensor, symbol(proxy))
    return tensor


def with_flags_set_late(trace: Trace, lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """The lines with each `requires_grad_()` on an argument put off until no check can start the call again."""
    end = max((index + 1 for index, line in enumerate(lines) if Tag.CHECK in line.tags), default=0)
    with trace.recording() as late:
        for line in lines[:end]:
            if line.sym is symbols.as_if_required:
                symbols.require_grad(line.args[0])
    rest = (
        line.replace(sym=symbols.require_grad) if line.sym is symbols.as_if_required else line for line in lines[end:]
    )
    return [*lines[:end], *late, *rest]


def _grad_line(recorder: RecordingContext, outputs: Any, inputs: Any, cotangents: Any, create_graph: bool) -> Any:
    return grad(recorder, outputs, inputs, cotangents, True, create_graph, allow_unused=True)


def _new_leaf_line(recorder: RecordingContext, tensor: torch.Tensor) -> torch.Tensor:
    return requires_grad_(recorder, recorder.call(torch.detach, (tensor,), {}))


# The function that a trace prints calls these symbols, and may be jitted in turn.
QUERIES[symbols.autograd_grad] = _grad_line
QUERIES[symbols.new_leaf] = _new_leaf_line
QUERIES[symbols.require_grad] = QUERIES[symbols.as_if_required] = requires_grad_


def register_hook(recorder: RecordingContext, tensor: torch.Tensor, hook: Any) -> None:
    """Record `Tensor.register_hook`."""
    if recorder.examples.is_external(tensor):
        raise CannotCompile("it registers a hook on an outside tensor, which outlives the call")
    if recorder.autograd.levels:
        raise CannotCompile("it registers a hook on a tensor inside a transform")
    if not tensor.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    recorder.examples.has_placeholder_gradients = recorder.autograd.has_hooks = True
    symbols.register_hook(recorder.proxy_of(tensor), hook)


def checkpoint(recorder: RecordingContext, run: Callable[[], Any], is_reentrant: bool) -> Any:
    """Call `run`, and mark the lines that it records for recomputation."""
    outer = recorder.builder.marks
    recorder.builder.marks = outer or frozenset({symbols.Checkpoint()})
    if is_reentrant:
        recorder.builder.marks |= {symbols.REENTRANT}
    start = len(recorder.builder.lines)
    try:
        result = run()
    finally:
        recorder.builder.marks = outer
    own: set[Storage] = set()
    for leaf in (leaf for line in recorder.builder.lines[start:] for leaf in line.leaves()):
        if Tag.EFFECT in leaf.tags or any(tensor.storage not in own for tensor in leaf.written):
            raise CannotCompile("a checkpointed function, which eager runs twice, has an effect on other tensors")
        own.update(out.storage for out in tensors_among(leaf.flat_proxy_outs) if not leaf.is_view)
    return result


def custom_function(
    recorder: RecordingContext,
    args: Sequence[Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    once: bool,
    jvp: Callable[..., Any] | None,
) -> Any:
    """Record the forward of an `autograd.Function`, and attach its traced backward and `jvp` to the results."""
    examples = recorder.examples
    tracked = torch.is_grad_enabled()
    needs_grad = tuple(isinstance(a, torch.Tensor) and is_tracked(examples.real(a)) for a in args)
    context = FunctionContext(needs_grad)
    with torch.no_grad():
        result = forward(context)
    results = result if isinstance(result, tuple) else (result,)
    outputs = [
        out
        for out in results
        if isinstance(out, torch.Tensor) and (out.is_floating_point() or out.is_complex())
        if not any(out is other for other in context.non_differentiable)
    ]
    if jvp is not None and outputs:
        result, outputs = _attach_jvp(recorder, context, args, result, outputs, jvp)
    if not (tracked and any(needs_grad) and outputs):
        return result
    if len(set(map(id, outputs))) < len(outputs) or (not context.materialize_grads and len(outputs) > 1):
        raise CannotCompile("an autograd.Function returns one tensor twice, or takes None for a gradient")
    inputs = [arg for arg, needed in zip(args, needs_grad) if needed]
    traced, captured = _trace_backward(recorder, context, result, outputs, needs_grad, backward)
    # Autograd neither copies nor checks the other tensors that backward reads, so it sees what they hold by then.
    checked = names_in([examples.proxy(tensor) for tensor in context.saved_tensors])
    unchecked = {tensor.storage for tensor in tensors_among(captured) if tensor.name not in checked}
    if any(arg.storage in unchecked for arg in tensors_among(recorder.trace.args)):
        raise CannotCompile("the backward of an autograd.Function reads an outside tensor that it has not saved")
    recorder.autograd.read_by_backward.append((len(recorder.trace.bound_symbols), unchecked))
    shared = {proxy.storage for proxy in tensors_among(map(examples.proxy, (*args, *examples.external)))}
    old = tuple(map(recorder.proxy_of, outputs))
    new = tuple(
        TensorProxy(like=p, strides=p.strides, requires_grad=True, storage=p.storage if p.storage in shared else None)
        for p in old
    )
    recorder.builder.grad_enabled = True
    options: dict[str, Any] = {"once": True} if once else {}
    recorder.builder.record(
        symbols.with_backward.bind(traced, old, tuple(map(examples.proxy, inputs)), captured, output=new, **options)
    )
    examples.has_placeholder_gradients = True
    attached = examples.run(with_history, list(map(examples.real, outputs)), list(map(examples.real, inputs)))
    replacements = {}
    for out, real, before, proxy in zip(outputs, attached, old, new):
        proxy.offset = before.offset if proxy.storage is before.storage else 0
        if before.storage in examples.placeholder_storages:
            examples.placeholder_storages.add(proxy.storage)
        examples.bind(real, proxy)
        if any(out is dirty for dirty in context.dirty_tensors):
            real = recorder.call(torch.Tensor.copy_, (out, recorder.call(torch.clone, (real,), {})), {})
        replacements[id(out)] = real
    if isinstance(result, tuple):
        return tuple(replacements.get(id(out), out) for out in result)
    return replacements[id(result)]


def _attach_jvp(
    recorder: RecordingContext, context: FunctionContext, args: Sequence[Any], result: Any, outputs: list[torch.Tensor],
    jvp: Callable[..., Any],
) -> tuple[Any, list[torch.Tensor]]:  # fmt: skip
    """Trace a function's `jvp`, and give its result and its differentiable outputs with that attached."""
    examples = recorder.examples
    inputs = [arg for arg in args if isinstance(arg, torch.Tensor) and is_inexact(arg.dtype)]
    if context.dirty_tensors or not context.materialize_grads:
        raise CannotCompile("an autograd.Function with a jvp writes to an input, or takes None for a tangent")
    tangents = [parameter_like(recorder, input) for input in inputs]
    parameters = tuple(map(recorder.proxy_of, tangents))
    saved, context.saved_tensors = context.saved_tensors, context.saved_for_forward
    with recorder.builder.recording() as lines:
        remaining = iter(tangents)
        found = _as_tuple(jvp(context, *(next(remaining) if any(a is i for i in inputs) else None for a in args)))
    if any(line.tags & {Tag.BARRIER, Tag.EFFECT, Tag.WRITE} for line in lines) or len(found) != len(_as_tuple(result)):
        raise CannotCompile("the jvp of an autograd.Function depends on data, writes, or gives too few tangents")
    by_output = {id(out): examples.proxy(tangent) for out, tangent in zip(_as_tuple(result), found)}
    examples.has_placeholder_gradients = True
    recorder.builder.grad_enabled = False
    with torch.no_grad():
        attached = examples.run(with_history, list(map(examples.real, outputs)), list(map(examples.real, inputs)))
    for out, new in zip(outputs, attached):
        captured = captured_by(lines, parameters, by_output[id(out)])
        traced = recorder.trace.with_body(lines, by_output[id(out)], name="jvp", args=(*captured, *parameters))
        operands = tuple(map(recorder.proxy_of, inputs))
        examples.bind(new, transform_symbols.with_jvp(recorder.proxy_of(out), traced, operands, captured))
    replacements = {id(out): new for out, new in zip(outputs, attached) if not any(out is arg for arg in args)}
    context.saved_tensors = tuple(replacements.get(id(each), each) for each in saved)
    replacements |= {id(out): new for out, new in zip(outputs, attached)}
    results = tuple(replacements.get(id(out), out) for out in _as_tuple(result))
    return results if isinstance(result, tuple) else results[0], list(attached)


def _trace_backward(
    recorder: RecordingContext,
    context: FunctionContext,
    result: object,
    outputs: list[torch.Tensor],
    needs_grad: tuple[bool, ...],
    backward: Callable[..., Any],
) -> tuple[Trace, tuple[Any, ...]]:
    trace = recorder.trace
    examples = recorder.examples
    cotangents = {id(out): examples.run(torch.ones_like, examples.real(out).detach()) for out in outputs}
    for out in outputs:
        examples.bind(cotangents[id(out)], TensorProxy(like=recorder.proxy_of(out)))
    parameters = tuple(map(recorder.proxy_of, cotangents.values()))
    # With grad mode on, the lines can be differentiated again.
    with recorder.builder.recording() as lines, torch.enable_grad():
        grads = []
        for out in _as_tuple(result):
            idle = isinstance(out, torch.Tensor) and id(out) not in cotangents and context.materialize_grads
            grads.append(recorder.call(torch.zeros_like, (out,), {}) if idle else cotangents.get(id(out)))
        returned = _as_tuple(backward(context, *grads))
    if len(returned) < len(needs_grad) or any(extra is not None for extra in returned[len(needs_grad) :]):
        raise CannotCompile("the backward of an autograd.Function returns a wrong number of gradients")
    output = tuple(examples.proxy(gradient) for gradient, needed in zip(returned, needs_grad) if needed)
    captured = captured_by(lines, parameters, output)
    kept = {tensor.storage for tensor in tensors_among(captured)}
    for line in lines:
        if not line.tags.isdisjoint({Tag.BARRIER, Tag.EFFECT}) or any(t.storage in kept for t in line.written):
            raise CannotCompile("the backward of an autograd.Function depends on data, or writes to what it saved")
    if any(not isinstance(leaf, (TensorProxy, type(None))) for leaf in tree_leaves(output)):
        raise CannotCompile("the backward of an autograd.Function returns something that is no gradient")
    return trace.with_body(lines, output, name="backward", args=(*captured, *parameters)), captured


def require_unwritten(lines: Sequence[BoundSymbol], read_by_backward: Sequence[tuple[int, set[Storage]]]) -> None:
    """Raise if a line writes to memory that an earlier custom function's backward reads without saving it."""
    last_writes = {tensor.storage: index for index, line in enumerate(lines) for tensor in line.written}
    if any(last_writes.get(storage, -1) >= start for start, storages in read_by_backward for storage in storages):
        raise CannotCompile("it writes to a tensor that the backward of an autograd.Function reads and has not saved")
