"""The executor's environment variables."""

from __future__ import annotations

import os


def pool_bytes() -> int:
    """The capacity of the pool of outputs, from `THUNDER_CPU_POOL_MB`."""
    text = os.environ.get("THUNDER_CPU_POOL_MB", "").strip() or "256"
    if not text.isdecimal():
        raise ValueError(f"THUNDER_CPU_POOL_MB must be a whole number of megabytes, such as 1024, not {text!r}")
    return int(text) << 20


def vector_bits() -> int:
    """The widest vectors that kernels may use, from `THUNDER_CPU_VECTOR_BITS`."""
    text = os.environ.get("THUNDER_CPU_VECTOR_BITS", "").strip() or "512"
    if text not in ("128", "256", "512"):
        raise ValueError(f"THUNDER_CPU_VECTOR_BITS must be 128, 256 or 512, not {text!r}")
    return int(text)
