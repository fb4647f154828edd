"""Knows the functions that read a tensor's memory without an operator, and so have to be handed its true values."""

from __future__ import annotations

import functools

import torch

from thunder_python_frontend import private
from thunder_torch_ops.definition import resolve, spellings

_NAMES = (
    "Tensor.tolist", "Tensor.__repr__", "Tensor.__format__", "Tensor.new_tensor", "torch.tensor", "torch.as_tensor",
    "torch.asarray", "torch.lstm", "torch.gru", "torch.rnn_tanh", "torch.rnn_relu", "torch._pad_packed_sequence",
    "torch.ctc_loss", "F.ctc_loss",
)  # fmt: skip


@functools.cache
def _functions() -> frozenset[int]:
    return frozenset(id(resolve(path)) for path in spellings(*_NAMES))


def reads_directly(function: object) -> bool:
    """Whether a function reads its arguments' memory without an operator."""
    return id(function) in _functions()


def printing_like(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A tensor with these values that prints as `like` would."""
    node = None if like.grad_fn is None else type(like.grad_fn).__name__
    return printing_as(values, isinstance(like, torch.nn.Parameter), like.requires_grad, node)


def printing_as(values: torch.Tensor, is_parameter: bool, requires_grad: bool, node: str | None) -> torch.Tensor:
    """A tensor with these values, which prints as a parameter, as a leaf, or as the result of a node of that name."""
    if is_parameter:
        return torch.nn.Parameter(values, requires_grad)
    if not requires_grad:
        return values
    with torch.inference_mode(False), torch.enable_grad():
        leaf = (values.clone() if values.is_inference() else values.detach()).requires_grad_()
        result: torch.Tensor = leaf if node is None else private.node_named(node).apply(leaf)
    return result
