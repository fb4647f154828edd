"""Offers a trace's lines to each executor in turn."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from thunder_core.errors import FallbackError, FallbackWarning, SourceLocation
from thunder_core.executors.base import Decline, Executor, Fusion, FusionExecutor
from thunder_core.fusion.partition import Region, partition
from thunder_core.ir.statements import STATEMENTS
from thunder_core.ir.symbol import BoundSymbol, Symbol, Tag, proxies_in
from thunder_core.ir.trace import Trace, prune

if TYPE_CHECKING:
    from thunder_core.pipeline.compilation import Compilation
from thunder_core.options import FALLBACK_OPTIONS, FUSION_OPTIONS, CompileData, get_compile_data

__all__ = [
    "can_fuse", "fuser_for", "report_failure", "transform_for_execution",
]  # fmt: skip

Declines = dict[str, dict[str, str]]
"""For the name of a line's first result, the executors that turned it down and their reasons."""


def is_claimed(line: BoundSymbol) -> bool:
    """Whether a line needs no further executor."""
    return line.sym.executor is not None or line.sym in STATEMENTS


def can_fuse(executor: FusionExecutor, line: BoundSymbol) -> bool | Decline:
    """Whether a fusion executor can take every primitive of a line."""
    if is_claimed(line) or Tag.RESTORES_ALIASING in line.marks or Tag.JOURNALED in line.tags:
        return False
    for leaf in line.leaves():
        verdict = False if is_claimed(leaf) else executor.can_fuse(leaf)
        if not verdict:
            return verdict if isinstance(verdict, Decline) else Decline(f"it cannot fuse {leaf.sym.name}")
    return True


def fuser_for(line: BoundSymbol) -> FusionExecutor | None:
    """The first fusion executor that can take a line, of those that the function being compiled has."""
    data = get_compile_data()
    fusers = (executor for executor in (data.executors_list if data else ()) if isinstance(executor, FusionExecutor))
    return next((fuser for fuser in fusers if can_fuse(fuser, line)), None)


def transform_for_execution(
    trace: Trace, executors: Sequence[Executor], compilation: Compilation | None = None
) -> Trace:
    """A trace in which an executor runs every line."""
    claims = _Claims(trace, compilation, {} if compilation is None else compilation.declines)
    lines = trace.body
    with trace.recording():
        for executor in executors:
            if isinstance(executor, FusionExecutor):
                lines = lines if trace.is_imperative else claims.fuse(executor, lines)
            else:
                lines = [new for line in lines for new in claims.offer(executor, line) or [line]]
        # What an execution transform recorded may be for an executor that has had its turn.
        lines = [new for line in lines for new in claims.finish(line, executors)]
    if not trace.is_imperative:
        lines = prune(lines, trace.output, keep=lambda line: line.has_effect)
    return trace.with_body(lines, provenance="transform_for_execution")


@attrs.define
class _Claims:
    trace: Trace
    compilation: Compilation | None
    declines: Declines

    @property
    def data(self) -> CompileData:
        return CompileData(None) if self.compilation is None else self.compilation.data

    def note(self, executor: Executor, line: BoundSymbol, verdict: Any) -> None:
        if isinstance(verdict, Decline) and line.flat_proxy_outs:
            self.declines.setdefault(line.flat_proxy_outs[0].name, {})[executor.name] = verdict.reason

    def offer(self, executor: Executor, line: BoundSymbol) -> list[BoundSymbol] | None:
        """What `line` becomes if an operator executor takes it or any part of it."""
        if is_claimed(line):
            return None
        implementation = executor.implementation(line)
        if implementation is not None and (implementation.op or implementation.execution_transform):
            verdict = implementation.accepts(line)
            self.note(executor, line, verdict)
            if verdict and implementation.execution_transform is not None:
                return self.trace.rewrite(line, implementation.execution_transform)
            if verdict and implementation.op is not None:
                return [_run_as(line, implementation.op)]
        parts = [self.offer(executor, part) for part in line.subsymbols]
        if not any(part is not None for part in parts):
            return None
        return [new for old, part in zip(line.subsymbols, parts) for new in ([old] if part is None else part)]

    def finish(self, line: BoundSymbol, executors: Sequence[Executor]) -> list[BoundSymbol]:
        if is_claimed(line):
            return [line]
        offers = (self.offer(ex, line) for ex in executors if not isinstance(ex, FusionExecutor))
        lines = next((offer for offer in offers if offer is not None), list(line.subsymbols))
        if not lines:
            where = f"\n  {line.location}" if line.location else ""
            names = ", ".join(executor.name for executor in executors)
            raise NotImplementedError(f"None of the executors {names} can run {line.sym.id}{where}")
        return [new for part in lines for new in self.finish(part, executors)]

    def fuse(self, executor: FusionExecutor, lines: list[BoundSymbol]) -> list[BoundSymbol]:
        def fusible(line: BoundSymbol) -> bool:
            verdict = can_fuse(executor, line)
            self.note(executor, line, verdict)
            return bool(verdict)

        consecutive = self.data.fusion_type is FUSION_OPTIONS.CONSECUTIVE
        owned = proxies_in([arg for arg in self.trace.args if isinstance(arg, list)])  # the trace empties a list
        parts = partition(lines, self.trace.output, fusible, consecutive=consecutive, owned=owned)
        started: dict[int, tuple[Region, Callable[[], Any]]] = {}
        for position, part in enumerate(parts):
            if isinstance(part, Region):
                name = f"{executor.name}_fusion_{len(started)}"
                region = attrs.evolve(part, name=name, assumptions=self.trace.assumptions, compilation=self.compilation)
                if finish := self.start(executor, region):
                    started[position] = region, finish
        result: list[BoundSymbol] = []
        defined: set[str] = set()
        for position, part in enumerate(parts):
            new: Sequence[BoundSymbol] = [part] if isinstance(part, BoundSymbol) else part.lines
            if position in started:
                region, finish = started[position]
                if (compiled := self.attempt(executor, region, finish)) is not None:
                    new = [_fusion_line(executor, region, compiled)]
            for line in new:  # a declined region gives back its copies of views, which may be defined already
                if not line.flat_proxy_outs or line.flat_proxy_outs[0].name not in defined:
                    defined.update(out.name for out in line.flat_proxy_outs)
                    result.append(line)
        return result

    def start(self, executor: FusionExecutor, region: Region) -> Callable[[], Any] | None:
        """Begin to compile a region, and return what finishes that, unless the executor declines."""

        def begin() -> Any:
            if region.is_shape_only and not executor.fuses_shape_only():
                return Decline("its region only moves elements")
            return executor.start_region(region) if executor.has_fuel() else Decline("it is out of fuel")

        finish = self.attempt(executor, region, begin) if region.primitives else None
        if finish is not None:
            executor.get_fuel()
        return finish

    def attempt(self, executor: FusionExecutor, region: Region, step: Callable[[], Any]) -> Any:
        """The result of a step of compiling a region, or `None` if it declines or fails."""
        try:
            result = step()
        except Exception as error:
            report_failure(self.data, executor, error, region.lines[-1].location)
            result = Decline(f"it failed with {type(error).__name__}: {error}")
        if not isinstance(result, Decline):
            return result
        for line in region.lines:
            self.note(executor, line, result)
        return None


def _fusion_line(executor: FusionExecutor, region: Region, compiled: Callable[..., Any]) -> BoundSymbol:
    fusion = Fusion(region, executor.spec_of(compiled))
    symbol = Symbol(region.name, _fusion_meta, is_fusion=True, fusion=fusion, executor=executor, python_impl=compiled)
    location = next((line.location for line in region.lines if not line.is_view), None)
    return BoundSymbol(symbol, region.inputs, {}, region.outputs, region.lines, location)


def report_failure(data: CompileData, executor: Executor, error: Exception, location: SourceLocation | None) -> None:
    """Report that an executor has failed: warn once for each jitted function, or raise under `fallback="error"`."""
    message = f"The executor {executor.name} failed to compile a region ({type(error).__name__}: {error})"
    message += f"\n  {location}" if location else ""
    if data.fallback is FALLBACK_OPTIONS.ERROR:
        raise FallbackError(f'{message}\nPass fallback="eager" to hand it to the next executor.') from error
    if executor.name not in data.failed_executors:
        data.failed_executors.add(executor.name)
        warnings.warn(f"{message}\nThe next executor takes it.", FallbackWarning, stacklevel=3)


def _fusion_meta(*inputs: Any) -> Any:
    raise TypeError("A fusion is compiled for one place in one trace, and cannot be called on other proxies")


def _run_as(line: BoundSymbol, op: Symbol) -> BoundSymbol:
    """The line as a call of an executor's operator. The original stays beneath it, and lends it its effects."""
    return BoundSymbol(op, line.args, line.kwargs, line.output, (line,), line.location, line.marks)
