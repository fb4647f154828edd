"""The dtypes. They are torch's own."""

# ruff: noqa: F401, I001
from typing import Any

import torch
from torch import (
    bfloat16, complex32, complex64, complex128, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float16,
    float32, float64, int8, int16, int32, int64, uint8,
)  # fmt: skip

from thunder_prims.dtypes import to_dtype

bool8 = torch.bool


def to_torch_dtype(value: Any) -> torch.dtype | None:
    """The dtype of a tensor, a proxy, a number or a Python type. `None` stays `None`."""
    return None if value is None else to_dtype(value)
