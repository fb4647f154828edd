"""Which primitives and regions the executor takes."""

from __future__ import annotations

import math

import torch

from thunder_core import BoundSymbol, Decline, Region, Tag, tensors_among
from thunder_core.fusion.liveness import Liveness, Step
from thunder_core.ir.proxies import size_in_bytes
from thunder_core.ir.sizes import example
from thunder_cpu.llvm.dtypes import HALVES
from thunder_cpu.math.operations import supports
from thunder_cpu.matmul_costs import MANY_ROWS, is_packed
from thunder_cpu.processor import host
from thunder_cpu.runtime.launcher import DTYPE_CODES
from thunder_cpu.target import CPU
from thunder_cpu.windows.convolutions import Convolution, suits_planes
from thunder_cpu.windows.rules import can_lower_window, is_convolution, is_window
from thunder_loops import Plan, can_lower
from thunder_loops.ir.extents import numel

MAX_MATMUL_ROWS = 128
SMALL_MATMUL = 64**3  # multiply-adds for one matrix of a batch
MAX_MATMUL_DEPTH = 1 << 15  # terms of one result, which are summed in float32
MAX_SCORES = 2048**2  # of one head. Beyond that PyTorch's attention gains more by skipping masked blocks
MOST_MEMORY = 1.25  # times eager's
SPARE_BYTES = 16 << 20
FEW_OUTPUTS = 8  # channels of one group
MAX_PATCH_BYTES = 16 << 20  # for all that lies under each window, written out


def can_fuse(line: BoundSymbol) -> bool | Decline:
    """Whether the executor has code for a primitive, and expects it to be no slower than PyTorch's."""
    if not (verdict := can_lower_window(line) if is_window(line) else can_lower(line, has_sweeps=True)):
        return verdict
    for tensor in tensors_among((*line.flat_proxy_args, *line.flat_proxy_outs)):
        if tensor.device.type != "cpu":
            return Decline(f"it runs on the CPU, and {tensor.name} is on {tensor.device}")
        if tensor.dtype not in DTYPE_CODES or (tensor.dtype == torch.float16 and not host().converts_float16):
            return Decline(f"it has no code for {tensor.dtype}")
    name = line.sym.name
    if Tag.POINTWISE in line.sym.tags and name != "convert_element_type":
        dtype = tensors_among(line.args)[-1].dtype
        return supports(name, dtype) or Decline(f"it has no {name} for {dtype}")
    if Tag.MAY_RAISE in line.sym.tags and any(example(size) == 0 for size in line.args[0].shape):
        return Decline("it does not index empty tensors")
    if is_convolution(line):
        return _can_convolve(line)
    return _can_fuse_matmul(line) if is_matmul(line) else True


def is_matmul(line: BoundSymbol) -> bool:
    """Whether the line multiplies matrices."""
    return Tag.MATMUL in line.sym.tags


def _can_fuse_matmul(line: BoundSymbol) -> bool | Decline:
    left, right = line.args[:2]
    if not left.dtype.is_floating_point:
        return Decline("it multiplies only matrices of floats")
    rows = math.prod(map(example, left.shape[:-1] if right.ndim <= 2 else left.shape[-2:-1]))
    matrix = math.prod(map(example, right.shape[-2:]))
    if all(isinstance(size, int) and size <= CPU.tiny_matrix for size in right.shape[-2:]):
        return True
    if left.dtype in HALVES and rows > 8 and host().has_matrix_units_for(left.dtype):
        return Decline("PyTorch uses this processor's instructions for 16-bit matmuls")
    if example(left.shape[-1]) > MAX_MATMUL_DEPTH and rows < MANY_ROWS:
        return Decline(f"it does not multiply a few rows of over {MAX_MATMUL_DEPTH} elements")
    if rows > MAX_MATMUL_ROWS and rows * matrix > SMALL_MATMUL and not host().packs_well:
        return Decline(f"on this processor PyTorch's BLAS is as fast for a matmul of {rows} rows")
    return True


def _can_convolve(line: BoundSymbol) -> bool | Decline:
    input, weight, result, window, groups, is_transposed, is_gradient = Convolution.of(line)
    shape = tuple(example(size) for size in result.shape)
    is_channels_last = example(input.strides[1]) == 1 and math.prod(input.shape[2:]) > 1
    if groups != 1 and groups == input.shape[1] == shape[1]:
        return not is_gradient or weight.numel() <= 25 * groups or Decline("PyTorch is as fast for large windows")
    is_small = groups == 1 and not is_transposed and suits_planes(shape, weight.shape, window, input.dtype)
    if is_gradient:
        patches = weight.numel() // shape[1] * math.prod(shape) // shape[1] * input.dtype.itemsize
        if not is_small or is_channels_last:
            return Decline("PyTorch is as fast for the gradients of this convolution")
        return patches <= MAX_PATCH_BYTES or Decline("the gradient of its weights would need too much memory")
    if is_small and not is_channels_last:
        return True
    if not host().packs_well or (input.dtype in HALVES and host().has_matrix_units_for(input.dtype)):
        return Decline("on this processor PyTorch is as fast for such a convolution")
    return shape[1] // groups >= FEW_OUTPUTS or Decline("it has too few output channels to fill vectors")


def is_worth_compiling(region: Region) -> bool | Decline:
    """Whether a region gains from being a kernel. For a single operation PyTorch has a tuned one already."""
    working = [line for line in region.primitives if not line.is_view]
    if len(working) == 1 and not is_matmul(working[0]) and not is_window(working[0]):
        return Decline("its region is a single operation")
    return True


def needs_too_much_memory(region: Region, temporary_bytes: int) -> bool:
    """Whether a kernel's temporaries are well above what the region's lines would need, run one by one."""
    if temporary_bytes <= SPARE_BYTES or not any(map(is_matmul, region.primitives)):
        return False
    steps = [Step(line.flat_proxy_args, line.flat_proxy_outs) for line in region.lines]
    eager = Liveness(steps, (), {output.storage for output in tensors_among(region.outputs)}).peak
    return temporary_bytes + sum(map(size_in_bytes, region.outputs)) > MOST_MEMORY * eager + SPARE_BYTES


def too_large_conditions(plan: Plan) -> list[str]:
    """Python expressions, any of which means that a call's symbolic sizes are too large for the plan's matmuls."""
    conditions = []
    for matmul in plan.matmuls:
        depth = matmul.extents[-1]
        if not isinstance(depth, int) and not is_packed(matmul.with_axes_joined()):
            conditions.append(f"{depth} > {MAX_MATMUL_DEPTH}")
        halves = [access.buffer.dtype for access in matmul.accesses if access.buffer.dtype in HALVES]
        has_faster_library = not host().packs_well or any(map(host().has_matrix_units_for, halves))
        if len(matmul.extents) > 3 and not any(isinstance(extent, int) for extent in matmul.extents[-3:-1]):
            conditions.append(f"{numel(matmul.extents[-3:-1])} > {MAX_SCORES}")
        if not isinstance(rows := matmul.extents[-3], int) and has_faster_library:
            conditions.append(f"{rows} > {MAX_MATMUL_ROWS} and {numel(matmul.extents[-3:])} > {SMALL_MATMUL}")
    return list(dict.fromkeys(conditions))
