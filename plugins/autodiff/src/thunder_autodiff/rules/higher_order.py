"""The gradient of flex attention. PyTorch's own graph would keep every tile's scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunder_autodiff.chunking.running import Chunked, in_chunks, in_chunks_with_gradients
from thunder_autodiff.rules.definition import derivative, grad_rule, needs_grad
from thunder_core import TensorProxy, current_builder, get_grad, put_grad
from thunder_core.ir.symbol import propagate_requires_grad
from thunder_prims import clang
from thunder_torch_ops.higher_order import flex_attention as flex

T = TensorProxy


@derivative(flex.flex_attention)
def flex_attention(
    grads: Any, results: Any, mods: Any, query: T, key: T, value: T, scale: Any, captured: Any, order: Any
) -> None:
    out, log_total, _ = results
    wanted = tuple(position for position, each in enumerate(captured[0]) if needs_grad(each))
    operands = [query, key, value, *(captured[0][position] for position in wanted)]
    found = [TensorProxy(like=operand, shape=operand.shape) for operand in operands]
    grad = clang.zeros_like(out) if grads[0] is None else grads[0]
    line = flex.flex_attention_backward.bind(
        mods, query, key, value, scale, captured, wanted, out, log_total, grad, grads[1], output=found
    )
    propagate_requires_grad(line)
    current_builder().record(line)
    for operand, gradient in zip(operands, found):
        put_grad(operand, gradient)


@grad_rule(in_chunks)
def in_chunks_grad(chunked: Chunked, rows: Sequence[T], shared: Sequence[Any]) -> list[T]:
    """Compute each chunk again in backward, unless the one result with a gradient is a sum.

    The gradients are then multiples of those for a cotangent of 1, which forward finds while it has the chunk.
    """
    operands = [*rows, *shared]
    wanted = tuple(position for position, operand in enumerate(operands) if needs_grad(operand))
    grads = [TensorProxy(like=operands[at], shape=operands[at].shape, requires_grad=False) for at in wanted]
    inner = chunked.subprogram.trace.output
    results = [
        TensorProxy(like=each, shape=() if at == chunked.summed else (rows[0].shape[0], each.shape[1]))
        for at, each in enumerate(inner)
    ]
    for result, each in zip(results, inner):
        result.requires_grad = each.requires_grad
    record = current_builder().record
    if chunked.summed is None:
        record(in_chunks.bind(chunked, rows, shared, output=results))
        seeds = [get_grad(result) if result.requires_grad else None for result in results]
        record(in_chunks_with_gradients.bind(chunked, rows, shared, wanted, seeds, False, output=([], grads)))
    else:
        total = results[chunked.summed]
        seeds = [clang.full((), 1, device=total.device, dtype=total.dtype) if r is total else None for r in results]
        record(in_chunks_with_gradients.bind(chunked, rows, shared, wanted, seeds, True, output=(results, grads)))
        scale = get_grad(total)
        grads = [clang.convert(grad * scale, grad.dtype) for grad in grads]
    for position, grad in zip(wanted, grads):
        put_grad(operands[position], grad)
    return results
