"""Which primitives and regions the executor takes."""

from __future__ import annotations

from thunder_core import BoundSymbol, Decline, Region, Tag, tensors_among
from thunder_core.ir.sizes import example
from thunder_loops import can_lower
from thunder_triton.codegen.operations import DTYPES, supports
from thunder_triton.library import why_not_on


def can_fuse(line: BoundSymbol) -> bool | Decline:
    """Whether the executor has code for a primitive on its device."""
    name = line.sym.name
    if Tag.MATMUL in line.sym.tags:
        return Decline(f"it leaves {name} to PyTorch's tuned kernels")
    if not (verdict := can_lower(line)):
        return verdict
    for tensor in tensors_among((*line.flat_proxy_args, *line.flat_proxy_outs)):
        if problem := why_not_on(tensor.device):
            return Decline(problem)
        if tensor.dtype not in DTYPES:
            return Decline(f"it has no code for {tensor.dtype}")
    if Tag.POINTWISE in line.sym.tags and name != "convert_element_type":
        dtype = tensors_among(line.args)[-1].dtype
        return supports(name, dtype) or Decline(f"it has no {name} for {dtype}")
    if name in ("take", "take_along_axis") and any(example(size) == 0 for size in line.args[0].shape):
        return Decline("it does not index empty tensors")
    return True


def why_not_worth_compiling(region: Region) -> str | None:
    """Why a region should be left to PyTorch, if it should: that launches a single operation in less time."""
    return "its region is a single operation" if sum(not line.is_view for line in region.primitives) <= 1 else None
