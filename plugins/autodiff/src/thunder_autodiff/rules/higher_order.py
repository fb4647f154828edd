"""The gradient of flex attention. PyTorch's own graph would keep every tile's scores."""

from __future__ import annotations

from typing import Any

from thunder_autodiff.rules.definition import derivative, needs_grad
from thunder_core import TensorProxy, current_builder, put_grad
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
