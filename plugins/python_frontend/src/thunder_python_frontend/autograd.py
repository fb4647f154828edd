"""What a program does with autograd itself: `backward()`, custom functions, hooks and checkpoints."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.hooks import BackwardHook

from thunder_core import CannotCompile
from thunder_core.pytree import tree_leaves
from thunder_python_frontend import tensors
from thunder_python_frontend.values import has_type
from thunder_torch_ops.autocast import autocast_state

if TYPE_CHECKING:
    from thunder_python_frontend.tracer import Tracing


@contextlib.contextmanager
def _recording(tracing: Tracing) -> Iterator[None]:
    try:
        yield
    except CannotCompile as refusal:
        tracing.refuse(refusal.reason)


@contextlib.contextmanager
def _without_effects(tracing: Tracing, what: str) -> Iterator[None]:
    """For code that eager runs during the backward pass, where the epilogue cannot follow."""
    effects = len(tracing.log) + tracing.draws
    yield
    if len(tracing.log) + tracing.draws > effects:
        tracing.refuse(f"{what} has a side effect in Python")


def backward(
    tracing: Tracing,
    outputs: Any,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    inputs: Any = None,
) -> None:
    tracing.later.require_unchanged()
    outputs, gradient, inputs = tensors.prepared(tracing, torch.autograd.backward, (outputs, gradient, inputs))
    with _recording(tracing):
        found = tracing.recorder.gradients(outputs, gradient, retain_graph, create_graph)
    wanted = None if inputs is None else {id(tensor) for tensor in tree_leaves(inputs)}
    if wanted is not None and not wanted <= {id(leaf) for leaf, _ in found}:
        tracing.refuse("it calls backward() for inputs that are not leaves")
    for leaf, addition in found:
        if wanted is not None and id(leaf) not in wanted:
            continue
        total = tensors.get_grad(tracing, leaf)
        if total is not None and not create_graph:
            with torch.no_grad():
                tensors.call(tracing, torch.Tensor.add_, (total, addition), {})
        else:
            total = addition if total is None else tensors.call(tracing, torch.add, (total, addition), {})
            tensors.set_field(tracing, leaf, "grad", total)


def _backward_of_many(tracing: Tracing, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    backward(tracing, tensors, grad_tensors, *args, **kwargs)


def apply_function(tracing: Tracing, cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`Function.apply`. Its backward is traced now, right after its forward."""
    forward = tracing.get_attribute(cls, "forward")
    setup = tracing.get_attribute(cls, "setup_context")
    has_setup = setup is not torch.autograd.Function.setup_context
    if has_setup:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args = bound.args
    elif kwargs:
        raise TypeError("apply() takes no keyword arguments")
    for arg in args:
        if has_type(arg, torch.Tensor):
            tensors.use(tracing, arg)

    def run_forward(context: Any) -> Any:
        result = tracing.call(forward, args if has_setup else (context, *args), {})
        if has_setup:
            tracing.call(setup, (context, args, result), {})
        return _used(tracing, result)

    def run_backward(context: Any, *grads: Any) -> Any:
        outer = tracing.is_in_backward
        tracing.is_in_backward = True
        tracing.later.watch(context, cls.__name__)
        autocasting = [device_type for device_type, _ in autocast_state()]
        try:
            for device_type in autocasting:
                tracing.modes.set(torch.is_autocast_enabled, device_type, False)
            with _without_effects(tracing, f"the backward of {cls.__name__}"):
                return _used(tracing, tracing.call(tracing.get_attribute(cls, "backward"), (context, *grads), {}))
        finally:
            tracing.is_in_backward = outer
            tracing.later.watch_context(context, cls.__name__)
            for device_type in autocasting:
                torch.set_autocast_enabled(device_type, True)

    with _recording(tracing):
        return tracing.recorder.custom_function(args, run_forward, run_backward)


def _used(tracing: Tracing, result: Any) -> Any:
    for item in result if type(result) is tuple else (result,):
        if has_type(item, torch.Tensor):
            tensors.use(tracing, item)
    return result


def checkpoint(
    tracing: Tracing, function: Any, /, *args: Any, use_reentrant: Any = None, context_fn: Any = None, **kwargs: Any
) -> Any:
    if context_fn is not None:
        tracing.refuse("it gives checkpoint() a context_fn")
    for option in ("preserve_rng_state", "determinism_check", "debug", "early_stop"):
        kwargs.pop(option, None)
    if not torch.is_grad_enabled():
        return tracing.call(function, args, kwargs)
    arguments = [arg for arg in args if has_type(arg, torch.Tensor)]
    if use_reentrant is not False and not any(tensors.get_field(tracing, arg, "requires_grad") for arg in arguments):
        tracing.refuse("a reentrant checkpoint has no argument that requires grad")
    with _recording(tracing), _without_effects(tracing, "a checkpointed function, which eager runs twice,"):
        return tracing.recorder.checkpoint(lambda: tracing.call(function, args, kwargs))


class HookHandle:
    """What a traced `register_hook` returns."""

    def remove(self) -> None:
        """Never traced: its model refuses."""


def _register_hook(tracing: Tracing, tensor: torch.Tensor, hook: Any) -> Any:
    with _recording(tracing):
        tracing.recorder.register_hook(tensors.use(tracing, tensor), tracing.later.add_hook(hook))
    return HookHandle()


def _set_up_module_hook(setup: Callable[..., Any], tracing: Tracing, hook: BackwardHook, values: Any) -> Any:
    """Traced any further, it would be refused all the same, but for a reason that means nothing to the user."""
    leaves = values if type(values) is tuple else (values,)
    if torch.is_grad_enabled() and any(has_type(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves):
        tracing.refuse("it calls a module that has a backward hook")
    return tracing.call_python(setup, (hook, values), {})


def models() -> dict[Any, Callable[..., Any]]:
    apply = vars(torch.autograd.Function)["apply"]  # it is written in C from PyTorch 2.14
    return {
        torch.Tensor.backward: backward,
        torch.autograd.backward: _backward_of_many,
        getattr(apply, "__func__", apply): apply_function,
        torch.Tensor.register_hook: _register_hook,
        HookHandle.remove: lambda tracing, handle: tracing.refuse("it removes a tensor's hook"),
        **{
            setup: functools.partial(_set_up_module_hook, setup)
            for setup in (BackwardHook.setup_input_hook, BackwardHook.setup_output_hook)
        },
    }
