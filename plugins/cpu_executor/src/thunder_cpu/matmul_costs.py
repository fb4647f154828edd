"""Which kernel a matmul gets, and the shape of its tiles."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from thunder_cpu.processor import Processor, host
from thunder_loops import Extent, Matmul, MatmulNest, Plan
from thunder_loops.graph.values import Pointwise, Rearranged, Stored, Value, in_topological_order
from thunder_loops.ir.extents import estimate, numel
from thunder_loops.scheduling.storing import natural_strides

MANY_ROWS = 17
"""From here on, packing the right operand costs less than it saves."""

_WORTH_PACKING = 1 << 17  # multiply-adds of one matrix
_CACHED_BYTES = 256 << 10  # of weights that each block of rows can read again
_ROWS_FOR_THREADS = 256
_MIN_TILE_HEIGHT = 4  # a lower tile uses each vector of the panel too seldom, and waits for the cache
_LONG_SUM = 256  # terms, beside which adding up a vector's lanes costs little


def is_packed(matmul: Matmul) -> bool:
    """Whether a matmul is to pack its right operand. The others read it in place."""
    *_, columns, depth = map(estimate, matmul.extents)
    if matmul.left.buffer.dtype != matmul.result.buffer.dtype:
        return True
    if len(matmul.taps) > 1:
        return matmul.slides_left
    rows = estimate(matmul.rows)
    is_large = rows >= MANY_ROWS and rows * columns * depth >= _WORTH_PACKING
    return is_large and (columns >= 8 or depth < 16) and matmul.result.strides[-2] == 1


def is_reduction(rows: int, right: Value) -> bool:
    """Whether a matmul is one row times 8-bit weights that are dense along its depth, and so widen in registers."""
    if rows != 1 or estimate(right.shape[0]) < _LONG_SUM:
        return False
    values = in_topological_order([right])
    large = [value for value in values if isinstance(value, Stored) and 0 not in value.access.strides]
    if [value.dtype.itemsize for value in large if len(value.shape) == 2] != [1]:
        return False
    is_elementwise = all(isinstance(value, Stored | Pointwise | Rearranged) for value in values)
    return is_elementwise and natural_strides(values)[right][0] == 1


def off_tune_conditions(plan: Plan) -> list[str]:
    """Python expressions, any of which means that a call's symbolic sizes would be better served by other kernels."""
    conditions = []
    for matmul in (matmul.with_axes_joined() for matmul in plan.matmuls):
        work = matmul.rows * numel(matmul.extents[-2:])
        if isinstance(matmul.rows, int) or len(matmul.taps) > 1:
            continue
        if is_packed(matmul):
            conditions.append(f"{matmul.rows} < {MANY_ROWS // 2}")
        elif estimate(matmul.rows) < MANY_ROWS or estimate(work) < _WORTH_PACKING:
            conditions.append(f"{matmul.rows} > {2 * MANY_ROWS} and {work} > {16 * _WORTH_PACKING}")
    return list(dict.fromkeys(conditions))


def pays_by_rows(nest: MatmulNest) -> bool:
    """Whether threads have enough blocks of rows to share, and each block can afford to read all the right operands."""
    if any(matmul.prologue for matmul in nest.matmuls):
        return False
    rows = estimate(numel(nest.rows))
    is_batched = all(estimate(matmul.rows) < rows for matmul in nest.matmuls)  # attention, whose scores must not leave
    weights = sum(estimate(numel(m.extents[-2:])) * len(m.taps) * m.right.buffer.dtype.itemsize for m in nest.matmuls)
    return is_batched or (rows >= _ROWS_FOR_THREADS and weights <= _CACHED_BYTES)


def multiplies_narrow(dtype: torch.dtype, rows: int, depth: Extent) -> bool:
    """Whether the processor's dot product of pairs serves this matmul."""
    has_pairs = isinstance(depth, int) and depth % 2 == 0 and depth >= 32
    return dtype == torch.bfloat16 and host().multiplies_bfloat16_pairs and rows >= MANY_ROWS and has_pairs


class Tile(NamedTuple):
    """The results that stay in registers: `height` rows of `vectors` vectors."""

    height: int
    vectors: int

    def cycles(self, rows: int) -> float:
        """Estimate the time for one term of so many rows."""
        whole, rest = divmod(rows, self.height)
        return whole * _cycles(self.height, self.vectors) + (_cycles(rest, self.vectors) if rest else 0)


def choose_tile(rows: int, columns: int, lanes: int, processor: Processor) -> Tile:
    """The tile that takes the fewest cycles for a block of results."""
    spare = processor.vector_registers - 1  # one is for the broadcast element
    heights = {vectors: min(spare // vectors - 1, 12) for vectors in (4, 3, 2, 1)}
    tiles = (Tile(height, vectors) for vectors, height in heights.items() if height >= _MIN_TILE_HEIGHT)
    return min(tiles, key=lambda tile: math.ceil(columns / (tile.vectors * lanes)) * tile.cycles(rows))


def _cycles(height: int, vectors: int) -> float:
    """For one term: two multiply-adds or two loads start in a cycle, and a multiply-add takes four."""
    loads = height + vectors
    return max(height * vectors / 2, loads / 2, 4) + loads / 8
