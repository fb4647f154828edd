"""From a frontend's program to finished traces: every stage, in order."""

from __future__ import annotations

import collections
import contextlib
import logging
import time
from collections.abc import Iterator
from contextvars import ContextVar

import attrs

from thunder_core.executors.ranking import warn_if_nothing_fuses
from thunder_core.ir.context import tracectx
from thunder_core.ir.symbol import tensors_among
from thunder_core.ir.trace import Trace
from thunder_core.options import CompileData, compiling
from thunder_core.pipeline.assumptions import apply_size_equalities, with_assumptions_checked
from thunder_core.pipeline.claiming import Declines, transform_for_execution
from thunder_core.pipeline.frontends import Program
from thunder_core.pipeline.transforms import FunctionTransform, Transform, schedule
from thunder_core.plugins import registry

__all__ = [
    "current_pipeline", "own_transforms",
]  # fmt: skip

logger = logging.getLogger("thunder")

_STAGE_OF_OPTION = {
    "early_transforms": "early",
    "additional_transforms": "additional",
    "transforms": None,  # each at the stage that it names
    "post_optimization_transforms": "late",
}


def own_transforms(data: CompileData) -> Iterator[tuple[str, Transform]]:
    """The transforms that were passed to `jit`, with their stages."""
    for option, stage in _STAGE_OF_OPTION.items():
        for member in data.compile_options.get(option, ()):
            if not isinstance(member, Transform):
                if not callable(member):
                    raise TypeError(f"{option} takes transforms and functions, not {member!r}")
                member = FunctionTransform(member, stage or "additional")
            yield stage or member.stage, member


@attrs.define
class Stages:
    """Every stage of a program's traces. The last of each list is what runs."""

    prologue: list[Trace]
    computation: list[Trace]
    epilogue: list[Trace]


class Pipeline:
    """Compiles one program. It outlives the first call, because backward passes are compiled when they are needed."""

    def __init__(self, data: CompileData) -> None:
        self.data = data
        self.executors = data.executors_list
        installed = [(member.stage, member) for member in registry().all("thunder_transforms")]
        self.stages = schedule([*installed, *own_transforms(data)])
        self.declines: Declines = collections.defaultdict(dict)
        self.seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with compiling(self.data):
                yield
        finally:
            _current.reset(token)

    def compile(self, program: Program) -> Stages:
        assert program.computation is not None
        stages = Stages([program.prologue], [program.computation], [program.epilogue] if program.epilogue else [])
        if "executors" not in self.data.compile_options:
            for device_type in {arg.device.type for arg in tensors_among(program.computation.args)}:
                warn_if_nothing_fuses(device_type)
        with self._running():
            for member in self.stages["early"]:
                self._run_early(member, stages)
            traces = stages.computation
            for stage in ("functionalize", "additional", "autodiff"):
                traces += self.run_stage(stage, traces[-1])
            traces += self.finish(traces[-1], check_assumptions=True)
        return stages

    def finish(self, trace: Trace, check_assumptions: bool = False) -> list[Trace]:
        """The stages that follow autodiff, for a forward or a backward trace."""
        with self._running():
            traces = [trace, *self.run_stage("passes", trace)]
            started = time.perf_counter()
            claimed = transform_for_execution(self._settled(traces[-1]), self.executors, self.declines)
            self.seconds["transform_for_execution"] += time.perf_counter() - started
            traces.append(with_assumptions_checked(claimed) if check_assumptions else claimed)
            traces += self.run_stage("finishing", traces[-1])
            traces += self.run_stage("late", traces[-1])
        return traces[1:]

    def run_stage(self, stage: str, trace: Trace) -> list[Trace]:
        """The traces that a stage's transforms make. One that returns its argument adds none."""
        traces: list[Trace] = []
        if self.stages[stage] and stage not in ("finishing", "late"):
            trace = self._settled(trace)
        for member in self.stages[stage]:
            started = time.perf_counter()
            with trace.recording():
                result = member.transform_trace(trace, executors_list=self.executors)
            self.seconds[member.name] += time.perf_counter() - started
            if result is not trace:
                trace = _signed(result, trace, member)
                traces.append(trace)
        return traces

    def _settled(self, trace: Trace) -> Trace:
        with tracectx(trace):
            return apply_size_equalities(trace)

    def _run_early(self, member: Transform, stages: Stages) -> None:
        histories = stages.prologue, stages.computation, stages.epilogue
        prologue = stages.prologue[-1]
        computation = stages.computation[-1]
        epilogue = stages.epilogue[-1] if stages.epilogue else None
        with computation.recording():
            results = member.transform_traces(prologue, computation, epilogue, executors_list=self.executors)
        for history, old, new in zip(histories, (prologue, computation, epilogue), results, strict=True):
            if new is not old:
                history.append(_signed(new, old, member))


_current: ContextVar[Pipeline] = ContextVar("thunder_pipeline")


def current_pipeline() -> Pipeline:
    """For a transform that makes further traces, and has to take them through a stage."""
    return _current.get()


def _signed(result: object, source: Trace | None, member: Transform) -> Trace:
    if not isinstance(result, Trace):
        raise TypeError(f"The transform {member.name} returned {result!r} instead of a trace")
    if source is None or result.provenance == source.provenance:
        result.provenance = member.name
    result.lint()
    logger.debug("%s", result)
    return result
