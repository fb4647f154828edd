"""What the two operators do at run time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from thunder_core.ir.layout import same_layout
from thunder_cudnn import graphs
from thunder_cudnn.problem import Layout, Problem
from thunder_torch_ops.attention.layouts import ALIGNMENT


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, seed: Tensor | None, problem: Problem
) -> tuple[Tensor, Tensor | None]:
    """Run attention. Gives the result, and the log-sum-exp if the problem is for training."""
    out = _empty(query, problem.out)
    statistics = query.new_empty(problem.statistics.shape, dtype=torch.float32) if problem.training else None
    graphs.forward_graph(problem).run(**_inputs(query, key, value, bias, seed, problem), out=out, statistics=statistics)
    return out, statistics


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, seed: Tensor | None, out: Tensor,
    statistics: Tensor, problem: Problem,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Compute the gradients of the query, the key and the value."""
    grads = {f"grad_{name}": _empty(query, getattr(problem, name).dense) for name in ("query", "key", "value")}
    saved = {"out": _laid_out(out, problem.out), "statistics": _laid_out(statistics, problem.statistics)}
    inputs = _inputs(query, key, value, bias, seed, problem)
    graphs.backward_graph(problem).run(**inputs, **saved, **grads, grad=_laid_out(grad, problem.out))
    return tuple(grads.values())


def _inputs(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, seed: Tensor | None, problem: Problem
) -> dict[str, Any]:
    given = {"query": query, "key": key, "value": value, "bias": bias}
    inputs = {name: _laid_out(tensor, getattr(problem, name)) for name, tensor in given.items() if tensor is not None}
    return inputs if seed is None else inputs | {"seed": seed, "offset": torch.zeros_like(seed)}


def _empty(like: Tensor, layout: Layout) -> Tensor:
    return like.new_empty_strided(layout.shape, layout.strides)


def _laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, or a copy of it, with the strides and the alignment that a graph takes for granted."""
    has_strides = tensor.stride() == layout.strides or same_layout(layout.shape, tensor.stride(), layout.strides)
    address = 0 if tensor.is_neg() else tensor.data_ptr()  # zeros from autograd may have no memory
    return tensor if has_strides and address and address % ALIGNMENT == 0 else _empty(tensor, layout).copy_(tensor)
