"""Every use of PyTorch's private API in this package."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.utils import _pytree

all_leaves = _pytree.tree_leaves  # it knows the containers that libraries register, such as a model's output
set_grad_enabled = torch._C._set_grad_enabled  # the public class costs a microsecond
any_autocast_enabled = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast
has_storage = torch._C._has_storage  # batched and sparse tensors have none
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which is for `torch.func`. The prologue rules that out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def run_backward(
    outputs: Sequence[torch.Tensor | GradientEdge],
    cotangents: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor | GradientEdge],
    create_graph: bool,
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad` with the graph retained. That function imports sympy to compare the cotangents' shapes."""
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward(
        tuple(outputs),
        tuple(cotangents),
        True,
        create_graph,
        tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=False,
    )


def versions(values: Sequence[Any]) -> list[int]:
    """Counts of the writes to the tensors among `values`."""
    try:
        return [value._version for value in values if isinstance(value, torch.Tensor)]
    except RuntimeError:
        return [value._version for value in values if isinstance(value, torch.Tensor) and not value.is_inference()]


def without_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a non-view, because autograd forbids writes to a view that a custom node returns."""
    return tensor if tensor._base is None else tensor.detach()


def release_saved_tensors(context: Any) -> None:
    """Drop a node's references to its saved tensors, unless the graph is retained."""
    context.maybe_clear_saved_tensors()


runs_whole_graph = torch.autograd._is_checkpoint_valid  # no `inputs=` leaves out a part of it


def has_saved_tensor_hooks() -> bool:
    """Whether `saved_tensors_hooks` is in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_wanted(node: Any) -> bool:
    """Whether the backward pass that is running has a use for a gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its way of saying that `torch.autograd.grad` captures a leaf's gradient
        return True


def copy_all(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy floating-point tensors, in one launch on a GPU."""
    return list(torch._foreach_mul(tensors, 1))
