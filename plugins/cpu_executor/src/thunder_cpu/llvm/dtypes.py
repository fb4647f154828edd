"""How each dtype is held in memory and in registers, and the conversions between them.

In registers a 16-bit float is a float that has been rounded to it, and a bool is one bit.
"""

from __future__ import annotations

import torch

from thunder_cpu.llvm.builder import Value, bits_of

HALVES = (torch.float16, torch.bfloat16)


def memory_type(dtype: torch.dtype) -> str:
    """The LLVM type of an element in memory."""
    return {torch.float32: "float", torch.float64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def register_type(dtype: torch.dtype) -> str:
    """The LLVM type of an element while it is computed on."""
    return "float" if dtype in HALVES else "i1" if dtype == torch.bool else memory_type(dtype)


def from_memory(value: Value, dtype: torch.dtype) -> Value:
    """Convert a loaded value to its register type."""
    if dtype == torch.bfloat16:
        return (value.convert("zext", "i32") << 16).convert("bitcast", "float")
    if dtype == torch.float16:
        return value.convert("bitcast", "half").convert("fpext", "float")
    return value.differs(0) if dtype == torch.bool else value


def to_memory(value: Value, dtype: torch.dtype) -> Value:
    """Convert a value to its memory type, for a store."""
    if dtype == torch.bfloat16:
        return (value.bits() >> 16).convert("trunc", "i16")
    if dtype == torch.float16:
        return value.convert("fptrunc", "half").bits()
    return value.convert("zext", "i8") if dtype == torch.bool else value


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """Round a float to the nearest 16-bit one, if that is what `dtype` is."""
    if dtype == torch.bfloat16:
        # LLVM's own rounding calls a library that may be missing. Ties go to even, and a NaN must not carry.
        bits = value.bits()
        nearest = bits + 0x7FFF + ((bits >> 16) & 1)
        return (value.differs(value).select(0x7FC00000, nearest) & -0x10000).convert("bitcast", "float")
    return value.convert("fptrunc", "half").convert("fpext", "float") if dtype == torch.float16 else value


def cast(value: Value, source: torch.dtype, dtype: torch.dtype) -> Value:
    """Convert a value from one dtype to another, as eager does."""
    type = register_type(dtype)
    if source == dtype:
        return value
    if dtype == torch.bool:
        return value.differs(0)
    if source == torch.bool:
        return value.select(value.function.constant(1, type), 0)
    is_wider = bits_of(type) > bits_of(value.type)
    if dtype.is_floating_point:
        if source.is_floating_point:
            return rounded(value.convert("fpext" if is_wider else "fptrunc", type), dtype)
        return rounded(value.convert("sitofp" if source.is_signed else "uitofp", type), dtype)
    if source.is_floating_point:
        # Out of range it is whatever the processor gives, as in eager. Freezing keeps LLVM from reasoning on that.
        whole = value.convert("fptosi", "i64" if dtype == torch.int64 else "i32")
        return value.function.pure(whole.type, whole.lanes, f"freeze {whole}").convert("trunc", type)
    return value.convert(("sext" if source.is_signed else "zext") if is_wider else "trunc", type)
