"""The core language: the primitives, with broadcasting and type promotion. Its functions record only primitives."""

# ruff: noqa: F401
from thunder_prims.clang.pointwise import (
    abs, acos, acosh, add, as_dtype, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_left_shift, bitwise_not,
    bitwise_or, bitwise_right_shift, bitwise_xor, ceil, conj, copysign, cos, cosh, digamma, eq, erf, erfc, erfinv, exp,
    exp2, expm1, floor, floor_divide, fmod, ge, gt, le, lgamma, log, log1p, log2, log10, lt, maximum, minimum, mul, ne,
    neg, nextafter, pow, prepared, reciprocal, remainder, round, rounded, rsqrt, sign, signbit, sin, sinh, sqrt, sub,
    tan, tanh, true_divide, trunc, trunc_divide, where, zeta,
)  # fmt: skip
from thunder_prims.clang.reductions import amax, amin, mean, prod, reduced_count, reduced_dims, sum, sum_to, var_mean
from thunder_prims.clang.shapes import (
    broadcast, canonical_dim, canonical_dims, clone, contiguous, convert, expand, full, full_like, infer_shape,
    is_empty, movedim, permute, positions, reshape, slice_bounds, slice_in_dim, squeeze, swap_axes, unsqueeze,
    with_item, with_strides, zeros_like,
)  # fmt: skip
from thunder_prims.prims import cat, flip, matmul, take, take_along_axis
from thunder_prims.prims.reductions import broadcast_shapes

maybe_convert_to_dtype = convert
