"""What the planner knows of the machine that its loops are for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from thunder_loops.ir.extents import Extent
from thunder_loops.ir.loops import Loop, Matmul

Rule = Callable[..., Any]
"""Takes the shapes of a line's results and then its arguments, with a `Value` for each tensor. Gives the results."""

Rewrite = Callable[[Loop], Iterable[Loop]]
"""Gives loops that, run in order, do what the one loop does."""


def _unchanged(loop: Loop) -> list[Loop]:
    return [loop]


@dataclass(frozen=True)
class Target:
    """The costs, limits and extra rules of one code generator. The defaults are valid, and tuned for no machine."""

    costs: Mapping[str, int] = field(default_factory=dict)
    """Of the instructions that cost more than an addition, which is 1."""

    storing_cost: int = 4
    """Of writing an element and reading it back."""

    free_cost: int = 0
    """A value that costs no more than this, and waits for no reduction, is computed wherever it is read."""

    loop_cost: int = 0
    """Of starting one more loop, such as a launch."""

    max_instructions: int = 400
    """In a loop that is merged from several."""

    max_stores: int = 12
    """In a loop that is merged from several."""

    max_loads: int | None = None
    """Of the distinct buffers that one expression reads."""

    rules: Mapping[str, Rule] = field(default_factory=dict)
    """How it computes operators that are no primitives, by the id of their symbol."""

    before_merging: Rewrite = _unchanged
    """Applied to each loop, whose axes are in memory order by then."""

    after_merging: Rewrite = _unchanged
    """Applied to each merged loop."""

    tiny_matrix: int = 0
    """A matmul with a matrix of at most this many rows and columns is written out as multiplications and sums."""

    is_reduction: Callable[[int, Any], bool] = lambda rows, right: False
    """Whether a matmul with this many rows, and this `Value` on the right, is written as reductions."""

    repeats_norms: bool = False
    """Whether each column of such a matmul of one row computes that row's norm again, to save waiting for it."""

    unrolled_terms: int = 0
    """An axis of a sum with up to this many indices is written out if a `cat` cuts it, to save storing that."""

    tiles: Callable[[Matmul], bool] = lambda matmul: False
    """Whether a matmul is computed in tiles, which the loops around it may share."""

    by_rows: Callable[[Any], bool] = lambda nest: False
    """Whether a `MatmulNest` is worth having although each tile must then have all of its matmuls' columns."""

    multiplies_narrow: Callable[[torch.dtype, int, Extent], bool] = lambda dtype, rows, depth: False
    """Whether both operands of a matmul of 16-bit floats are to stay narrow. Otherwise the left one is widened."""

    prologue_elements: int | None = None
    """A matmul's right operand of more elements than this is computed as the matmul needs it."""

    enough_rows: int = 1
    """The fewest rows of a nest that its threads can share well."""

    reduces_whole_rows: bool = False
    """Whether a large reduction must have all of its kept axes among the rows of its nest."""

    short_column: int = 1
    """Up to this many rows can be read side by side, as separate streams."""

    long_run: int = 1
    """After this many neighbouring elements, a jump to others costs little."""

    walks_columns: bool = False
    """Whether a loop may run down long columns, because neighbouring columns are read at the same time."""

    has_online_reductions: bool = False
    """Whether it has the reductions of `ir.ONLINE`, which do in one pass what would take two."""

    longest_cached_row: int = 1 << 16
    """A row of up to this many elements is read a second time for little."""

    longest_cached_column: int = 0
    """The same for a reduction whose terms are not neighbours in memory."""

    cached_elements: int = 0
    """A tensor with fewer elements than this is read a second time for little."""

    approximated: frozenset[str] = frozenset()
    """The instructions that it also has as `approximate_NAME`, for lines with `OperatorTag.HALF_PRECISION`."""

    def cost_of(self, op: str) -> int:
        """The cost of one instruction."""
        return 0 if op in ("constant", "parameter") else self.costs.get(op, 1)

    def iteration_cost(self, loop: Loop) -> int:
        """The cost of one iteration of a loop."""
        return sum(self.cost_of(instruction.op) for instruction in loop.instructions) + len(loop.stores)
