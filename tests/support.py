"""What many tests share."""

import copy

import torch

import thunder
from thunder_core.runtime.jit import compiler_of
from thunder_core.testing import observe


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def strict(program, **options):
    return thunder.jit(program, fallback="error", **options)


def callees_of(jitted):
    """The jitted functions that a function's fallbacks have made."""
    return compiler_of(jitted).tracer.callees()


def assert_like_eager(program, *args, tolerance=None, **options):
    """Compare results, writes and gradients, and return the jitted program."""
    reference, subject = (copy.deepcopy(program) if isinstance(program, torch.nn.Module) else program for _ in range(2))
    jitted = strict(subject, **options)
    actual, expected = observe(jitted, args, {}, subject), observe(reference, args, {}, reference)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return jitted


def names(trace):
    return [line.sym.name for line in trace.body if line.sym.name != "del"]


def runners(trace):
    """The executor of each line that one runs."""
    return [line.sym.executor.name for line in trace.body if line.sym.executor]
