"""Which CUDA kernel is chosen, and that the calls fit PyTorch's own descriptions of those kernels on meta tensors.

A meta kernel checks the order, shapes and strides of its arguments. It has none of the real kernel's limits.
"""

import pytest
import torch
import torch.nn.functional as F
from gpu.relabelling import compile_for_cuda
from support import leaf

from thunder_core import Tag, TensorProxy, layout
from thunder_core.pytree import tree_map
from thunder_sdpa.layouts import aligned

FLASH, EFFICIENT = ["sdpfa_gradfwd", "sdpfa_bwd"], ["sdpea_gradfwd", "sdpea_bwd"]


def compiled(
    dtype=torch.bfloat16, size=16, value_size=None, keys=6, key_heads=4, mask=None, capability=(9, 0), **options
):
    def program(*tensors):
        return F.scaled_dot_product_attention(*tensors, **options)

    shapes = (2, 4, 6, size), (2, key_heads, keys, size), (2, key_heads, keys, value_size or size)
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


@pytest.mark.parametrize(("kernels", "case"), CASES.values(), ids=CASES)
def test_the_kernels_give_what_the_trace_says(kernels, case):
    program = compiled(**case)
    assert program.names("sdpa") == kernels
    for line in program.run_by("sdpa"):
        for proxy, tensor in zip(line.output, line.sym.python_impl(*tree_map(on_meta, line.args)), strict=True):
            if proxy is not None:
                assert (proxy.shape, proxy.dtype) == (tensor.shape, tensor.dtype)
                assert layout.same_layout(proxy.shape, proxy.strides, tensor.stride())
    (backward,) = program.backward
    inputs = {arg.shape for arg in program.forward.args if arg.requires_grad}
    assert {grad.shape for grad in backward.output} == inputs


@pytest.mark.parametrize("case", [{"dtype": torch.float64}, {"capability": (7, 0)}])
def test_what_neither_kernel_takes(case):
    assert compiled(**case).names("sdpa") == []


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
