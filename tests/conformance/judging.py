"""Runs a case eagerly and compiled, and compares everything that it lets a caller observe.

A case is a function of `compile`. It builds its own inputs, passes a function or a module through `compile`, uses the
result as a user would, and returns what it saw. Eager PyTorch, where `compile` changes nothing, gives the right answer.
"""

import functools
import random
from collections.abc import Mapping

import torch

import thunder

TOLERANCE = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float16: 4e-3, torch.bfloat16: 3e-2}

strict = functools.partial(thunder.jit, fallback="error")


def raised(kind, fn, *args):
    """Whether the call raises `kind`. Any other exception escapes and counts as a refusal."""
    try:
        fn(*args)
    except kind:
        return True
    return False


def assert_same(got, want, where="result"):
    assert type(got).__name__ == type(want).__name__, where
    if isinstance(want, torch.Tensor):
        assert got.requires_grad == want.requires_grad, f"{where}.requires_grad"
        tolerance = TOLERANCE.get(want.dtype, 1e-4) if want.is_floating_point() or want.is_complex() else 0
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{where}: {text}"
        )
    elif isinstance(want, Mapping):
        assert_same(list(got.items()), list(want.items()), where)
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want), where
        for index, pair in enumerate(zip(got, want)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(want, float):
        assert_same(torch.tensor(got), torch.tensor(want), where)
    else:
        assert got == want, f"{where}: {got!r} != {want!r}"


def observe(case, compile):
    torch.manual_seed(0)
    random.seed(0)
    with torch.enable_grad():
        return case(compile)


def assert_like_eager(case, compile=strict):
    want = observe(case, lambda function: function)
    assert_same(observe(case, compile), want)


def compiles_like_eager(case):
    """Make a test of a case, which has to compile with no fallback."""
    return lambda: assert_like_eager(case)


def falls_back_like_eager(case):
    """Make a test of a case that cannot be compiled whole, and has to say so."""

    def test():
        jitted = []
        assert_like_eager(case, lambda function: jitted.append(thunder.jit(function)) or jitted[-1])
        assert any(thunder.compile_stats(function).fallbacks for function in jitted)

    return test
