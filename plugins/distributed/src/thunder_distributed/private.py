"""Every use of PyTorch's private API in this package."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree

all_leaves = _pytree.tree_leaves  # it knows the containers that libraries register, such as a model's output
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
zero_each = torch._foreach_zero_
multiply_each = torch._foreach_mul_
divide_each = torch._foreach_div_


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which a module's attributes find its parameters. Unlike `setattr`, it takes any tensor."""
    return module._parameters


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its buffers."""
    return module._buffers


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which a module keeps its submodules."""
    return module._modules


def version_of(tensor: torch.Tensor) -> int:
    """A count of the writes to a tensor."""
    return 0 if tensor.is_inference() else tensor._version


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Have `callback` called when the backward pass that is running has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(parameter: torch.Tensor) -> bool:
    """Whether the backward pass that is running adds to `parameter.grad`. `torch.autograd.grad` does not."""
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its way of saying that `torch.autograd.grad` captures this gradient
        return False


def leaves_used_since(first: Any, results: Iterable[torch.Tensor]) -> set[torch.Tensor]:
    """The leaves that `results` get their history from through nodes that this thread has made after node `first`."""
    start = first._sequence_nr()
    pending = [result.grad_fn for result in results]
    seen = set()
    leaves = set()
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen or node._sequence_nr() <= start:
            continue
        seen.add(node)
        if isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
            leaves.add(node.variable)
        pending += (parent for parent, _ in node.next_functions)
    return leaves
