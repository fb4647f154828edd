"""Convolutions and their gradients, between guard zones. The data are small integers, so every sum is exact."""

import random

import pytest
import torch
import torch.nn.functional as F
from cpu_executor.kernel_checks import assert_same_as_eager, check, fusions
from support import names, runners, strict

import thunder

pytestmark = pytest.mark.usefixtures("guard_zones")

DIRECT = [
    ((2, 5, 30, 31), (7, 5, 3, 3), {"padding": 1}),
    ((1, 3, 61, 75), (13, 3, 5, 4), {"stride": (2, 2), "padding": (2, 1)}),
    ((1, 4, 40, 66), (3, 4, 3, 3), {"dilation": (2, 3)}),
    ((3, 9, 33, 35), (20, 9, 1, 1), {}),
    ((3, 16, 47, 53), (16, 16, 3, 3), {}),
    ((4, 9, 15, 16), (4, 9, 1, 1), {"stride": 2}),
    ((2, 3, 20, 60), (5, 3, 2, 3), {"padding": 3}),
    ((2, 6, 203), (9, 6, 5), {"padding": "same"}),
    ((1, 2, 5, 30, 40), (3, 2, 3, 2, 3), {"padding": 1}),
    ((2, 6, 9, 13), (6, 1, 5, 5), {"padding": 3, "groups": 6}),
    ((2, 6, 9, 13), (6, 1, 3, 3), {"padding": 1, "stride": 2, "groups": 6}),
]
WITHOUT_GRADIENTS = [
    ((1, 3, 61, 75), (13, 3, 5, 4), {"stride": (2, 3), "padding": (2, 1)}),
    ((1, 4, 40, 66), (3, 4, 3, 3), {"stride": 2, "dilation": (2, 3)}),
    ((1, 3, 70, 66), (10, 3, 8, 8), {"stride": 8}),
]


def integers(*shapes, dtype=torch.float32):
    return [torch.randint(-3, 4, shape).to(dtype) for shape in shapes]


def layer(**options):
    return lambda x, weight, bias: getattr(F, f"conv{x.ndim - 2}d")(x * 2, weight, bias, **options).relu()


def assert_exact_gradients(jitted, program, *arguments):
    arguments = [argument.requires_grad_() for argument in arguments]
    (cotangent,) = integers(program(*arguments).shape, dtype=arguments[0].dtype)
    got, want = (torch.autograd.grad(f(*arguments), arguments, cotangent) for f in (jitted, program))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(("image", "weight", "options"), DIRECT + WITHOUT_GRADIENTS)
def test_forward(image, weight, options):
    check(layer(**options), *integers(image, weight, weight[:1]), rtol=0, atol=0)


@pytest.mark.parametrize(("image", "weight", "options"), DIRECT)
def test_gradients(image, weight, options):
    jitted = strict(layer(**options))
    assert_exact_gradients(jitted, layer(**options), *integers(image, weight, weight[:1]))
    backward = thunder.last_backward_traces(jitted)[-1]
    assert runners(backward) == ["cpu"]


@pytest.mark.parametrize(("image", "weight", "options"), WITHOUT_GRADIENTS)
def test_other_gradients_go_to_torch(image, weight, options):
    jitted = strict(layer(**options))
    assert_exact_gradients(jitted, layer(**options), *integers(image, weight, weight[:1]))
    assert "convolution_backward" in names(thunder.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize("stride", [1, 2])
def test_a_batch_that_changes(stride):
    program = layer(padding=1, stride=stride)
    jitted = strict(program)
    for batch in (2, 3, 5):
        assert_exact_gradients(jitted, program, *integers((batch, 16, 18, 32), (16, 16, 3, 3), (16,)))
    assert thunder.cache_misses(jitted) == 2
    assert runners(thunder.last_backward_traces(jitted)[-1]) == ["cpu"]


def test_at_each_width_and_in_float64(each_width):
    arguments = integers((9, 16, 16, 32), (16, 16, 3, 3), (16,), dtype=torch.float64)
    assert_exact_gradients(strict(layer(padding=1)), layer(padding=1), *arguments)


def test_it_rounds_as_little_as_eager():
    x, weight = torch.randn(2, 32, 30, 32).relu() + 1, torch.randn(32, 32, 3, 3)
    exact = F.conv2d(x.double(), weight.double())
    ours, eagers = (
        (f(x, weight) - exact).square().mean().sqrt() for f in (check(F.conv2d, x, weight, atol=1e-3, rtol=0), F.conv2d)
    )
    assert ours < 2 * eagers


def test_a_nan_reaches_only_its_own_windows():
    x, weight = integers((1, 16, 21, 21), (16, 16, 3, 3))
    x[0, 3, 6, 7] = x[0, 0, 20, 20] = torch.nan
    check(lambda x, weight: F.conv2d(x, weight, padding=1), x, weight, rtol=0, atol=0)


def test_backward_does_not_convolve_again():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Tanh(), torch.nn.Conv2d(8, 8, 1), torch.nn.GELU())
    jitted = strict(model)
    jitted(torch.randn(2, 3, 34, 34))
    backward = thunder.last_backward_traces(jitted)[0]
    assert "convolution" not in {leaf.sym.name for line in backward.body for leaf in line.leaves()}


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.sweep if seed > 3 else ()) for seed in range(150)]
)
def test_random_windows(seed, monkeypatch):
    monkeypatch.setattr("thunder_cpu.claims._can_convolve", lambda line: True)  # it only weighs speed
    pick = random.Random(seed).choice
    inputs, outputs = pick([1, 3, 16, 18]), pick([2, 16, 23])
    groups = inputs if pick([0, 0, 0, 1]) else 1
    kernel = pick([(3, 3), (3, 3), (1, 1), (2, 3), (5, 1), (4, 4)])
    options = {"stride": pick([1, 1, 2, (1, 3)]), "padding": pick([0, 1, (2, 0), 4]), "groups": groups}
    options["dilation"] = pick([1, 1, 1, (2, 1)])
    weight = (inputs if groups > 1 else outputs, inputs // groups, *kernel)
    arguments = integers((pick([1, 2, 7, 16]), inputs, pick([9, 10, 23]), pick([4, 11, 32])), weight, weight[:1])
    jitted = strict(layer(**options))
    assert_same_as_eager(jitted, layer(**options), *arguments, rtol=0, atol=0)
    assert len(fusions(jitted)) == 1
    assert_exact_gradients(jitted, layer(**options), *arguments)


@pytest.mark.parametrize("value", [-torch.inf, 1e30])
def test_an_extreme_pixel_reaches_only_the_results_that_it_is_a_term_of(value):
    x, weight = torch.ones(1, 16, 32, 32), torch.rand(16, 16, 3, 3)
    x[0, 0, 4, 4], weight[0, 0, 1, 1] = value, 0
    check(lambda x, w: F.conv2d(x, w, padding=1).relu(), x, weight, rtol=1e-5, atol=0)
