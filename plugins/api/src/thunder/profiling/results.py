"""What a profile has found, as data."""

from __future__ import annotations

import collections
import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path

import attrs

from thunder_core import SourceLocation

UNCOMPILED = "uncompiled"
"""The executor of a step that no compiled program has run."""

GLUE = "glue"
"""The executor of a step that checks guards, makes views, frees tensors or attaches autograd's nodes."""

_NUMBERED = re.compile(r"(?<![^.\[])\d+(?![^.\]])")


@attrs.frozen
class Step:
    """A span of the timeline: a library call, a loop or a matmul of a fusion, or what runs between calls."""

    executor: str
    name: str
    is_backward: bool
    start: float
    seconds: float
    sources: tuple[tuple[SourceLocation, float], ...] = ()  # each with its share of the step, the largest first
    bytes: int = 0
    flops: int = 0
    least_seconds: float = 0.0  # that its bytes or its arithmetic would take at the machine's peak
    is_resumed: bool = False  # whether its call has begun earlier, and has made other calls since

    @property
    def location(self) -> SourceLocation | None:
        """The line with the largest share."""
        return self.sources[0][0] if self.sources else None


@attrs.define
class Cost:
    """The sum of the steps of one source line, one module or one kernel."""

    name: str
    location: SourceLocation | None
    forward_seconds: float = 0.0
    backward_seconds: float = 0.0
    eager_seconds: float | None = None  # known for source lines only
    calls: int = 0
    bytes: float = 0.0
    flops: float = 0.0
    least_seconds: float = 0.0
    modules: dict[str, float] = attrs.Factory(dict)  # the seconds in each

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds

    @property
    def share_of_peak(self) -> float:
        """Its rate of bytes or of arithmetic over the machine's, whichever is higher for each step."""
        return self.least_seconds / self.seconds if self.seconds else 0.0

    @property
    def module(self) -> str:
        """The innermost module that contains all of it."""
        levels = zip(*(path.split(".") for path in self.modules))
        return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


@attrs.frozen
class Holder:
    """Tensors that are alive at the peak of memory, for one reason and from one line."""

    kind: str
    location: SourceLocation | None
    module: str
    bytes: int
    count: int
    largest: str  # its name and its type, as far as they are known


@attrs.frozen
class Memory:
    """The live bytes on one device during a call."""

    device: str
    peak: int
    eager_peak: int
    before: int  # in the tensors that the call uses and does not make
    peak_step: Step | None
    holders: tuple[Holder, ...]  # the largest first
    curve: tuple[tuple[float, dict[str, int]], ...]  # from each time to the next, the highest level, by kind


@attrs.frozen
class Uncompiled:
    """A function that ran as Python. Its time leaves out the compiled functions that it called."""

    function: str
    reason: str
    location: SourceLocation | None
    seconds: float


@attrs.frozen
class Machine:
    """The rates that the device has been measured to reach."""

    threads: int
    bytes_per_second: float
    flops_per_second: dict[str, float]  # for each dtype that the call multiplies matrices in


def without_numbers(module: str) -> str:
    """A module's path as it is for each of the repeated layers."""
    return _NUMBERED.sub("*", module)


@attrs.frozen(repr=False, slots=False)
class Profile:
    """Where one call's time and memory go. Print it, or `save` it as a page."""

    name: str
    seconds: float  # with no clock inside the call
    eager_seconds: float
    steps: tuple[Step, ...]
    memory: Memory
    uncompiled: tuple[Uncompiled, ...]
    compiling: dict[str, float]  # the seconds of each stage, over all the functions that the call has run
    machine: Machine
    eager_lines: Mapping[tuple[str, int], float]  # eager's seconds, by file and line

    @property
    def timeline_seconds(self) -> float:
        """The sum of the steps."""
        return self.steps[-1].start + self.steps[-1].seconds

    @property
    def lines(self) -> list[Cost]:
        """The cost of each source line, the slowest first."""
        costs = _summed(self.steps, lambda step, where: (where.place, where.filename))
        for cost in costs:
            assert cost.location is not None
            cost.eager_seconds = self.eager_lines.get((cost.location.filename, cost.location.lineno))
        return costs

    @property
    def modules(self) -> list[Cost]:
        """The cost of each module without its children, the slowest first. Repeated layers are summed."""
        return _summed(self.steps, lambda step, where: (without_numbers(where.module) or self.name, None))

    @property
    def kernels(self) -> list[Cost]:
        """The cost of each library call and each part of a fusion, the slowest first. Repeated layers are summed."""
        whole = [attrs.evolve(step, sources=((step.location, 1.0),)) for step in self.steps if step.location]
        return _summed(whole, lambda step, where: (f"{step.executor} {step.name}", (where, step.is_backward)))

    @property
    def executors(self) -> dict[str, float]:
        """The seconds of each executor, with those of `UNCOMPILED` and `GLUE`, the slowest first."""
        totals: dict[str, float] = collections.defaultdict(float)
        for step in self.steps:
            totals[step.executor] += step.seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def __str__(self) -> str:
        from thunder.profiling.tables import text

        return text(self)

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained page: the timeline and the memory curve, which link to the source."""
        from thunder.profiling.page import page

        Path(path).write_text(page(self), encoding="utf-8", errors="backslashreplace")
        return Path(path)


def _summed(steps: Iterable[Step], key: Callable[[Step, SourceLocation], tuple[str, Hashable]]) -> list[Cost]:
    """Sum the steps' shares by a key, which starts with a name."""
    costs: dict[Hashable, Cost] = {}
    for step in steps:
        counted = set()
        for where, share in step.sources:
            found = key(step, where)
            cost = costs.get(found) or costs.setdefault(found, Cost(found[0], where))
            if where.is_backward:
                cost.backward_seconds += share * step.seconds
            else:
                cost.forward_seconds += share * step.seconds
            cost.calls += found not in counted and not step.is_resumed
            counted.add(found)
            cost.bytes += share * step.bytes
            cost.flops += share * step.flops
            cost.least_seconds += share * step.least_seconds
            module = without_numbers(where.module)
            cost.modules[module] = cost.modules.get(module, 0.0) + share * step.seconds
    return sorted(costs.values(), key=lambda cost: -cost.seconds)
