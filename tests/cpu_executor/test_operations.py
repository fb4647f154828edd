"""Every pointwise operator, on edge values, through the vector body and the tail of a loop."""

import itertools
from math import inf, nan

import pytest
import torch
from cpu_executor.kernel_checks import check, fusions

import thunder
from thunder_prims import prims

FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.25, 2.5, -3.5, 0.999, 1e-30, 1e-40, 7.0, 88.5, -104.0, 1e10, inf, -inf, nan]
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 31, 64, 100, -128, 127]

UNARY = """abs neg sign signbit ceil floor round trunc reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin
    cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma digamma"""
COMPARISONS = "eq ne lt le gt ge maximum minimum add mul"
FLOAT_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGER_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def pairs(values, dtype):
    return torch.tensor(list(itertools.product(values, values))).to(dtype).T.contiguous().unbind()


def applying(names):
    return lambda *operands: [getattr(torch, name)(*operands) for name in names.split()]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_unary_on_floats(dtype):
    check(applying(UNARY), torch.tensor([*FLOATS, 0.1], dtype=torch.float64).to(dtype))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_binary_on_floats(dtype):
    values = [value for value in FLOATS if not 0 < value < 1e-20]  # eager's own fmod gives up on huge quotients
    check(applying(f"{COMPARISONS} sub div fmod remainder pow atan2 copysign"), *pairs(values, dtype))


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_binary_on_integers(dtype):
    names = f"{COMPARISONS} sub pow bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
    check(applying(names), *pairs(INTEGERS, dtype))
    check(applying("abs neg sign signbit bitwise_not"), torch.tensor(INTEGERS).to(dtype))


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_integer_division(dtype):
    a, b = pairs(INTEGERS[1:], dtype)
    compiled = check(lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")), a, b)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fusions(compiled)[0](a, b * 0)


def test_least_integer_over_minus_one_wraps():
    least = torch.full((9,), -(2**63))  # eager itself traps on it
    (fusion,) = fusions(check(lambda a, b: a.div(b, rounding_mode="trunc") + a.fmod(b), least, torch.full((9,), 3)))
    assert fusion(least, torch.full((9,), -1))[0].tolist() == least.tolist()


def test_booleans():
    check(applying(f"{COMPARISONS} bitwise_and bitwise_or bitwise_xor"), *pairs([0, 1], torch.bool))


@pytest.mark.parametrize("source", [*FLOAT_DTYPES, *INTEGER_DTYPES, torch.bool])
def test_casts(source):
    dtypes = [dtype for dtype in (*FLOAT_DTYPES, *INTEGER_DTYPES, torch.bool) if dtype != source]
    values = torch.tensor([0, 1, 2.5, 3.75, 100.3, 127, 64.5, 0.001, 33]).to(source)
    check(lambda x: [x.to(dtype) for dtype in dtypes], values, rtol=0, atol=0)


def test_narrowing_rounds_every_bit_pattern_as_eager_does():
    high = torch.arange(2**16, dtype=torch.int32)[:, None] << 16
    x = (high | torch.tensor([0, 0x1000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(torch.float32)
    check(lambda x: (x.bfloat16(), x.half(), x.bfloat16().float()), x, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions(dtype):
    def program(x, unit):
        zeta = torch.special.zeta(x.abs() + 1, x.abs().sqrt())
        return x.digamma(), *(torch.polygamma(n, x) for n in (1, 2, 5)), zeta, unit.erfinv(), unit.nextafter(x)

    x = torch.cat([torch.arange(-12, 30) + 0.3, torch.tensor([1e-3, 1.0, 50.0])]).to(dtype)
    check(
        program, x, torch.linspace(-1, 1, len(x), dtype=dtype), rtol=1e-5 if dtype == torch.float32 else 1e-7, atol=1e-7
    )


ULPS = {"exp": 1.5, "log": 1.5, "log1p": 2, "tanh": 3, "erf": 6, "sin": 2.5, "cos": 2.5}


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("name", ULPS)
def test_error_in_ulps(name):
    every_exponent = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    x = torch.cat([every_exponent, torch.linspace(-10, 10, 500_001)])
    compiled = thunder.jit(lambda x: -getattr(torch, name)(x), fallback="error")
    got, exact = -compiled(x), getattr(torch, name)(x.double())
    assert fusions(compiled)
    is_finite = exact.float().isfinite()
    torch.testing.assert_close(got[~is_finite], exact.float()[~is_finite], equal_nan=True)
    ulp = exact.abs().log2().floor().clamp(min=-126).sub(23).exp2()
    assert ((got - exact).abs() / ulp)[is_finite].max() <= ULPS[name]


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "tanh"])
def test_doubles_agree_with_eager_to_a_few_ulps(name):
    every_exponent = torch.randint(-(2**63), 2**63 - 1, (200_000,)).view(torch.float64)
    x = torch.cat([every_exponent, torch.linspace(-750, 750, 200_001, dtype=torch.float64), torch.randn(200_000)])
    check(lambda x: -getattr(torch, name)(x), x, rtol=4 * 2.0**-52, atol=2.0**-1073)


@pytest.mark.parametrize("exponents", [(2.25, -1.5, 0.375, 7.75), (2, 3, 5, 12, -1, -2, -7, 13, 0)])
def test_constant_powers(exponents):
    x = torch.cat([torch.arange(-(2**31), 2**31, 40009).int().view(torch.float32), torch.tensor(FLOATS)])
    check(lambda x: [x**exponent for exponent in exponents], x, rtol=1e-6, atol=1e-38)


def test_integer_division_by_constants():
    check(
        lambda x: [(x // n, x % n, x.fmod(n)) for n in (1, 7, -3, 64)], torch.tensor([*INTEGERS, 2**63 - 1, -(2**63)])
    )


def test_philox_gives_the_same_bits_as_the_torch_executor():
    def program(seed):
        return prims.uniform_philox((33, 101), seed) * 2

    fused, plain = (thunder.jit(program, executors=executors, fallback="error") for executors in (["cpu"], []))
    for seed in map(torch.tensor, (0, -1, 0x0123456789ABCDEF)):
        assert torch.equal(fused(seed), plain(seed))
    assert fusions(fused)


def test_run_time_numbers_share_one_kernel():
    compiled = thunder.jit(lambda x, rate, n: x * rate + n, cache="symbolic values", fallback="error")
    x = torch.randn(19)
    for rate, n in ((0.5, 3), (-2.25, 7), (1e-3, -40)):
        torch.testing.assert_close(compiled(x, rate, n), x * rate + n)
    assert (thunder.cache_misses(compiled), len(fusions(compiled))) == (1, 1)
