"""A kernel: loops, and how programs share their iterations.

A kernel has *rows*, the outer axes of all its loops, and each program takes a block of them. A loop's other axes
are its *columns*. A store reduces over nothing, over all the columns, or over all the rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from thunder_loops import Extent, Loop, Store
from thunder_loops.ir.extents import estimate, numel
from thunder_loops.scheduling.nests import LoopGroup


@dataclass(frozen=True, eq=False)
class Kernel(LoopGroup):
    """Loops that run in one Triton kernel, with the sizes of their blocks."""

    row_block: int
    column_blocks: tuple[int, ...]  # for each loop
    warps: int
    splits: int = 1  # how many programs share the columns of a block of rows
    programs: int | None = None  # if it is given, each takes several blocks of rows, and reduces over them

    def columns(self, loop: Loop) -> tuple[Extent, ...]:
        """The extents of a loop's axes after the rows."""
        return loop.extents[len(self.rows) :]

    @property
    def grid(self) -> int | None:
        """The number of programs, if it is the same on every call."""
        count = numel(self.rows)
        return self.programs or (blocks_in(count, self.row_block) * self.splits if isinstance(count, int) else None)


def reduced_axes(store: Store) -> tuple[int, ...]:
    """The axes that a store reduces over."""
    return tuple(axis for axis, stride in enumerate(store.access.strides) if stride == 0) if store.combine else ()


def blocks_in(length: int, block: int) -> int:
    """The number of blocks that cover a length."""
    return max(-(-length // block), 1)


def count_of(extents: Iterable[Extent]) -> int:
    """An estimate of the indices that these axes have together."""
    return estimate(numel(extents))


def power_of_two(length: int, limit: int | None = None) -> int:
    """The least power of two that covers `length`, or the greatest within `limit` if that is smaller."""
    covering = 1 << max(length - 1, 0).bit_length()
    return covering if limit is None else min(covering, 1 << max(limit, 1).bit_length() - 1)
