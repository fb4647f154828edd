"""The `cudnn` executor. It builds a call's graphs before it claims the call, so a refusal leaves that to `sdpa`."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from thunder_core import (
    BoundSymbol,
    Decline,
    OperatorExecutor,
    TensorProxy,
    current_trace,
    get_compile_data,
    get_grad,
    layout,
    put_grad,
)
from thunder_core.claiming import report_failure
from thunder_core.executors import Implementation
from thunder_cudnn import graphs, kernels
from thunder_cudnn.library import why_unavailable
from thunder_cudnn.problem import Layout, Problem, describe
from thunder_prims import clang, prims

_ATTENTION = "torch.nn.functional.scaled_dot_product_attention"


class CudnnExecutor(OperatorExecutor):
    def __init__(self) -> None:
        super().__init__("cudnn", priority=500)
        self.register_implementation(_ATTENTION)

    def unavailable(self) -> str | None:
        return why_unavailable()

    def implementation(self, line: BoundSymbol) -> Implementation | None:
        """Each line gets its own, because its result has to keep the strides that eager gave it."""
        if line.sym.id != _ATTENTION:
            return super().implementation(line)
        return Implementation(
            checker=functools.partial(_check, line),
            execution_transform=functools.partial(_attend, line.output, False),
            grad_transform=functools.partial(_attend, line.output, True),
        )


def _like(query: TensorProxy, described: Layout, **options: Any) -> TensorProxy:
    return TensorProxy(like=query, shape=described.shape, strides=described.strides, **options)


def _forward_meta(query: TensorProxy, *rest: Any) -> tuple[TensorProxy, TensorProxy | None]:
    problem: Problem = rest[-1]
    statistics = _like(query, problem.statistics, name="logsumexp", dtype=torch.float32) if problem.training else None
    return _like(query, problem.out), statistics


def _backward_meta(grad: TensorProxy, *rest: Any) -> tuple[TensorProxy, ...]:
    problem: Problem = rest[-1]
    return tuple(_like(grad, each.dense) for each in (problem.query, problem.key, problem.value))


cudnn_ex = CudnnExecutor()
cudnn_sdpa_fwd = cudnn_ex.register_operator("cudnn_sdpa_fwd", meta=_forward_meta, fn=kernels.forward)
cudnn_sdpa_bwd = cudnn_ex.register_operator("cudnn_sdpa_bwd", meta=_backward_meta, fn=kernels.backward)


def _check(line: BoundSymbol, *args: Any, **kwargs: Any) -> bool | Decline:
    if current_trace().in_order:
        return Decline("PyTorch's own autograd runs this trace")
    problem = describe(line.output, line.output.requires_grad, *args, **kwargs)
    if isinstance(problem, Decline):
        return problem
    try:
        graphs.forward_graph(problem)
        if problem.training:
            graphs.backward_graph(problem)
    except graphs.Unsupported as refusal:
        return Decline(f"cuDNN has no kernel for it: {refusal}")
    except Exception as error:
        if (data := get_compile_data()) is not None:
            report_failure(data, cudnn_ex, error, line.location)
        return Decline(f"it failed with {type(error).__name__}: {error}")
    return True


def _attend(
    result: TensorProxy, with_backward: bool, query: TensorProxy, key: TensorProxy, value: TensorProxy,
    attn_mask: TensorProxy | None = None, *args: Any, **kwargs: Any,
) -> TensorProxy:  # fmt: skip
    problem = describe(result, result.requires_grad, query, key, value, attn_mask, *args, **kwargs)
    assert isinstance(problem, Problem)
    bias, is_idle = (None, None) if attn_mask is None else _bias(attn_mask, problem)
    seed = prims.philox_seed(query.device) if problem.dropout_p else None  # on the device, for CUDA graphs
    out, statistics = cudnn_sdpa_fwd(query, key, value, bias, seed, problem)
    attended = _without_rows(out, is_idle)
    if not layout.same_layout(result.shape, attended.strides, result.strides):
        attended = prims.restride(attended, result.strides)
    if with_backward:
        grad = _without_rows(get_grad(attended), is_idle)
        grads = cudnn_sdpa_bwd(grad, query, key, value, bias, seed, attended, statistics, problem)
        for tensor, its_grad in zip((query, key, value), grads):
            put_grad(tensor, its_grad)
    return attended


def _bias(mask: TensorProxy, problem: Problem) -> tuple[TensorProxy, TensorProxy]:
    """The mask as cuDNN takes it, and the rows that attend to nothing.

    Eager gives zeros for those, which cuDNN does not promise. So it sees them unmasked, and they are cleared after.
    """
    assert problem.bias is not None
    mask = clang.expand(mask, problem.bias.shape)
    if mask.dtype is torch.bool:
        mask = prims.where(mask, clang.full(mask.shape, 0.0, device=mask.device, dtype=problem.dtype), -math.inf)
    is_idle = clang.unsqueeze(prims.eq(prims.amax(mask, (3,)), -math.inf), 3)
    return _without_rows(mask, is_idle), is_idle


def _without_rows(tensor: TensorProxy, rows: TensorProxy | None) -> TensorProxy:
    if rows is None:
        return tensor
    cleared = prims.where(clang.expand(rows, tensor.shape), 0.0, tensor)
    return clang.with_strides(cleared, layout.preserved_strides(tensor.shape, tensor.strides))
