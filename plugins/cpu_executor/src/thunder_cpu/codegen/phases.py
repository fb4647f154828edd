"""Phases: the parts of a kernel that run one after another, each a grid of tasks that threads share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from thunder_cpu.codegen.routines import Job
from thunder_loops import Access, Buffer, Extent, Unknown
from thunder_loops.ir.extents import exact_quotient, extent_of, terms_of

# The unknowns that tell a job which task it is in, besides those of `task_name`.
CHUNK = "chunk"
BLOCK_LENGTH = "length"
BLOCK_HEIGHT = "height"  # its length along the grid's last axis but one

WORTH_THREADS = 120_000
"""Work, in iterations times their cost, that takes several times as long as waking a thread."""


@dataclass(frozen=True)
class Phase:
    """Jobs that run once for each task of a grid, or just once if the grid is empty.

    A task has `block` indices of the last axis, `outer_block` of the one before, and one of each other. Its jobs find
    them in unknowns. A reduction across tasks takes a fixed number of `chunks`, each with results of its own, so that
    the number of threads cannot change a sum.
    """

    jobs: Sequence[Job]
    work: Extent = 0
    grid: tuple[Extent, ...] = ()
    block: int = 1
    chunks: int | None = None
    before_each_chunk: Sequence[Job] = ()
    scratch: Sequence[Buffer] = ()  # that each thread has its own of
    needs_fence: bool = False  # because some stores go past the cache
    outer_block: int = 1
    is_balanced: bool = False  # a thread that has done its own tasks takes over some of a slower one's

    @property
    def blocks(self) -> list[int]:
        """How many indices a task has, along each axis of the grid."""
        return [*[1] * len(self.grid), self.outer_block, self.block][2:]


def block_length(extent: Extent, block: int, name: str = BLOCK_LENGTH) -> Extent:
    """How many indices of an axis a task has: the last one may have fewer."""
    is_even = block == 1 or exact_quotient(extent, block) is not None
    return block if is_even else extent_of(Unknown(name, block, is_positive=True))


def is_bounded(extent: Extent) -> bool:
    """Whether the extent is never more than its estimate."""
    return all(unknown.name in (BLOCK_LENGTH, BLOCK_HEIGHT) for monomial, _ in terms_of(extent) for unknown in monomial)


def task_name(axis: int) -> str:
    """The name of the unknown that holds a task's index along an axis of the grid."""
    return f"task{axis}"


def differs_between_tasks(access: Access) -> bool:
    """Whether the address depends on which task is running."""
    return any(unknown.name.startswith("task") for monomial, _ in terms_of(access.offset) for unknown in monomial)


def within_task(access: Access, depth: int, block: int) -> Access:
    """The access as a task sees it: the first `depth` axes become one, which runs over the task's block."""
    steps = (*access.strides[: depth - 1], access.strides[depth - 1] * block)
    start = sum(step * extent_of(Unknown(task_name(axis), 0)) for axis, step in enumerate(steps))
    return access._replace(strides=access.strides[depth - 1 :], offset=access.offset + start)
