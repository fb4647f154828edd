"""A profile's findings in words and tables, for the terminal and for the page."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import attrs

from thunder.profiling.results import Cost, Profile, Step
from thunder_core import SourceLocation

Cell = str | SourceLocation | None

_WIDTH = 120
_FEW_ROWS = 6


@attrs.frozen
class Table:
    """Rows under a title. The first `figures` columns are numbers, and `weights` has each row's part of the whole."""

    title: str
    columns: tuple[str, ...]
    figures: int
    rows: list[tuple[Cell, ...]]
    weights: list[float]


def _scaled(value: float, units: Sequence[str], base: int) -> str:
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            return f"{value:.{0 if value >= 99.95 or unit in ('B', 'ns') else 1 if value >= 9.995 else 2}f} {unit}"
        value /= base
    raise ValueError("There is no unit")


def duration(seconds: float) -> str:
    """A time with three digits."""
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"), 1000)


def size(bytes: float) -> str:
    """A number of bytes with three digits."""
    return _scaled(bytes, ("B", "kB", "MB", "GB", "TB"), 1000)


def arithmetic(flops: float) -> str:
    """A number of floating-point operations with three digits."""
    return _scaled(flops, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"), 1000)


def moment(step: Step | None) -> str:
    """When a step runs, in words."""
    if step is None:
        return "before the call"
    return f"in {'backward' if step.is_backward else 'forward'} ({step.executor}: {step.name})"


def speed(profile: Profile) -> str:
    """The call's time beside eager's."""
    ratio = profile.eager_seconds / profile.seconds
    return f"eager {duration(profile.eager_seconds)}, {ratio:.2f} times as fast"


def shares_of_executors(profile: Profile) -> str:
    """Who has the timeline's time."""
    total = profile.timeline_seconds
    return ", ".join(
        f"{name} {seconds / total:.0%}" for name, seconds in profile.executors.items() if seconds / total >= 0.005
    )


def peaks(profile: Profile) -> str:
    """The machine's measured rates."""
    machine = profile.machine
    rates = ", ".join(f"{arithmetic(rate)}/s in {dtype}" for dtype, rate in machine.flops_per_second.items())
    threads = f"{machine.threads} thread{'s' * (machine.threads > 1)}"
    device = f"the CPU, with {threads}" if profile.memory.device == "cpu" else "the GPU"
    return f"{size(machine.bytes_per_second)}/s and {rates}, measured on {device}"


def bytes_by_kind(profile: Profile) -> dict[str, int]:
    """What the memory is for at its peak, the largest first."""
    kinds: collections.Counter[str] = collections.Counter()
    for holder in profile.memory.holders:
        kinds[holder.kind] += holder.bytes
    return dict(kinds.most_common())


def _times(cost: Cost, total: float) -> tuple[str, ...]:
    halves = (duration(each) if each else "" for each in (cost.forward_seconds, cost.backward_seconds))
    return duration(cost.seconds), f"{cost.seconds / total:.0%}", *halves


def _of_peak(cost: Cost) -> str:
    return f"{cost.share_of_peak:.0%}" if cost.least_seconds else ""


def lines(profile: Profile) -> Table:
    """The time of each source line."""
    total = profile.timeline_seconds
    costs = profile.lines
    rows: list[tuple[Cell, ...]] = [
        (
            *_times(c, total),
            duration(c.eager_seconds) if c.eager_seconds else "",
            _of_peak(c),
            c.location,
            c.module,
        )
        for c in costs
    ]
    columns = ("time", "share", "forward", "backward", "eager", "of peak", "line", "module")
    return Table("Source lines", columns, 6, rows, [cost.seconds / total for cost in costs])


def modules(profile: Profile) -> Table:
    """The time of each module, without its children."""
    total = profile.timeline_seconds
    costs = profile.modules
    rows: list[tuple[Cell, ...]] = [(*_times(cost, total), _of_peak(cost), cost.name) for cost in costs]
    columns = ("time", "share", "forward", "backward", "of peak", "module")
    return Table("Modules", columns, 5, rows, [cost.seconds / total for cost in costs])


def kernels(profile: Profile) -> Table:
    """The time, the bytes and the arithmetic of each kernel and library call."""
    costs = profile.kernels
    rows: list[tuple[Cell, ...]] = [
        (
            *(duration(cost.seconds), str(cost.calls), size(cost.bytes) if cost.bytes else ""),
            *(arithmetic(cost.flops) if cost.flops else "", _of_peak(cost)),
            *("backward" if cost.backward_seconds else "forward", cost.name, cost.location),
        )
        for cost in costs
    ]
    columns = ("time", "calls", "moved", "arithmetic", "of peak", "pass", "kernel", "line")
    total = profile.timeline_seconds
    return Table("Kernels and library calls", columns, 5, rows, [cost.seconds / total for cost in costs])


def holders(profile: Profile) -> Table:
    """Who holds memory at its peak."""
    found = profile.memory.holders
    rows: list[tuple[Cell, ...]] = [
        (size(each.bytes), str(each.count), each.kind, each.largest, each.location, each.module) for each in found
    ]
    columns = ("size", "tensors", "held as", "largest", "made by", "module")
    return Table("Memory at its peak", columns, 2, rows, [each.bytes / profile.memory.peak for each in found])


def uncompiled(profile: Profile) -> Table:
    """The functions that ran as Python."""
    found = profile.uncompiled
    rows: list[tuple[Cell, ...]] = [(duration(f.seconds), f.function, f.reason, f.location) for f in found]
    weights = [each.seconds / profile.timeline_seconds for each in found]
    return Table("Ran as Python", ("time", "function", "because", "line"), 1, rows, weights)


def compiling(profile: Profile) -> Table:
    """What each stage of compiling has cost."""
    total = sum(profile.compiling.values())
    rows: list[tuple[Cell, ...]] = [(duration(seconds), stage) for stage, seconds in profile.compiling.items()]
    return Table("Compiling", ("time", "stage"), 1, rows, [seconds / total for seconds in profile.compiling.values()])


def text(profile: Profile) -> str:
    """The first rows of each table, as plain text."""
    memory = profile.memory
    at = memory.peak_step and memory.peak_step.location
    texts = [
        f"{profile.name}: {duration(profile.seconds)} ({speed(profile)})",
        f"Time: {shares_of_executors(profile)}",
        f"Memory: {size(memory.peak)} at the peak (eager {size(memory.eager_peak)}), {moment(memory.peak_step)}"
        + (f" at {at.place}" if at else ""),
        f"Machine: {peaks(profile)}",
    ]
    if profile.compiling:
        stages = ", ".join(f"{stage} {duration(seconds)}" for stage, seconds in list(profile.compiling.items())[:3])
        texts.append(f"Compiling: {duration(sum(profile.compiling.values()))} ({stages})")
    for table in (lines(profile), kernels(profile), holders(profile), uncompiled(profile)):
        if table.rows:
            more = f" (the first {_FEW_ROWS} of {len(table.rows)})" if len(table.rows) > _FEW_ROWS else ""
            texts += ["", table.title + more, *_aligned(table)]
    return "\n".join("".join(each if each.isprintable() else " " for each in line) for line in texts)


def _aligned(table: Table) -> list[str]:
    rows = [[c.place if isinstance(c, SourceLocation) else c or "" for c in row] for row in table.rows[:_FEW_ROWS]]
    columns = [(at, column) for at, column in enumerate(zip(table.columns, *rows)) if any(column[1:])]
    padded = [
        [(cell.rjust if at < table.figures else cell.ljust)(max(map(len, column))) for cell in column]
        for at, column in columns
    ]
    texts = ["  " + "  ".join(cells) for cells in zip(*padded)]
    for position, row in enumerate(table.rows[:_FEW_ROWS], 1):
        source = next((cell.text for cell in row if isinstance(cell, SourceLocation)), "")
        room = _WIDTH - len(texts[position]) - 2
        if source and room > 20:
            texts[position] += "  " + (source if len(source) <= room else f"{source[: room - 3]}...")
    return [text.rstrip() for text in texts]
