"""Which primitives and regions the executor takes."""

from __future__ import annotations

import math

from thunder_core import BoundSymbol, Decline, Region, Tag, tensors_among
from thunder_core.ir.sizes import example
from thunder_loops import can_lower
from thunder_prims import prims
from thunder_triton.attention import attend
from thunder_triton.codegen.operations import DTYPES, supports
from thunder_triton.library import why_not_on
from thunder_triton.schedule.schedules import FEW_ROWS


def can_fuse(line: BoundSymbol) -> bool | Decline:
    """Whether the executor has code for a primitive on its device."""
    name = line.sym.name
    if Tag.MATMUL in line.sym.tags and line.sym is not attend and not _has_few_rows(line):
        return Decline(f"it leaves {name} to PyTorch's tuned kernels")
    if line.sym is not attend and not (verdict := can_lower(line, places=True)):
        return verdict
    for tensor in tensors_among((*line.flat_proxy_args, *line.flat_proxy_outs)):
        if problem := why_not_on(tensor.device):
            return Decline(problem)
        if tensor.dtype not in DTYPES:
            return Decline(f"it has no code for {tensor.dtype}")
    if Tag.POINTWISE in line.sym.tags and name != "convert_element_type":
        dtype = tensors_among(line.args)[-1].dtype
        return supports(name, dtype) or Decline(f"it has no {name} for {dtype}")
    if name in ("take", "take_along_axis", "index_copy_") and any(example(size) == 0 for size in line.args[0].shape):
        return Decline("it does not index empty tensors")
    return True


def _has_few_rows(line: BoundSymbol) -> bool:
    """Whether a line multiplies a matrix of floats by so few rows that reading it takes all the time."""
    if line.sym not in (prims.matmul, prims.linear):
        return False
    left, right = line.args[:2]
    if right.ndim != 2 or not left.dtype.is_floating_point or not all(isinstance(n, int) for n in left.shape[:-1]):
        return False
    return 0 < math.prod(left.shape[:-1]) <= FEW_ROWS and all(map(example, right.shape))


def why_not_worth_compiling(region: Region) -> str | None:
    """Why a region should be left to PyTorch, if it should: that launches a single operation in less time."""
    return "its region is a single operation" if sum(not line.is_view for line in region.primitives) <= 1 else None
