"""Handlers for what a program does with autograd itself: `backward()`, custom functions, hooks and checkpoints."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.hooks import BackwardHook

from thunder_core import CannotCompile
from thunder_core.pytree import tree_leaves
from thunder_python_frontend.handlers import Handlers, selective
from thunder_python_frontend.semantics import attributes, functions, tensors
from thunder_python_frontend.state.tracing import TracingState
from thunder_python_frontend.values import has_type
from thunder_torch_ops import transform_symbols
from thunder_torch_ops.autocast import autocast_state


@contextlib.contextmanager
def _recording(state: TracingState) -> Iterator[None]:
    """Fall back if the recorder cannot compile what the block asks of it."""
    try:
        yield
    except CannotCompile as error:
        state.fall_back(error.reason)


@contextlib.contextmanager
def _without_effects(state: TracingState, what: str) -> Iterator[None]:
    """Fall back if the block has a side effect. Eager runs it in the backward pass, which has no epilogue."""
    effects = state.effects.count
    yield
    if state.effects.count > effects:
        state.fall_back(f"{what} has a side effect in Python")


def backward(
    state: TracingState,
    outputs: Any,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    inputs: Any = None,
) -> None:
    """Stand for `Tensor.backward`: record the gradients, and add each to its leaf's `grad`."""
    if state.recorder.autograd.levels:
        state.fall_back("it calls backward() inside a transform")
    state.backward.require_unchanged()
    outputs, gradient, inputs = tensors.prepared(state, torch.autograd.backward, (outputs, gradient, inputs))
    with _recording(state):
        found = state.recorder.gradients(outputs, gradient, retain_graph, create_graph)
    wanted = None if inputs is None else {id(tensor) for tensor in tree_leaves(inputs)}
    if wanted is not None and not wanted <= {id(leaf) for leaf, _ in found}:
        state.fall_back("it calls backward() for inputs that are not leaves")
    for leaf, addition in found:
        if wanted is not None and id(leaf) not in wanted:
            continue
        total = tensors.get_grad(state, leaf)
        if total is not None and not create_graph:
            with torch.no_grad():
                tensors.call(state, torch.Tensor.add_, (total, addition), {})
        else:
            total = addition if total is None else tensors.call(state, torch.add, (total, addition), {})
            tensors.set_field(state, leaf, "grad", total)


def _backward_of_many(state: TracingState, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    backward(state, tensors, grad_tensors, *args, **kwargs)


def apply_function(state: TracingState, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Stand for `Function.apply`. The backward is traced now, right after the forward."""
    forward = attributes.get_attribute(state, cls, "forward")
    setup = attributes.get_attribute(state, cls, "setup_context")
    has_setup = setup is not torch.autograd.Function.setup_context
    entries = {level.entry for level in state.recorder.autograd.levels}
    _require_transformable(state, cls, entries, has_setup)
    if has_setup:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args = bound.args
    elif kwargs:
        raise TypeError("apply() takes no keyword arguments")
    for arg in args:
        if has_type(arg, torch.Tensor):
            tensors.use(state, arg)

    def run_forward(context: Any) -> Any:
        result = state.call(forward, args if has_setup else (context, *args), {})
        if has_setup:
            state.call(setup, (context, args, result), {})
        return _used(state, result)

    def run_backward(context: Any, *grads: Any) -> Any:
        outer = state.backward.is_running
        state.backward.is_running = True
        state.backward.watch(context, cls.__name__)
        autocasting = [device_type for device_type, _ in autocast_state()]
        try:
            for device_type in autocasting:
                state.modes.set(torch.is_autocast_enabled, device_type, False)
            with _without_effects(state, f"the backward of {cls.__name__}"):
                return _used(state, state.call(attributes.get_attribute(state, cls, "backward"), (context, *grads), {}))
        finally:
            state.backward.is_running = outer
            context.saved_tensors = state.subclasses.with_members(context.saved_tensors)
            state.backward.watch_context(context, cls.__name__)
            for device_type in autocasting:
                torch.set_autocast_enabled(device_type, True)

    def run_jvp(context: Any, *tangents: Any) -> Any:
        with _without_effects(state, f"the jvp of {cls.__name__}"):
            return _used(state, state.call(attributes.get_attribute(state, cls, "jvp"), (context, *tangents), {}))

    jvp = run_jvp if transform_symbols.enter_duals in entries else None
    tracked = [None if (flat := state.subclasses.find(arg)) and not flat.form.requires_grad else arg for arg in args]
    with _recording(state):
        result = state.recorder.custom_function(tracked, run_forward, run_backward, _is_once_differentiable(cls), jvp)
    state.effects.note_result(result)
    return result


def _require_transformable(state: TracingState, cls: type, entries: set[Any], has_setup: bool) -> None:
    """Fall back if an open transform would call a method of the function that is not traced, or would refuse it."""
    is_forward = transform_symbols.enter_duals in entries
    if is_forward and attributes.get_attribute(state, cls, "jvp") is torch.autograd.Function.jvp:
        state.fall_back(f"it takes a forward-mode derivative around {cls.__name__}, which has no jvp")
    if entries - {transform_symbols.enter_duals} and not has_setup:
        state.fall_back(f"it calls {cls.__name__} inside a transform of torch.func, and that has no setup_context")
    if transform_symbols.enter_vmap in entries and not attributes.get_attribute(state, cls, "generate_vmap_rule"):
        state.fall_back(f"it calls {cls.__name__} inside vmap, and that does not set generate_vmap_rule")


def _is_once_differentiable(cls: Any) -> bool:
    layers = [inspect.getattr_static(cls, "backward")]
    while hasattr(layers[-1], "__wrapped__"):
        layers.append(layers[-1].__wrapped__)
    codes = (getattr(layer, "__code__", None) for layer in layers)
    return any(code and code.co_qualname == "once_differentiable.<locals>.wrapper" for code in codes)


def _used(state: TracingState, result: object) -> Any:
    items = result if type(result) is tuple else (result,)
    for item in items:
        if has_type(item, torch.Tensor):
            tensors.use(state, item)
    return result


def checkpoint(
    state: TracingState,
    function: Callable[..., Any],
    /,
    *args: Any,
    use_reentrant: Any = None,
    context_fn: Any = None,
    **kwargs: Any,
) -> Any:
    """Stand for `torch.utils.checkpoint`: trace the function once, and have the backward recompute its lines."""
    if context_fn not in (None, torch.utils.checkpoint.noop_context_fn) and use_reentrant is not False:
        raise ValueError("Passing `context_fn` or `debug` is only supported when use_reentrant=False.")
    policy = selective.policy_of(state, context_fn)
    for option in ("preserve_rng_state", "determinism_check", "debug", "early_stop"):
        kwargs.pop(option, None)
    if not torch.is_grad_enabled():
        return state.call(function, args, kwargs)
    arguments = [arg for arg in args if has_type(arg, torch.Tensor)]
    if use_reentrant is not False and not any(tensors.get_field(state, arg, "requires_grad") for arg in arguments):
        state.fall_back("a reentrant checkpoint has no argument that requires grad")
    with _recording(state), _without_effects(state, "a checkpointed function, which eager runs twice,"):
        first = len(state.recorder.builder.lines)
        result = state.recorder.checkpoint(lambda: state.call(function, args, kwargs), use_reentrant is not False)
        if policy is not None:
            selective.mark_kept(state, policy, first)
        return result


class HookHandle:
    """What a traced `register_hook` returns."""

    def remove(self) -> None:
        """Do nothing here: the handler of this method falls back."""


def _register_hook(state: TracingState, tensor: torch.Tensor, hook: Any) -> Any:
    with _recording(state):
        state.recorder.register_hook(tensors.use(state, tensor), state.backward.add_hook(hook))
    return HookHandle()


def _set_up_module_hook(setup: Callable[..., Any], state: TracingState, hook: BackwardHook, values: Any) -> Any:
    """Fall back on a module's backward hook. Tracing on would too, but with a reason that tells the user nothing."""
    leaves = values if type(values) is tuple else (values,)
    if torch.is_grad_enabled() and any(has_type(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves):
        state.fall_back("it calls a module that has a backward hook")
    return functions.call_python(state, setup, (hook, values), {})


def handlers() -> Handlers:
    """Give the handlers of this module."""
    apply = vars(torch.autograd.Function)["apply"]  # it is written in C from PyTorch 2.14
    return {
        torch.Tensor.backward: backward,
        torch.autograd.backward: _backward_of_many,
        getattr(apply, "__func__", apply): apply_function,
        torch.Tensor.register_hook: _register_hook,
        HookHandle.remove: lambda state, handle: state.fall_back("it removes a tensor's hook"),
        **{
            setup: functools.partial(_set_up_module_hook, setup)
            for setup in (BackwardHook.setup_input_hook, BackwardHook.setup_output_hook)
        },
    }
