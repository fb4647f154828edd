"""What the planner knows of the machine that its loops are for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from thunder_loops.ir.loops import Loop


@dataclass(frozen=True)
class Target:
    """Costs and limits. Each code generator has its own, so tuning one changes no other's plans."""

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

    has_vectors: bool = False
    """Whether the lanes of a vector share the innermost axis. Short axes are then joined, and strided loads packed."""

    walks_columns: bool = False
    """Whether a loop may run down long columns, because neighbouring columns are read at the same time."""

    has_online_reductions: bool = False
    """Whether it has the reductions of `ir.ONLINE`, which do in one pass what would take two."""

    longest_cached_row: int = 1 << 16
    """A row of up to this many elements is read a second time for little."""

    approximated: frozenset[str] = frozenset()
    """The instructions that it also has as `approximate_NAME`, for lines with `OperatorTag.HALF_PRECISION`."""

    def cost_of(self, op: str) -> int:
        return 0 if op in ("constant", "parameter") else self.costs.get(op, 1)

    def iteration_cost(self, loop: Loop) -> int:
        return sum(self.cost_of(instruction.op) for instruction in loop.instructions) + len(loop.stores)
