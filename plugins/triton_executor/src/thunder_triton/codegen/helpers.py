"""Triton functions that generated kernels call. Each is written into the modules that use it."""

from __future__ import annotations

import re

_SOURCE = """
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)

def product(a, b):
    return a * b

def floored(rest, divisor):
    return tl.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)

def integer_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    is_zero = (exponent < 0) & (base != 1) & (base + 1 != 0)
    result = tl.where(is_zero, 0, 1).to(base.dtype)
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base *= base
        exponent >>= 1
    return result

def hardware_exp2(x):
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def hardware_reciprocal(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def hardware_rsqrt(x):
    return tl.inline_asm_elementwise("rsqrt.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def hardware_tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def widen(x):
    if x.numel > 1:  # one instruction for each bfloat16 of a pair, where Triton takes three for both
        pair: tl.constexpr = "{ .reg .b32 both; mov.b32 both, $2; shl.b32 $0, both, 16; and.b32 $1, both, 0xffff0000; }"
        return tl.inline_asm_elementwise(pair, "=r,=r,r", [x], tl.int32, True, 2).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)

def divide_by_large(a, b):
    root = hardware_rsqrt(b)  # for a divisor of 1 or more. Its reciprocal may be subnormal, and this never is
    return a * root * root

def approximate_erf(x):
    size = tl.abs(x)  # the polynomial is a minimax fit to -log2(erfc(x)) / x
    fit = tl.fma(tl.fma(tl.fma(0.002460754244, size, -0.02749080956), size, 0.1458096206), size, 0.919747591)
    far = libdevice.copysign(1.0 - hardware_exp2(tl.fma(fit, size * -1, -1.627828836) * size), x)
    return tl.where(size < 0.0078125, x * 1.1283791671, far)

def approximate_exp(x):
    root = hardware_exp2(x * 0.7213475204444817)  # the instruction has no subnormal results, and its square has
    return root * root

def approximate_tanh(x):
    far = tl.fma(hardware_reciprocal(hardware_exp2(x * 2.8853900817779268) + 1.0), -2.0, 1.0)
    return tl.where(tl.abs(x) < 0.015625, x, far)

def exp_of_negative(x):
    if x.dtype.is_fp64():
        return libdevice.exp(x)
    else:  # it loses digits only where the result is far below 1, and a sum of these has a term that is 1
        return hardware_exp2(x * 1.4426950408889634)

def finite(x):
    largest = tl.full((), 1.7976931348623157e308 if x.dtype.is_fp64() else 3.4028234663852886e38, x.dtype)
    return minimum(maximum(x, -largest), largest)

def add_exps(top, total, terms):
    groups = tl.reshape(terms, (top.shape[0], top.shape[1], terms.shape[1] // top.shape[1]))
    new_top = maximum(top, tl.reduce(groups, 2, maximum))
    shift = finite(new_top)
    rescaled = total * exp_of_negative(finite(top) - shift)
    return new_top, rescaled + tl.sum(exp_of_negative(groups - shift[:, :, None]), 2)

def finish_exps(top, total):
    row_top = tl.reduce(top, 1, maximum)[:, None]
    return row_top, tl.sum(total * exp_of_negative(finite(top) - finite(row_top)), 1)[:, None]

def add_moments(mean, squares, terms, share):
    step = terms - mean
    mean = tl.fma(step, share, mean)
    return mean, tl.fma(step, terms - mean, squares)

def finish_moments(means, counts, shares):
    rough = tl.sum(means * shares, 1)[:, None]
    rough = tl.where(tl.abs(rough) < float("inf"), rough, 0.0)
    mean = rough + tl.sum((means - rough) * shares, 1)[:, None]  # now exact if the terms are equal
    return mean, counts * (means - mean) * (means - mean)
"""
_HELPERS = {text[4 : text.index("(")]: f"@triton.jit\n{text}\n" for text in _SOURCE.strip().split("\n\n")}

PREAMBLE = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""


def helpers_for(source: str) -> list[str]:
    """The source of the helpers that `source` calls, directly or not."""
    needed: list[str] = []
    for name, text in reversed(_HELPERS.items()):  # each calls only earlier ones
        if re.search(rf"[ (]{name}[(),]", "".join([source, *needed])):
            needed.append(text)
    return needed[::-1]
