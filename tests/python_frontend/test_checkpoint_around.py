"""A checkpoint around a jitted call runs it twice, and stops the second run once the last tensor is saved."""

import pytest
import torch
from support import strict
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].exp()


def before(log, x):
    log.append("before")
    return x.sin()


def between(log, x):
    y = x.sin()
    log.append("between")
    y = y.cos()
    log.append("after")
    return y


def before_a_custom_function(log, x):
    log.append("before")
    return Exp.apply(x)


def after(log, x):
    y = x.sin()
    log.append("after")
    return y


def observe(function, is_last, reentrant):
    log, x = [], torch.ones(3, requires_grad=True)
    function(log, x)  # an entry from outside a checkpoint must not serve inside one

    def region(x):
        y = function(log, x)
        return y if is_last else y.tanh()

    for _ in range(2):
        checkpoint(region, x, use_reentrant=reentrant).sum().backward()
    return log, x.grad


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("function", [before, between, before_a_custom_function, after])
def test_effects_are_repeated_as_in_eager(function, is_last, reentrant):
    can_compile = reentrant or function is after
    jitted = strict(function, executors=()) if can_compile else thunder.jit(function, executors=())
    log, gradient = observe(jitted, is_last, reentrant)
    expected_log, expected_gradient = observe(function, is_last, reentrant)
    assert log == expected_log
    torch.testing.assert_close(gradient, expected_gradient)


def test_statistics_are_updated_as_in_eager():
    def statistics(compile):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
        checkpoint(compile(block), torch.randn(8, 4), use_reentrant=False).sum().backward()
        return block.state_dict()

    torch.testing.assert_close(statistics(strict), statistics(lambda block: block))
