"""`thunder.explain`: who runs each line, what fell back, and why a function was compiled again."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from thunder import inspection
from thunder_core import BoundSymbol, SourceLocation, Tag, Trace
from thunder_core.executors.ranking import installed_executors, why_off
from thunder_core.runtime.compiler import Compiler
from thunder_torch_ops.gaps import gap_of

_MOST_REASONS = 3  # of one executor for one fusion


@attrs.frozen
class Operation:
    """One call in a finished trace. A fusion has several `operators`, and its generated `code`."""

    executor: str
    name: str
    operators: tuple[str, ...]
    location: SourceLocation | None
    declined: dict[str, str]  # the higher executors that turned it down, and why; also why it is not "decomposed"
    is_opaque: bool
    code: str | None = attrs.field(repr=False)


@attrs.frozen(repr=False)
class Explanation:
    """What `explain` found about a jitted function's last call, and about all its compilations."""

    name: str
    hits: int
    misses: int
    compile_seconds: float
    executors: tuple[str, ...]
    absent: dict[str, str]  # the installed executors that the program does not use, and why
    forward: tuple[Operation, ...]
    backward: tuple[Operation, ...]
    fallbacks: tuple[str, ...]
    recompilations: tuple[str, ...]
    traces: tuple[Trace, ...]
    backward_stages: tuple[tuple[Trace, ...], ...]  # of each autograd node
    parts: dict[str, Explanation] = attrs.Factory(dict)  # those that a module's methods have called, by path

    @property
    def backward_traces(self) -> tuple[Trace, ...]:
        """Every stage of every backward pass."""
        return tuple(stage for stages in self.backward_stages for stage in stages)

    def summary(self) -> list[str]:
        """The first lines of the report: the counts of calls, and the executors."""
        counts = f"{self.hits + self.misses} calls, {self.misses} compiled in {self.compile_seconds:.2f} s"
        lines = [f"{self.name}: {counts}", f"Executors: {', '.join(self.executors)}"]
        return lines + [f"  not {name}: {reason}" for name, reason in self.absent.items()]

    def __str__(self) -> str:
        lines = self.summary()
        for title, problems in (("Runs as Python", self.fallbacks), ("Compiled again", self.recompilations)):
            if problems:
                lines += ["", f"{title}:", *("  " + text.replace("\n", "\n  ") for text in problems)]
        for title, operations in (("Forward", self.forward), ("Backward", self.backward)):
            if operations:
                lines += ["", *_listing(title, operations)]
        for path, part in self.parts.items():
            is_above = bool(part.traces) and part.traces[-1] in self.traces  # the module itself has not been called
            report = ["as above"] if is_above else str(part).splitlines()
            lines += ["", f"Called by a method, {path}:", *(f"  {line}".rstrip() for line in report)]
        return "\n".join(lines)

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained page: source beside trace, each stage's diff, and the dataflow graph."""
        from thunder.report import page

        Path(path).write_text(page(self), encoding="utf-8", errors="backslashreplace")
        return Path(path)


def _listing(title: str, operations: tuple[Operation, ...]) -> list[str]:
    """The report's lines for one direction. Equal rows, as from a model's repeated layers, are listed once."""
    totals = collections.Counter(operation.executor for operation in operations)
    rows: collections.Counter[tuple[str, ...]] = collections.Counter()
    for operation in operations:
        if operation.code is not None:
            name = f"fusion ({', '.join(dict.fromkeys(operation.operators))})"
        elif operation.is_opaque:
            name = f"{operation.name} (opaque)"
        else:
            name = operation.name
        place = operation.location.place if operation.location else ""
        reasons = (f"{'':12}not {executor}: {reason}" for executor, reason in operation.declined.items())
        rows[f"  {operation.executor:<8}  {name}  {place}".rstrip(), *reasons] += 1
    lines = [f"{title}: " + ", ".join(f"{count} by {executor}" for executor, count in totals.most_common())]
    for (first, *reasons), count in rows.items():  # type: ignore[assignment]
        lines.append(f"{first}  x{count}" if count > 1 else first)
        lines += reasons
    return lines


def _declined(line: BoundSymbol, declines: Mapping[str, dict[str, str]]) -> dict[str, str]:
    """Each executor's reasons for turning down a line, or any of the lines that a fusion has taken."""

    def of(line: BoundSymbol) -> dict[str, str]:
        return declines.get(line.flat_proxy_outs[0].name, {}) if line.flat_proxy_outs else {}

    def within(line: BoundSymbol) -> Iterator[BoundSymbol]:
        yield line
        for part in line.subsymbols:
            yield from within(part)

    if not line.sym.is_fusion:
        return of(line)
    reasons: dict[str, dict[str, str]] = collections.defaultdict(dict)  # each with the first line that it is for
    for taken in line.subsymbols:
        where = f"{taken.sym.name} at {taken.location.place}" if taken.location else taken.sym.name
        for name, reason in (item for part in within(taken) for item in of(part).items()):
            reasons[name].setdefault(reason, where)
    return {name: _first_few([f"{why} ({where})" for why, where in found.items()]) for name, found in reasons.items()}


def _first_few(reasons: list[str]) -> str:
    more = len(reasons) - _MOST_REASONS
    return "; ".join(reasons[:_MOST_REASONS] + [f"and {more} more"] * (more > 0))


def _operations(trace: Trace, declines: Mapping[str, dict[str, str]]) -> tuple[Operation, ...]:
    def describe(line: BoundSymbol) -> Operation:
        assert line.sym.executor is not None
        declined = _declined(line, declines)
        gap = gap_of(line)
        declined = declined if gap is None else {"decomposed": gap.reason, **declined}
        return Operation(
            line.sym.executor.name,
            line.sym.name,
            tuple(part.sym.name for part in line.subsymbols if not (line.sym.is_fusion and part.is_view)),
            line.location,
            {name: reason for name, reason in declined.items() if name != line.sym.executor.name},
            Tag.OPAQUE in line.tags,
            str(getattr(line.sym.python_impl, "source", "")) if line.sym.is_fusion else None,
        )

    return tuple(describe(line) for line in trace.body if line.sym.executor is not None)


def explain(fn: Any) -> Explanation:
    """Say who runs each line of a jitted function, what runs as Python, and why it was compiled again.

    Print the result, or `save` it as a page.
    """
    whole = _explain(inspection.compiler(fn, called=True))
    callees = fn._thunder_parts.compiled() if hasattr(fn, "_thunder_parts") else {}
    parts = {path: _explain(inspection.compiler(callee)) for path, callee in callees.items()}
    return attrs.evolve(
        whole,
        parts=parts,
        fallbacks=tuple(dict.fromkeys(text for each in (whole, *parts.values()) for text in each.fallbacks)),
    )


def _explain(compiler: Compiler) -> Explanation:
    stats = compiler.stats
    data = compiler.data
    lowered = stats.last_lowered
    traces = tuple(stats.last_traces or ())
    backward = [] if lowered is None else lowered.backward
    used = data.executors_list if lowered is None else lowered.compilation.executors
    declines = {} if lowered is None else lowered.compilation.declines
    absent = {
        name: why_off(executor, data.config) or "not among the executors given to jit"
        for name, executor in installed_executors().items()
        if executor not in used
    }
    return Explanation(
        compiler.name,
        stats.cache_hits,
        stats.cache_misses,
        stats.compile_seconds,
        tuple(executor.name for executor in used),
        absent,
        tuple(operation for trace in traces[-1:] for operation in _operations(trace, declines)),
        tuple(operation for stages in backward for operation in _operations(stages[-1], declines)),
        tuple(map(str, stats.fallbacks)),
        tuple(stats.recompilations),
        traces,
        tuple(map(tuple, backward)),
    )
