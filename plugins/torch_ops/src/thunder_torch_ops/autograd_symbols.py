"""The lines by which a program talks to autograd. The autodiff plugin replaces them all.

Their `python_impl`s serve traces that run in order, under PyTorch's own autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from thunder_core import Symbol, Tag, TensorProxy, Trace
from thunder_core.ir.proxies import number_proxy
from thunder_core.pipeline.eager import imperative_callable
from thunder_prims.prims.views import view_of
from thunder_prims.tags import AutogradTag
from thunder_torch_ops import private

__all__ = [
    "REENTRANT",
    "WHOLE_GRAPH",
    "Checkpoint",
    "are_plain_leaves",
    "as_if_required",
    "autograd_grad",
    "has_no_hooks",
    "new_leaf",
    "only_fill_grad",
    "register_hook",
    "require_grad",
    "with_backward",
]  # fmt: skip


@attrs.frozen(eq=False)
class Checkpoint:
    """Marks the lines of one checkpointed call: backward recomputes their results."""


REENTRANT = "reentrant"
"""Marks the lines of a reentrant checkpoint, which only a backward pass through the whole graph may go through."""

WHOLE_GRAPH = "whole graph"
"""Marks an `autograd_grad` that stands for `backward()`."""


def _symbol(name: str, meta: Callable[..., Any], python_impl: Callable[..., Any], *tags: str) -> Symbol:
    return Symbol(
        name,
        meta,
        f"torch.{name}",
        is_prim=True,
        module="ltorch",
        calls_pytorch=True,
        tags=tags,
        python_impl=python_impl,
    )


def _alias(a: TensorProxy) -> TensorProxy:
    return view_of(a, a.shape, a.strides)


def _recorded_only(*args: Any) -> Any:
    raise TypeError("This line can be recorded only from a jitted function")


def _grad(outputs: Any, inputs: Any, cotangents: Any, create_graph: bool) -> tuple[Any, ...]:
    return torch.autograd.grad(outputs, inputs, cotangents, True, create_graph, allow_unused=True)


class _WithBackward(torch.autograd.Function):
    """An `autograd.Function` whose backward runs a trace."""

    @staticmethod
    def forward(ctx: Any, backward: Trace, outputs: Sequence[Any], captured: Sequence[Any], *inputs: Any) -> Any:
        results = {id(output): output.detach() for output in outputs}
        ctx.backward, ctx.constants = backward, [None if isinstance(c, torch.Tensor) else c for c in captured]
        ctx.save_for_backward(*(results.get(id(c), c) if isinstance(c, torch.Tensor) else None for c in captured))
        return tuple(results[id(output)] for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        captured = (constant if saved is None else saved for saved, constant in zip(ctx.saved_tensors, ctx.constants))
        return None, None, None, *imperative_callable(ctx.backward)(*captured, *grads)


class _WithFinalBackward(_WithBackward):
    """The same, with a backward that is `once_differentiable`."""

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> Any:
        return _WithBackward.backward(ctx, *grads)


def _with_backward(backward: Trace, outputs: Any, inputs: Any, captured: Any, once: bool = False) -> Any:
    return (_WithFinalBackward if once else _WithBackward).apply(backward, outputs, captured, *inputs)


autograd_grad = _symbol("autograd_grad", _recorded_only, _grad)
"""(outputs, inputs, cotangents, create_graph): a gradient, or `None`, for each input."""

with_backward = _symbol("with_backward", _recorded_only, _with_backward, Tag.VIEW)
"""(backward, outputs, inputs, captured): the outputs of an `autograd.Function`, with its traced backward attached.

`backward` takes `captured` and then a gradient for each output, and gives one for each input. With `once=True` it is
`once_differentiable`.
"""

register_hook = _symbol("register_hook", lambda a, hook: None, lambda a, hook: a.register_hook(hook), AutogradTag.HOOK)

new_leaf = _symbol("new_leaf", _alias, lambda a: a.detach().requires_grad_(), Tag.VIEW, Tag.LEAF)
"""`requires_grad_()` on a tensor that the program made."""

require_grad = _symbol("require_grad", _alias, torch.Tensor.requires_grad_, Tag.VIEW, Tag.LEAF, Tag.EFFECT)
"""`requires_grad_()` on an argument."""

as_if_required = _symbol("as_if_required", _alias, torch.Tensor.requires_grad_, Tag.VIEW, Tag.LEAF)
"""An argument as it is after `requires_grad_()`, where the argument itself changes only after the last check."""


def _test(name: str, test: Callable[..., bool]) -> Symbol:
    return _symbol(name, lambda *tensors: number_proxy(True), test, Tag.NOT_DIFFERENTIABLE)


has_no_hooks = _test("has_no_hooks", private.has_no_hooks)
are_plain_leaves = _test("are_plain_leaves", lambda *tensors: all(map(private.is_plain_leaf, tensors)))
only_fill_grad = _test("only_fill_grad", private.only_fill_grad)
