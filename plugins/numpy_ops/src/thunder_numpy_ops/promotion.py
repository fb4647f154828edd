"""NumPy's dtypes for torch's. NumPy itself is asked what each ufunc computes in, so no table can go stale."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from thunder_core import TensorProxy
from thunder_core.ir.proxies import pytype

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_TO_TORCH = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}
_TO_NUMPY = {value: key for key, value in _TO_TORCH.items()}


def to_torch(dtype: Any) -> torch.dtype:
    """The torch dtype for anything that NumPy takes as a dtype."""
    return dtype if isinstance(dtype, torch.dtype) else _TO_TORCH[np.dtype(dtype)]


def _described(operand: Any) -> Any:
    """An operand as NumPy's promotion takes it: a tensor's dtype, or a Python number's type."""
    if not isinstance(operand, TensorProxy):
        return np.dtype(bool) if pytype(operand) is bool else pytype(operand)
    if operand.dtype not in _TO_NUMPY:
        raise TypeError(f"NumPy has no dtype for {operand.name}, which is {operand.dtype}")
    return _TO_NUMPY[operand.dtype]


def loop_dtypes(ufunc: np.ufunc, operands: tuple[Any, ...]) -> list[torch.dtype]:
    """The dtype that a ufunc takes each operand in, and that of its result."""
    return [to_torch(dtype) for dtype in ufunc.resolve_dtypes((*map(_described, operands), None))]


def result_type(*operands: Any) -> torch.dtype:
    """The dtype that NumPy promotes these operands to."""
    described = map(_described, operands)
    return to_torch(np.result_type(*(kind() if isinstance(kind, type) else kind for kind in described)))
