"""The `cudnn` executor. It builds a call's graphs before it claims the call, so a refusal leaves that to `sdpa`."""

from __future__ import annotations

import math
from typing import Any

import torch

from thunder_core import BoundSymbol, Decline, TensorProxy, get_compile_data, get_grad, put_grad
from thunder_core.ir import layout
from thunder_core.pipeline.claiming import report_failure
from thunder_cudnn import graphs, kernels
from thunder_cudnn.library import why_unavailable
from thunder_cudnn.problem import Layout, Problem, describe
from thunder_prims import clang, prims
from thunder_torch_ops.attention.calls import Attention, AttentionExecutor

__all__ = ["cudnn_ex"]


class CudnnExecutor(AttentionExecutor):
    """Runs attention through cuDNN's graph API."""

    def unavailable(self) -> str | None:
        return why_unavailable()

    def check(self, line: BoundSymbol, call: Attention) -> bool | Decline:
        problem = describe(call)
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
                report_failure(data, self, error, line.location)
            return Decline(f"it failed with {type(error).__name__}: {error}")
        return True

    def attend(self, call: Attention, with_backward: bool) -> TensorProxy:
        problem = describe(call)
        assert isinstance(problem, Problem)
        bias, is_idle = (None, None) if problem.bias is None else _bias(call, problem.bias)
        seed = prims.philox_seed(problem.device) if problem.dropout_p else None  # on the device, for CUDA graphs
        out, statistics = cudnn_sdpa_fwd(*call.inputs, bias, seed, problem)
        attended = clang.with_strides(_without_rows(out, is_idle), call.result.strides)
        if with_backward:
            grad = _without_rows(get_grad(attended), is_idle)
            grads = cudnn_sdpa_bwd(grad, *call.inputs, bias, seed, attended, statistics, problem)
            for tensor, its_grad in zip(call.inputs, grads):
                put_grad(tensor, its_grad)
        return attended


def _like(query: TensorProxy, described: Layout, **options: Any) -> TensorProxy:
    return TensorProxy(like=query, shape=described.shape, strides=described.strides, **options)


def _forward_meta(query: TensorProxy, *rest: Any) -> tuple[TensorProxy, TensorProxy | None]:
    problem: Problem = rest[-1]
    statistics = _like(query, problem.statistics, name="logsumexp", dtype=torch.float32) if problem.training else None
    return _like(query, problem.out), statistics


def _backward_meta(grad: TensorProxy, *rest: Any) -> tuple[TensorProxy, ...]:
    problem: Problem = rest[-1]
    return tuple(_like(grad, each.dense) for each in (problem.query, problem.key, problem.value))


cudnn_ex = CudnnExecutor("cudnn", priority=500)
cudnn_sdpa_fwd = cudnn_ex.register_operator("cudnn_sdpa_fwd", meta=_forward_meta, fn=kernels.forward)
cudnn_sdpa_bwd = cudnn_ex.register_operator("cudnn_sdpa_bwd", meta=_backward_meta, fn=kernels.backward)


def _bias(call: Attention, described: Layout) -> tuple[TensorProxy, TensorProxy]:
    """The mask as cuDNN takes it, and the rows that attend to nothing.

    Those must give zeros, which cuDNN does not promise. So it sees them unmasked, and they are cleared after.
    """
    mask = clang.expand(call.additive_mask(), described.shape)
    is_idle = clang.unsqueeze(prims.eq(prims.amax(mask, (3,)), -math.inf), 3)
    return _without_rows(mask, is_idle), is_idle


def _without_rows(tensor: TensorProxy, rows: TensorProxy | None) -> TensorProxy:
    if rows is None:
        return tensor
    cleared = prims.where(clang.expand(rows, tensor.shape), 0.0, tensor)
    return clang.with_strides(cleared, layout.preserved_strides(tensor.shape, tensor.strides))
