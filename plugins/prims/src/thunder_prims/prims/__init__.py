"""The primitives: the small set of operators that every other one decomposes into.

They neither broadcast nor promote types, and take canonical arguments. `clang` is the convenient way to call them.
"""

import enum
from typing import Any

from thunder_core import get_grad, put_grad
from thunder_core.ir.statements import STATEMENTS, assign, check, python_del, python_return
from thunder_core.ir.statements import unpack as unpack_trivial
from thunder_prims.prims.pointwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_left_shift, bitwise_not, bitwise_or,
    bitwise_right_shift, bitwise_xor, ceil, conj, convert_element_type, copysign, cos, cosh, device_put, digamma, div,
    eq, erf, erfc, erfinv, exp, exp2, expm1, floor, fmod, ge, gt, imag, le, lgamma, log, log10, log1p, log2, lt,
    maximum, minimum, mul, ne, neg, nextafter, polygamma, pow, real, reciprocal, remainder, round, rsqrt, sign,
    signbit, sin, sinh, sqrt, sub, tan, tanh, trunc, where, zeta,
)  # fmt: skip
from thunder_prims.prims.creation import (
    full, iota, philox_seed, randn, uniform, uniform_philox,
)  # fmt: skip
from thunder_prims.prims.views import (
    as_strided, broadcast_in_dim, detach, overwriting, reshape, slice, squeeze, transpose, with_history,
)  # fmt: skip
from thunder_prims.prims.copies import (
    IN_PLACE_FORMS, as_strided_scatter, cat, copy_, flip, index_add, index_add_, index_copy, index_copy_, index_put,
    index_put_, pad, require_in_range, require_writable, restride, scatter, scatter_, scatter_add, scatter_add_,
    slice_scatter, take, take_along_axis, take_history,
)  # fmt: skip
from thunder_prims.prims.reductions import (
    amax, amin, argmax, argmin, cumsum, linear, matmul, prod, sum, var_mean,
)  # fmt: skip
from thunder_prims.prims.numbers import (
    has_hooked_view, integer_item, item, offset_of, overlaps, shape_of, size_of,
)  # fmt: skip
from thunder_prims.prims.definition import (
    PRIMITIVES, make_prim,
)  # fmt: skip

__all__ = [
    "IN_PLACE_FORMS",
    "PRIMITIVES",
    "STATEMENTS",
    "PrimIDs",
    "abs",
    "acos",
    "acosh",
    "add",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "as_strided",
    "as_strided_scatter",
    "asin",
    "asinh",
    "assign",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "broadcast_in_dim",
    "cat",
    "ceil",
    "check",
    "conj",
    "convert_element_type",
    "copy_",
    "copysign",
    "cos",
    "cosh",
    "cumsum",
    "detach",
    "device_put",
    "digamma",
    "div",
    "eq",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "flip",
    "floor",
    "fmod",
    "full",
    "ge",
    "get_grad",
    "gt",
    "has_hooked_view",
    "imag",
    "index_add",
    "index_add_",
    "index_copy",
    "index_copy_",
    "index_put",
    "index_put_",
    "integer_item",
    "iota",
    "item",
    "le",
    "lgamma",
    "linear",
    "log",
    "log1p",
    "log2",
    "log10",
    "lt",
    "make_prim",
    "matmul",
    "maximum",
    "minimum",
    "mul",
    "ne",
    "neg",
    "nextafter",
    "offset_of",
    "overlaps",
    "overwriting",
    "pad",
    "philox_seed",
    "polygamma",
    "pow",
    "prod",
    "put_grad",
    "python_del",
    "python_return",
    "randn",
    "real",
    "reciprocal",
    "remainder",
    "require_in_range",
    "require_writable",
    "reshape",
    "restride",
    "round",
    "rsqrt",
    "scatter",
    "scatter_",
    "scatter_add",
    "scatter_add_",
    "shape_of",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "size_of",
    "slice",
    "slice_scatter",
    "sqrt",
    "squeeze",
    "sub",
    "sum",
    "take",
    "take_along_axis",
    "take_history",
    "tan",
    "tanh",
    "transpose",
    "trunc",
    "uniform",
    "uniform_philox",
    "unpack_trivial",
    "var_mean",
    "where",
    "with_history",
    "zeta",
]  # fmt: skip

PrimIDs: Any = enum.StrEnum(  # type: ignore[misc]
    "PrimIDs", {symbol.name.upper(): symbol.id for symbol in (*PRIMITIVES.values(), *STATEMENTS, get_grad, put_grad)}
)
"""The ids of the primitives. Each equals its string, such as `"prims.add"`."""

for _symbol in (*PRIMITIVES.values(), *STATEMENTS, get_grad, put_grad):
    _symbol.id = PrimIDs(_symbol.id)
