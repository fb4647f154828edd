"""Pools and upsampling, between guard zones."""

import pytest
import torch
import torch.nn.functional as F
from cpu_executor.kernel_checks import assert_same_as_eager, check, fusions, unfused
from support import assert_like_eager, runners
from torch import randn

import thunder

pytestmark = pytest.mark.usefixtures("guard_zones")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.max_pool2d(x.relu(), 3, stride=2, padding=1, ceil_mode=True),
        lambda x: F.max_pool2d(x, (2, 3), stride=1, dilation=2),
        lambda x: F.avg_pool2d(x, 3, stride=2, padding=1) * 2,
        lambda x: F.interpolate(x, scale_factor=2) + 1,
    ],
)
def test_pools_and_upsampling(program, layout):
    x = randn(2, 9, 13, 38).contiguous(memory_format=layout)
    x[0, 0, 3, 3] = torch.nan
    check(program, x)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: F.avg_pool2d(x, 3, padding=1, count_include_pad=False),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.conv2d(x, x[:, :2, :3, :3], groups=2),
    ],
)
def test_what_it_cannot_do_goes_to_torch(program):
    compiled = thunder.jit(lambda x: program(x) * 2 + 1, fallback="error")
    assert_same_as_eager(compiled, lambda x: program(x) * 2 + 1, randn(2, 4, 12, 12))
    assert (len(fusions(compiled)), len(unfused(compiled))) == (1, 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.max_pool2d(x, 3, stride=2, padding=1),
        lambda x: F.max_pool2d(x, (2, 3), stride=(3, 1), padding=(0, 1), ceil_mode=True),
        lambda x: F.max_pool1d(x[0], 3, stride=2, ceil_mode=True),
        lambda x: F.max_pool3d(x.contiguous(), 2),
        lambda x: F.avg_pool2d(x, 3, stride=2, padding=1),
        lambda x: F.avg_pool1d(x[0], 4),
    ],
)
def test_the_gradients_of_pools_fuse(pool, layout):
    x = torch.randint(3, (2, 5, 12, 19)).float().contiguous(memory_format=layout)  # with ties
    x[0, 0, 3, 3:5], x[0, 1, :4, :4] = torch.nan, -torch.inf
    jitted = assert_like_eager(lambda x: pool(x * 2), x.requires_grad_())
    assert runners(thunder.last_backward_traces(jitted)[-1]).count("cpu") == 1
    assert "_backward" not in thunder.last_backward_traces(jitted)[-1].python()


@pytest.mark.parametrize("matrix", [(3,), (3, 3), (3, 4), (2, 3, 2)])
def test_a_product_with_a_tiny_matrix_fuses_at_any_size(matrix):
    pixels = torch.randint(256, (2, 50_000, 3), dtype=torch.uint8)
    check(lambda x, mix: (x.float() @ mix).clamp(0, 255), pixels, torch.randint(-2, 3, matrix).float())


@pytest.mark.parametrize("options", [{"kernel_size": 2}, {"kernel_size": 2, "dilation": 2}])
def test_a_gradient_penalty_through_a_pool(options):
    def penalty(x):
        (slope,) = torch.autograd.grad(F.max_pool2d(x.sin(), **options).sum(), x, create_graph=True)
        return slope.square().sum()

    assert_like_eager(penalty, randn(2, 3, 8, 8, requires_grad=True))
