"""Gradients as functions. Inside a jitted function they are traced, and fuse, like any other code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from thunder_autodiff import private
from thunder_autodiff.bridge import ForwardFunction
from thunder_autodiff.rematerialization import free_values
from thunder_autodiff.tape import Tape, needed_by
from thunder_core import (
    BoundSymbol,
    Compilation,
    CompileData,
    TensorProxy,
    Trace,
    get_compile_data,
    proxies_in,
    tensors_among,
)
from thunder_core.pipeline.eager import imperative_callable
from thunder_core.pytree import tree_leaves, tree_map
from thunder_core.runtime.jit import compiler_of, jit

__all__ = [
    "autocast", "clear_grads", "extract_grads", "get_saved_for_backward_tensors", "grad",
    "make_aug_forward_and_backward", "populate_grads", "value_and_grad", "vjp",
]  # fmt: skip


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _variable(value: Any) -> Any:
    if not _is_differentiable(value):
        return value
    return value.view_as(value) if value.requires_grad else value.detach().requires_grad_()


def _pull_back(
    fn: Callable[..., Any], primals: Any, kwargs: Any, cotangents_for: Callable[..., Any]
) -> tuple[Any, Any]:
    tracked = torch.is_grad_enabled() and any(_is_differentiable(p) and p.requires_grad for p in tree_leaves(primals))
    with torch.enable_grad():
        variables = tree_map(_variable, primals)
        outputs = fn(*variables, **kwargs)
    results = tree_leaves(outputs)
    cotangents = cotangents_for(results)
    if len(cotangents) != len(results):
        raise RuntimeError(f"Got {len(cotangents)} cotangent(s), but the function has {len(results)} output(s)")
    pairs = [(r, c) for r, c in zip(results, cotangents) if c is not None and _is_differentiable(r) and r.requires_grad]
    inputs = [variable for variable in tree_leaves(variables) if _is_differentiable(variable)]
    found: Sequence[Any] = [None] * len(inputs)
    if pairs and inputs:
        wanted = [result for result, _ in pairs]
        seeds = [cotangent for _, cotangent in pairs]
        found = torch.autograd.grad(wanted, inputs, seeds, create_graph=tracked, allow_unused=True)
    remaining = iter(found)
    grads = tree_map(lambda variable: next(remaining) if _is_differentiable(variable) else None, variables)
    if not tracked:
        outputs = tree_map(lambda output: output.detach() if isinstance(output, torch.Tensor) else output, outputs)
    return outputs, grads


def vjp(fn: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """Make a function `(primals, cotangents)` that gives `fn`'s outputs and a gradient for each primal.

    A cotangent may be `None`.
    """

    def pull_back(primals: Any, cotangents: Any, **kwargs: Any) -> tuple[Any, Any]:
        primals = tuple(primals) if isinstance(primals, (tuple, list)) else (primals,)
        return _pull_back(fn, primals, kwargs, lambda results: tree_leaves(cotangents))

    return jit(pull_back)  # so that our rules apply. Inside a jitted function it is inlined


def value_and_grad(fn: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """Make a function that gives `fn`'s outputs and a gradient for each argument, for cotangents of ones."""

    def ones(results: list[Any]) -> list[Any]:
        return [torch.ones_like(result) if _is_differentiable(result) else None for result in results]

    return jit(lambda *args, **kwargs: _pull_back(fn, args, kwargs, ones))


def _trainable(owner: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    parameters = owner.parameters() if isinstance(owner, torch.nn.Module) else ()
    tensors = (leaf for leaf in (*private.all_leaves((args, kwargs)), *parameters) if isinstance(leaf, torch.Tensor))
    return list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())


def grad(jitted: Any) -> Callable[..., list[torch.Tensor]]:
    """Make a function that gives a jitted one's gradients, for cotangents of ones.

    They are those of the arguments, and then of the parameters, that require grad.
    """
    compiler = compiler_of(jitted)
    if compiler is None:
        raise TypeError("grad takes a jitted function or module. Pass what thunder.jit returned")

    def gradients(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        with torch.enable_grad():
            results = private.all_leaves(jitted(*args, **kwargs))
        outputs = [result for result in results if isinstance(result, torch.Tensor) and result.requires_grad]
        inputs = _trainable(jitted, args, kwargs)
        if not outputs or not inputs:
            return [torch.zeros_like(input) for input in inputs]
        return list(torch.autograd.grad(outputs, inputs, list(map(torch.ones_like, outputs)), materialize_grads=True))

    gradients._thunder_compiler = compiler  # type: ignore[attr-defined]
    return gradients


def populate_grads(grads: Iterable[torch.Tensor], module: Any = None, args: Any = None, kwargs: Any = None) -> None:
    """Store what `grad` returned in the `grad` of each argument and parameter."""
    for tensor, gradient in zip(_trainable(module, args, kwargs), grads, strict=True):
        tensor.grad = gradient


def extract_grads(module: torch.nn.Module) -> tuple[torch.Tensor, ...]:
    """The `grad` of each of a module's parameters that has one."""
    return tuple(parameter.grad for parameter in module.parameters() if parameter.grad is not None)


def clear_grads(module: Any) -> None:
    """Set the `grad` of each of a module's parameters to `None`."""
    if isinstance(module, torch.nn.Module):
        module.zero_grad(set_to_none=True)


def autocast(fn: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    """Wrap `fn` to run under autocast, on the CPU and on CUDA devices."""
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"autocast takes float16 or bfloat16, not {dtype}")
    has_cuda = torch.cuda.is_available()

    @functools.wraps(fn)
    def with_autocast(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", dtype), torch.autocast("cuda" if has_cuda else "cpu", dtype):
            return fn(*args, **kwargs)

    return with_autocast


def make_aug_forward_and_backward(line: BoundSymbol) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The two halves of a line's gradient, on real tensors.

    The first takes the line's arguments and gives `(result, saved)`. The second takes `(*saved, *cotangents)` and
    gives a gradient for each tensor among the arguments.
    """
    trace = Trace()
    compilation = Compilation(get_compile_data() or CompileData(None))
    with trace.recording() as lines:
        fresh = {
            arg.name: TensorProxy(
                like=arg, strides=arg.strides, requires_grad=arg.is_floating_point() or arg.is_complex()
            )
            for arg in tensors_among(line.flat_proxy_args)
        }
        args, kwargs = tree_map(lambda x: fresh[x.name] if isinstance(x, TensorProxy) else x, (line.args, line.kwargs))
        result = line.sym(*args, **kwargs)
        tape = Tape(trace, compilation)
        forward = [new for each in list(lines) for step in tape.add(each) for new in step.forward]
        seeds = {out.name: TensorProxy(like=out) for out in tensors_among(proxies_in(result))}
        backward, grads = tape.backward(tape.steps, seeds)
    output = tuple(grads.get(arg.name) for arg in fresh.values())
    backward = needed_by(backward, output)
    saved = tuple(free_values(backward, output, seeds.values()))
    run_forward = imperative_callable(
        trace.with_body(forward, (result, saved), name="forward", args=tuple(fresh.values()))
    )

    def augmented_forward(*args: Any, **kwargs: Any) -> Any:
        pairs = zip(line.flat_args, tree_leaves((args, kwargs)))
        tensors = {proxy.name: value for proxy, value in pairs if isinstance(proxy, TensorProxy)}
        return run_forward(*tensors.values())

    return augmented_forward, imperative_callable(
        trace.with_body(backward, output, name="backward", args=(*saved, *seeds.values()))
    )


def get_saved_for_backward_tensors(trace: Trace) -> tuple[TensorProxy, ...]:
    """The tensors that a forward trace saves."""
    if trace.annotation(ForwardFunction) is None:
        raise RuntimeError("This trace was not made by autodiff, so it saves nothing for a backward pass")
    return tuple(tensors_among(trace.output[1]))
