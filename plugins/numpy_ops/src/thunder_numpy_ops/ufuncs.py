"""The ufuncs, and Python's operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from thunder_core import TensorProxy
from thunder_numpy_ops.definition import FUNCTIONS, define, language, numpy_symbol
from thunder_numpy_ops.promotion import loop_dtypes, result_type
from thunder_prims import clang
from thunder_prims.dtypes import is_inexact
from thunder_prims.plugin import operator_methods


def _or_zero(divide: Callable[..., TensorProxy]) -> Callable[..., TensorProxy]:
    """Make a division give 0 for an integer divided by zero, as NumPy does where PyTorch raises."""

    def formula(a: TensorProxy, b: TensorProxy) -> TensorProxy:
        if is_inexact(a.dtype):
            return divide(a, b)
        return clang.where(b == 0, 0, divide(a, clang.where(b == 0, 1, b)))

    return formula


def _logaddexp(a: TensorProxy, b: TensorProxy) -> TensorProxy:
    return clang.where(a == b, a + math.log(2), clang.maximum(a, b) + (-(a - b).abs()).exp().log1p())


def _unless_boolean(formula: Callable[..., TensorProxy]) -> Callable[..., TensorProxy]:
    return lambda x: clang.clone(x) if x.dtype is torch.bool else formula(x)


_SAME_NAME = """
    add sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc maximum minimum copysign
    signbit nextafter bitwise_and bitwise_or bitwise_xor matmul
"""
_INVERSES = ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
_FORMULAS: dict[str, Callable[..., TensorProxy]] = {
    **{name: getattr(clang, name) for name in _SAME_NAME.split()},
    **{f"arc{name}": getattr(clang, f"a{name}") for name in _INVERSES},
    "subtract": clang.sub, "multiply": clang.mul, "divide": clang.true_divide, "power": clang.pow,
    "negative": clang.neg, "fabs": clang.abs, "rint": clang.round, "invert": clang.bitwise_not,
    "absolute": _unless_boolean(clang.abs),
    "left_shift": clang.bitwise_left_shift, "right_shift": clang.bitwise_right_shift,
    "equal": clang.eq, "not_equal": clang.ne, "less": clang.lt, "less_equal": clang.le, "greater": clang.gt,
    "greater_equal": clang.ge,
    "floor_divide": _or_zero(clang.floor_divide), "remainder": _or_zero(clang.remainder), "fmod": _or_zero(clang.fmod),
    "positive": clang.clone,
    "conjugate": lambda x: clang.conj(x) if x.dtype.is_complex else clang.clone(x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: x.reciprocal() if is_inexact(x.dtype) else clang.where(x.abs() == 1, x, 0),
    "sign": lambda x: clang.where(x != x, x, x.sign()),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "isnan": lambda x: x != x,
    "isinf": lambda x: (x + 0.0).abs() == math.inf,
    "isfinite": lambda x: (x + 0.0).abs() < math.inf,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
    "fmax": lambda a, b: clang.where((a >= b) | (b != b), a, b),
    "fmin": lambda a, b: clang.where((a <= b) | (b != b), a, b),
    "heaviside": lambda x, at_zero: clang.where(x == 0, at_zero, clang.where(x != x, x, clang.convert(x > 0, x.dtype))),
    "logaddexp": _logaddexp,
}  # fmt: skip
_ALIASES = {
    "absolute": "abs",
    "divide": "true_divide",
    "remainder": "mod",
    "invert": "bitwise_not",
    "conjugate": "conj",
}


def as_arrays(operands: tuple[Any, ...], dtypes: list[torch.dtype]) -> list[TensorProxy]:
    """Each operand as a tensor of its dtype. A number goes to the device of the first tensor."""
    device = next((x.device for x in operands if isinstance(x, TensorProxy)), torch.device("cpu"))
    return [
        clang.convert(x, dtype)
        if isinstance(x, TensorProxy)
        else clang.full((), _fitting(x, dtype), device=device, dtype=dtype)
        for x, dtype in zip(operands, dtypes)
    ]


def _fitting(number: Any, dtype: torch.dtype) -> Any:
    converted = clang.as_dtype(number, dtype)
    if type(number) is int and type(converted) is int and converted != number:
        raise OverflowError(f"Python integer {number} out of bounds for {str(dtype).removeprefix('torch.')}")
    return converted


def _ufunc(name: str, formula: Callable[..., TensorProxy]) -> None:
    def meta(*operands: Any) -> TensorProxy:
        *dtypes, result = loop_dtypes(getattr(np, name), operands)
        return clang.convert(formula(*as_arrays(operands, dtypes)), result)

    define(name, meta, *_ALIASES.get(name, "").split())


for _name, _formula in _FORMULAS.items():
    _ufunc(_name, _formula)


@numpy_symbol()
def where(condition: TensorProxy, x: Any, y: Any) -> TensorProxy:
    holds = condition != 0
    dtype = result_type(x, y)
    _, x, y = as_arrays((condition, x, y), [condition.dtype, dtype, dtype])  # numbers go to the condition's device
    return clang.where(holds, x, y)


@numpy_symbol(method=True)
def clip(a: TensorProxy, min: Any = None, max: Any = None) -> TensorProxy:
    a = clang.clone(a) if min is None else FUNCTIONS["maximum"](a, min)
    return a if max is None else FUNCTIONS["minimum"](a, max)


_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide", "mod": "mod",
    "pow": "power", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal", "neg": "negative", "pos": "positive", "abs": "abs", "invert": "invert",
}  # fmt: skip
language.methods |= operator_methods({operator: FUNCTIONS[name] for operator, name in _OPERATORS.items()})
