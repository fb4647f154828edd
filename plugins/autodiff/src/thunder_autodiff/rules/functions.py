"""The gradient of a user's `autograd.Function`: its own backward, as the frontend traced it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunder_autodiff.rulebook import NeedsCompilation
from thunder_autodiff.rules.definition import grad_rule
from thunder_core import (
    BoundSymbol,
    CannotCompile,
    Compilation,
    Tag,
    TensorProxy,
    Trace,
    current_builder,
    current_trace,
    get_grad,
    put_grad,
    swap_proxies,
)
from thunder_core.ir.symbol import propagate_requires_grad
from thunder_prims import clang, prims
from thunder_torch_ops.autograd_symbols import with_backward


@grad_rule(with_backward)
@NeedsCompilation
def custom_function(
    compilation: Compilation,
    backward: Trace,
    outputs: Sequence[TensorProxy],
    inputs: Sequence[TensorProxy],
    captured: Any,
    once: bool = False,
) -> Any:
    """Record the traced backward of an `autograd.Function`, on this call's values."""
    trace = current_trace()
    results = tuple(map(prims.detach, outputs))
    cotangents = [get_grad(result) for result in results]
    # Backward may write to its gradients, so it gets copies, and is functionalized as a trace that owns them.
    with trace.recording() as copying:
        copies = [clang.clone(cotangent) for cotangent in cotangents]
    captured = swap_proxies(captured, {output.name: result for output, result in zip(outputs, results)})
    bindings = dict(zip((arg.name for arg in backward.args), (*captured, *copies)))
    body = renamed(backward.body, bindings)
    grads = backward.output
    block = trace.with_body([*copying, *body], swap_proxies(grads, bindings), args=(*captured, *cotangents))
    if any(Tag.WRITE in line.tags for line in body):
        stages = compilation.run_stage("functionalize", block)
        block = stages[-1] if stages else block
    if block.is_imperative:
        raise CannotCompile("the backward of an autograd.Function writes in a way that has no pure form")
    for line in block.body:
        propagate_requires_grad(line)
        current_builder().record(line.replace(marks=line.marks - {Tag.RESTORES_ALIASING}))
    for input, grad in zip(inputs, block.output):
        put_grad(input, grad)
    return results


def renamed(lines: Sequence[BoundSymbol], bindings: dict[str, Any]) -> list[BoundSymbol]:
    """The lines on other arguments, with new names for all that they define. `bindings` gains those too."""
    storages = {}
    for line in lines:
        for leaf in line.leaves():
            for arg in leaf.flat_proxy_args:
                if isinstance(arg, TensorProxy) and arg.name in bindings:
                    storages[arg.storage] = bindings[arg.name].storage
            for out in leaf.flat_proxy_outs:
                if isinstance(out, TensorProxy):
                    place = {"strides": out.strides, "offset": out.offset, "storage": storages.get(out.storage)}
                    bindings[out.name] = TensorProxy(out.name, like=out, **place)  # type: ignore[arg-type]
    return [line.swap(bindings) for line in lines]
