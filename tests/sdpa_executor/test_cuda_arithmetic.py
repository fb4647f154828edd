"""Padding, repeated keys and masks, as they are prepared for the CUDA kernels, keep values and gradients.

The kernels themselves are replaced by attention written out, which insists on their constraints.
"""

import pytest
import torch
import torch.nn.functional as F
from gpu.relabelling import compile_for_cuda, on_cpu
from support import leaf

from thunder_sdpa.executor import sdpea_bwd, sdpea_gradfwd, sdpfa_bwd, sdpfa_gradfwd
from thunder_torch_ops.attention.layouts import with_strides


def written_out(query, key, value, mask, is_causal, scale):
    assert all(tensor.shape[-1] * tensor.itemsize % 16 == 0 for tensor in (query, key, value))
    assert key.shape[1] == query.shape[1]
    assert mask is None or (mask.dtype, mask.shape) == (query.dtype, (*query.shape[:3], key.shape[2]))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)


def forward(query, key, value, mask, dropout_p, is_causal, scale, strides, *rest):
    return with_strides(written_out(query, key, value, mask, is_causal, scale), strides), None, None, None


def backward(grad, query, key, value, mask, out, logsumexp, seed, offset, dropout_p, is_causal, scale, strides):
    inputs = [query, key, value, mask]
    inputs[: len(strides)] = leaves = [tensor.detach().requires_grad_() for tensor in inputs[: len(strides)]]
    with torch.enable_grad():
        return torch.autograd.grad(written_out(*inputs, is_causal, scale), leaves, grad)


@pytest.mark.parametrize(
    ("dtype", "key_heads", "value_size", "mask"),
    [
        (torch.float16, 4, 5, None),
        (torch.float32, 2, 3, None),
        (torch.float32, 2, 5, torch.ones(6, 7, dtype=torch.bool).tril(2)),
        (torch.float32, 4, 8, leaf(4, 1, 7)),
    ],
)
def test_values_and_gradients(monkeypatch, dtype, key_heads, value_size, mask):
    for operator in (sdpfa_gradfwd, sdpea_gradfwd, sdpfa_bwd, sdpea_bwd):
        monkeypatch.setattr(operator, "python_impl", backward if operator.name.endswith("bwd") else forward)

    def program(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    shapes = (2, 4, 6, 5), (2, key_heads, 7, 5), (2, key_heads, 7, value_size)
    tensors = [leaf(*shape, dtype=dtype) for shape in shapes]
    compiled = compile_for_cuda(program, *tensors, mask, executors=["sdpa"])
    tensors += [] if mask is None else [mask]
    want = program(*tensors[:3], mask)
    cotangent = torch.randn_like(want)
    got = on_cpu(compiled, tensors, cotangent)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    tolerances = {"atol": 4e-3, "rtol": 4e-3} if dtype is torch.float16 else {}
    torch.testing.assert_close(got, (want, *torch.autograd.grad(want, leaves, cotangent)), **tolerances)
    assert len(compiled.run_by("sdpa")) == 2
