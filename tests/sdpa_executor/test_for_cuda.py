"""Which CUDA kernel is chosen, and that the calls fit PyTorch's own descriptions of those kernels on meta tensors.

A meta kernel checks the order, shapes and strides of its arguments. It has none of the real kernel's limits.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from gpu.relabelling import compile_for_cuda
from sdpa_executor import eager_on_cuda
from sdpa_executor.eager_on_cuda import preferring_cudnn
from support import leaf
from torch.nn.attention import SDPBackend, sdpa_kernel

from thunder_core import Tag, TensorProxy
from thunder_core.ir import layout
from thunder_core.pytree import tree_map
from thunder_sdpa import kernels, private
from thunder_torch_ops.attention.layouts import aligned

FLASH, EFFICIENT = ["sdpfa_gradfwd", "sdpfa_bwd"], ["sdpea_gradfwd", "sdpea_bwd"]
CUDNN = ["sdpca_gradfwd", "sdpca_bwd"]


def compiled(
    dtype=torch.bfloat16, size=16, value_size=None, queries=6, keys=6, key_heads=4, mask=None, capability=(9, 0),
    batch=2, **options,
):  # fmt: skip
    def program(*tensors):
        return F.scaled_dot_product_attention(*tensors, **options)

    shapes = (batch, 4, queries, size), (batch, key_heads, keys, size), (batch, key_heads, keys, value_size or size)
    args = *(leaf(*shape, dtype=dtype) for shape in shapes), mask
    return compile_for_cuda(program, *args, executors=["sdpa"], capability=capability)


def on_meta(value):
    if not isinstance(value, TensorProxy):
        return value
    return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")


CASES = {
    "plain": (FLASH, {}),
    "causal": (FLASH, {"is_causal": True, "dtype": torch.float16}),
    "dropout": (FLASH, {"dropout_p": 0.25}),
    "grouped": (FLASH, {"key_heads": 2, "enable_gqa": True}),
    "padded": (FLASH, {"size": 13}),
    "float32": (EFFICIENT, {"dtype": torch.float32, "dropout_p": 0.25}),
    "causal, with more keys": (EFFICIENT, {"is_causal": True, "keys": 9}),
    "large heads": (EFFICIENT, {"size": 320}),
    "large heads, in little shared memory": (EFFICIENT, {"size": 224, "capability": (8, 6)}),
    "two sizes of head": (EFFICIENT, {"size": 13, "value_size": 5}),
    "old device": (EFFICIENT, {"dtype": torch.float16, "capability": (7, 5)}),
    "mask": (EFFICIENT, {"mask": torch.ones(6, 6, dtype=torch.bool), "key_heads": 2, "enable_gqa": True}),
    "learned mask": (EFFICIENT, {"mask": leaf(4, 6, 6, dtype=torch.bfloat16)}),
}


WHERE_CUDNN_IS_PREFERRED = {
    "plain": (CUDNN, {}),
    "causal, with more keys": (CUDNN, {"is_causal": True, "keys": 9}),
    "dropout": (CUDNN, {"dropout_p": 0.25}),
    "grouped": (CUDNN, {"key_heads": 2, "enable_gqa": True}),
    "two sizes of head": (CUDNN, {"value_size": 32}),
    "mask": (CUDNN, {"mask": torch.ones(6, 6, dtype=torch.bool)}),
    "float32": (EFFICIENT, {"dtype": torch.float32}),
    "padded": (FLASH, {"size": 13}),
    "dropout that it would round": (FLASH, {"dropout_p": 0.1}),
    "one query": (FLASH, {"queries": 1}),
    "a mask over half a tile": (EFFICIENT, {"keys": 64, "mask": torch.ones(6, 64, dtype=torch.bool)}),
}


@pytest.mark.parametrize(("names", "case"), CASES.values(), ids=CASES)
def test_the_kernels_give_what_the_trace_says(names, case):
    assert_fits_the_meta_kernels(compiled(**case), names)


@pytest.mark.parametrize(("names", "case"), WHERE_CUDNN_IS_PREFERRED.values(), ids=WHERE_CUDNN_IS_PREFERRED)
def test_cudnn_is_taken_where_eager_takes_it_and_it_is_sound(names, case):
    with preferring_cudnn():
        assert_fits_the_meta_kernels(compiled(**case), names)


def assert_fits_the_meta_kernels(program, names):
    assert program.names("sdpa") == names
    for line in program.run_by("sdpa"):
        for proxy, tensor in zip(line.output, line.sym.python_impl(*tree_map(on_meta, line.args)), strict=True):
            if proxy is not None:
                assert (proxy.shape, proxy.dtype) == (tensor.shape, tensor.dtype)
                assert layout.same_layout(proxy.shape, proxy.strides, tensor.stride())
    (backward,) = program.backward
    inputs = {arg.shape for arg in program.forward.args if arg.requires_grad}
    assert {grad.shape for grad in backward.output} == inputs


@pytest.mark.parametrize(
    "case", [{"dtype": torch.float64}, {"capability": (7, 0)}, {"batch": 65536, "size": 1, "queries": 1, "keys": 1}]
)
def test_what_no_kernel_takes(case):
    assert compiled(**case).names("sdpa") == []


@pytest.mark.parametrize(
    ("backends", "names"),
    [
        ("EFFICIENT_ATTENTION FLASH_ATTENTION MATH", EFFICIENT),
        ("CUDNN_ATTENTION MATH", CUDNN),
        ("MATH FLASH_ATTENTION", []),
    ],
)
def test_the_callers_priority_is_followed(backends, names):
    with sdpa_kernel([getattr(SDPBackend, name) for name in backends.split()], set_priority=True):
        assert compiled().names("sdpa") == names


def test_a_build_with_no_flash_kernel_is_not_asked_for_it(monkeypatch):
    monkeypatch.setattr(eager_on_cuda, "HAS_FLASH", False)
    assert compiled().names("sdpa") == compiled(size=13).names("sdpa") == EFFICIENT


def test_symbolic_lengths_are_guarded_where_cudnn_has_a_limit():
    def program(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    args = leaf(2, 4, 24, 16, dtype=torch.bfloat16), torch.ones(24, 24, dtype=torch.bool)
    with preferring_cudnn():
        result = compile_for_cuda(program, *args, executors=["sdpa"], cache="symbolic values")
    assert result.names("sdpa") == CUDNN
    assert all(limit in result.forward.python() for limit in ("% 128", "65535"))


def test_a_boolean_mask_excludes_keys_with_eagers_number():
    with preferring_cudnn():
        program = compiled(mask=torch.ones(6, 6, dtype=torch.bool))
    (conversion,) = (line for line in program.forward.body if line.sym.name == "where")
    assert conversion.args[2] == (-65504 if torch.__version__ < "2.12" else -math.inf)


def test_cudnn_gets_the_result_and_its_gradient_laid_out_as_the_query(monkeypatch):
    def backward(grad, query, key, value, out, *rest, scale):
        assert grad.stride() == out.stride() == query.stride()
        return grad, grad, grad

    monkeypatch.setattr(private, "cudnn_backward", backward)
    q, grad = torch.randn(2, 6, 4, 8).transpose(1, 2), torch.randn(2, 4, 6, 8)
    grads = kernels.cudnn_backward(grad, q, q, q, None, grad, None, None, None, 0.0, False, None, (q.stride(),) * 3)
    assert torch.equal(grads[0], grad)


def test_padding_keeps_the_scale_of_the_real_size():
    forward, _ = compiled(size=25).run_by("sdpa")
    assert (forward.args[0].shape[-1], forward.args[6]) == (32, 0.2)


def test_only_dropout_is_random_and_its_state_reaches_backward():
    forward, backward = compiled(dropout_p=0.1).run_by("sdpa")
    assert Tag.RANDOM in forward.tags
    assert [proxy.name for proxy in backward.args[6:9]] == [proxy.name for proxy in forward.output[1:]]
    assert Tag.RANDOM not in compiled().run_by("sdpa")[0].tags


@pytest.mark.parametrize(
    "tensor",
    [torch.randn(2, 3, 7), torch.randn(2, 3, 9)[..., 1:], torch.randn(2, 8, 3).mT, torch.randn(5, 1).expand(2, 5, 7)],
)
def test_rows_are_aligned_and_broadcasts_stay(tensor):
    result = aligned(tensor)
    assert torch.equal(result, tensor)
    assert result.stride(-1) == 1
    assert [row.data_ptr() % 16 for matrix in result for row in matrix] == [0] * tensor.shape[:2].numel()
    assert (result.stride(0) == 0) == (tensor.stride(0) == 0)
    assert aligned(result) is result
