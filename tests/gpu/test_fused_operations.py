"""Every pointwise operator and cast, on edge values."""

import itertools
from math import inf, nan

import pytest
import torch
from gpu.fusers import NVFUSER, TRITON, fuser_fixture

from thunder_prims import prims

fuser = fuser_fixture(NVFUSER + TRITON)

FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.25, 2.5, -3.5, 0.999, 7.0, 88.5, -80.0, 1e4, inf, -inf, nan]
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 31, 64, 100, -128, 127]
FLOAT_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGER_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]

UNARY = """abs neg sign signbit ceil floor round trunc reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin
    cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma"""
ON_ANY = "eq ne lt le gt ge maximum minimum add mul"


def pairs(values, dtype):
    return torch.tensor(list(itertools.product(values, values))).to(dtype).T.contiguous().unbind()


def applying(names):
    return lambda *operands: [getattr(torch, name)(*operands) for name in names.split()]


def dtypes_of(fuser, dtypes):
    return [d for d in dtypes if fuser.name == "triton" or d.itemsize > 2 or d not in INTEGER_DTYPES]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_floats(fuser, dtype):
    fuser.check(applying(UNARY), torch.tensor(FLOATS).to(dtype))
    fuser.check(applying(f"{ON_ANY} sub div fmod remainder pow atan2"), *pairs(FLOATS, dtype))
    # In float16, eager's roots of -0.0 and -inf differ between devices.
    bases = torch.tensor([x for x in FLOATS if dtype is not torch.float16 or str(x) not in ("-0.0", "-inf")])
    fuser.check(lambda x: [x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5)] + [2**x], bases.to(dtype))


def test_the_signs_of_zeros(fuser):
    fuser.check(lambda x: (1 / -x, 1 / (x * -0.0), (-x).signbit()), torch.tensor([0.0, -0.0, 2.0]))


def test_integers(fuser):
    for dtype in dtypes_of(fuser, INTEGER_DTYPES):
        fuser.check(applying(f"{ON_ANY} sub pow bitwise_and bitwise_or bitwise_xor"), *pairs(INTEGERS, dtype))
        fuser.check(applying("abs neg sign signbit bitwise_not"), torch.tensor(INTEGERS).to(dtype))
        fuser.check(lambda a: (a << 3, a >> 2), torch.tensor(INTEGERS).to(dtype))
        fuser.check(lambda a, b: (a // b, a % b, a.fmod(b), a / b), *pairs(INTEGERS[1:], dtype))
        if fuser.name == "triton":
            fuser.check(lambda a, b: (a << b, a >> b), *pairs(INTEGERS, dtype))


def test_the_primitive_division_truncates(fuser):
    jitted = fuser.jit(lambda a, b: prims.neg(prims.div(a, b)))
    assert jitted(*fuser.moved((torch.tensor([7, -7, 7]), torch.tensor([2, 2, -2])))).tolist() == [-3, 3, 3]
    assert fuser.fusions(jitted)


def test_booleans(fuser):
    fuser.check(applying(f"{ON_ANY} bitwise_and bitwise_or bitwise_xor logical_xor"), *pairs([0, 1], torch.bool))
    fuser.check(
        lambda a, b: (~a, torch.where(a, b, ~b), a | False, a.sum(), b.any(), b.all()), *pairs([0, 1] * 3, bool)
    )


def test_casts(fuser):
    dtypes = dtypes_of(fuser, [*FLOAT_DTYPES, *INTEGER_DTYPES, torch.bool])
    for source in dtypes:
        fuser.check(lambda x: [x.to(dtype, copy=True) for dtype in dtypes], torch.tensor([0, 1, 2.7, 100.2]).to(source))


def test_a_comparison_rounds_its_number(fuser):
    fuser.check(lambda x: (x == 0.1, x < 0.3, x * 0.1), torch.tensor([0.1, 0.3, 1.0]).bfloat16())


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, torch.int32, torch.int64], ids=str)
def test_reductions(fuser, dtype):
    x = torch.randint(-2, 3, (6, 11)).to(dtype)
    if dtype.is_floating_point:
        x[1, 2], x[2, 3], x[3] = nan, inf, -inf
    fuser.check(lambda x: [getattr(x, name)(dim) for name in ("sum", "prod", "amax", "amin") for dim in (0, 1)], x)


def test_numbers_that_change_between_calls(fuser):
    def program(x, i, scale, shift, flag):
        return x * scale + shift, i * shift + flag

    x, i = torch.randn(9, dtype=torch.float64), torch.arange(9)
    jitted = fuser.check(program, x, i, 0.1, 3, True, cache="symbolic values", tolerance=1e-14)
    first = fuser.fusions(jitted)
    for scale, shift in ((1 / 3, 2**40 + 1), (-1e-50, -7), (2.5, 2**31 + 5)):
        fuser.check(program, x, i, scale, shift, True, jitted=jitted, tolerance=1e-14)
    assert fuser.fusions(jitted) == first
