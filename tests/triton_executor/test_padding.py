"""Products with sizes that cuBLAS has no fast kernel for."""

import pytest
import torch
import torch.nn.functional as F
from gpu.fusers import TRITON, fuser_fixture
from gpu.relabelling import compile_for_cuda
from support import leaf

from thunder_core import Tag, tensors_among

BF16 = torch.bfloat16
fuser = fuser_fixture(TRITON)


def loss(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight, bias).flatten(0, 1), labels)


def products(compiled):
    return [line for line in compiled.run_by("torch") if Tag.MATMUL in line.tags]


def test_every_row_of_a_head_and_of_its_gradients_is_aligned():
    args = leaf(2, 512, 512, dtype=BF16), leaf(1001, 512, dtype=BF16), leaf(1001, dtype=BF16), torch.zeros(1024).long()
    compiled = compile_for_cuda(loss, *args, executors=["triton"])
    operands = [tensor for line in products(compiled) for tensor in tensors_among((*line.args, line.output))]
    assert len(products(compiled)) == 3
    assert all(stride == 1 or stride % 8 == 0 for tensor in operands for stride in tensor.strides)
    made = [out for line in compiled.backward[0].body if line.sym.is_fusion for out in line.flat_proxy_outs]
    assert sum(tensor.numel() >= 1024 * 1001 for tensor in made) == 1


@pytest.mark.parametrize(("rows", "dtype"), [(16, BF16), (1024, torch.float32)])
def test_a_product_that_would_not_gain_is_left_alone(rows, dtype):
    compiled = compile_for_cuda(
        F.linear, leaf(rows, 512, dtype=dtype), leaf(1001, 512, dtype=dtype), executors=["triton"]
    )
    assert not any(1008 in line.output.shape for line in products(compiled))


@pytest.mark.parametrize(("depth", "width"), [(512, 515), (513, 512)])
def test_results_and_gradients_are_eagers(fuser, depth, width):
    def program(x, weight, bias):
        return F.linear(x * 0.1, weight * 0.1, bias).tanh()

    args = leaf(3, 171, depth, dtype=BF16), leaf(width, depth, dtype=BF16), leaf(width, dtype=BF16)
    fuser.check(program, *args, tolerance=2e-2, unfused=None)
