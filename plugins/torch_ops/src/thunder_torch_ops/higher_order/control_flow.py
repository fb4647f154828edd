"""`torch.cond`, `while_loop` and `scan`, each as one line, whichever way its data goes and however long it runs.

PyTorch's autograd differentiates the steps that were taken. Each subprogram takes `captured` after its own arguments,
and `orders` has the order in memory of each result's axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunder_prims.dtypes import is_inexact
from thunder_torch_ops.higher_order.subprograms import Subprogram, as_described, higher_order

__all__ = ["cond", "scan", "while_loop"]

Tensors = Sequence[torch.Tensor]
Orders = Sequence[Sequence[int]]


def _results(found: Tensors, orders: Orders, arguments: Sequence[Any]) -> list[torch.Tensor]:
    results: list[torch.Tensor] = []
    for result, order in zip(found, orders, strict=True):
        results.append(as_described(result, order, [*arguments, *results]))
    return results


class _AlsoFrom(torch.autograd.Function):
    """A result that gives other tensors a gradient of zeros, as eager's does to those of the branch not taken."""

    generate_vmap_rule = True

    @staticmethod
    def forward(result: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.others = [(other.shape, other.dtype, other.device) for other in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.others)


def run_cond(
    if_true: Subprogram, if_false: Subprogram, predicate: torch.Tensor, captured: Sequence[Any], orders: Orders
) -> Tensors:
    """Run one of two subprograms."""
    branch = if_true if predicate else if_false
    results = branch.compiled(*captured)
    unread = [captured[at] for at in branch.unread if getattr(captured[at], "requires_grad", False)]
    if unread and torch.is_grad_enabled():
        results = [_AlsoFrom.apply(each, *unread) if is_inexact(each.dtype) else each for each in results]
    return _results(results, orders, captured)


def run_while_loop(step: Subprogram, holds: torch.Tensor, carried: Tensors, captured: Any, orders: Orders) -> Tensors:
    """Repeat `step`, which gives the condition for the next step and then the new values, while that `holds`."""
    values = carried
    while holds:
        holds, *values = step.compiled(*values, *captured)
    return _results(values, orders, [*carried, *captured])


def run_scan(step: Subprogram, carried: Tensors, sequences: Tensors, captured: Any, orders: Orders) -> Tensors:
    """Call `step` on the carried values and each item of the sequences. Give the last values and the stacked rest."""
    values = carried
    outputs = []
    for items in zip(*(sequence.unbind() for sequence in sequences)):
        results = step.compiled(*values, *items, *captured)
        values = results[: len(carried)]
        outputs.append(results[len(carried) :])
    return _results([*values, *map(torch.stack, zip(*outputs))], orders, [*carried, *sequences, *captured])


cond = higher_order(run_cond)
while_loop = higher_order(run_while_loop)
scan = higher_order(run_scan)
