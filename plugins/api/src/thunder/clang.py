"""The core language: the primitives, with broadcasting and type promotion."""

# ruff: noqa: I001
# The other names of `thunder_prims.clang` serve decompositions.
from thunder_prims.clang import (
    abs, acos, acosh, add, amax, amin, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_left_shift, bitwise_not,
    bitwise_or, bitwise_right_shift, bitwise_xor, broadcast, broadcast_shapes, cat, ceil, clone, conj, contiguous,
    convert, copysign, cos, cosh, digamma, eq, erf, erfc, erfinv, exp, exp2, expand, expm1, flip, floor, floor_divide,
    fmod, full, full_like, ge, gt, le, lgamma, log, log1p, log2, log10, lt, matmul, maximum, maybe_convert_to_dtype,
    mean, minimum, movedim, mul, ne, neg, nextafter, permute, pow, prod, reciprocal, remainder, reshape, round, rsqrt,
    sign, signbit, sin, sinh, slice_in_dim, sqrt, squeeze, sub, sum, sum_to, swap_axes, take, take_along_axis, tan,
    tanh, true_divide, trunc, trunc_divide, unsqueeze, var_mean, where, zeros_like, zeta,
)  # fmt: skip

__all__ = [
    "abs", "acos", "acosh", "add", "amax", "amin", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "broadcast",
    "broadcast_shapes", "cat", "ceil", "clone", "conj", "contiguous", "convert", "copysign", "cos", "cosh", "digamma",
    "eq", "erf", "erfc", "erfinv", "exp", "exp2", "expand", "expm1", "flip", "floor", "floor_divide", "fmod", "full",
    "full_like", "ge", "gt", "le", "lgamma", "log", "log1p", "log2", "log10", "lt", "matmul", "maximum",
    "maybe_convert_to_dtype", "mean", "minimum", "movedim", "mul", "ne", "neg", "nextafter", "permute", "pow", "prod",
    "reciprocal", "remainder", "reshape", "round", "rsqrt", "sign", "signbit", "sin", "sinh", "slice_in_dim", "sqrt",
    "squeeze", "sub", "sum", "sum_to", "swap_axes", "take", "take_along_axis", "tan", "tanh", "true_divide", "trunc",
    "trunc_divide", "unsqueeze", "var_mean", "where", "zeros_like", "zeta",
]  # fmt: skip
