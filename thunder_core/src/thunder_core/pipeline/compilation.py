"""The context in which one program is compiled: its options, its executors and its transforms."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import attrs
import torch

from thunder_core.config import verifies_traces
from thunder_core.executors.base import Executor
from thunder_core.fusion.partition import Region
from thunder_core.ir.builder import tracectx
from thunder_core.ir.trace import Trace
from thunder_core.ir.watching import is_watched, watched
from thunder_core.options import CompileData, compiling
from thunder_core.pipeline import verifier
from thunder_core.pipeline.assumptions import apply_size_equalities
from thunder_core.pipeline.claiming import Declines, transform_for_execution
from thunder_core.pipeline.transforms import Transform, own_transforms, schedule
from thunder_core.plugins import registry

__all__ = ["AUTOCAST_DEVICE_TYPES", "compilation_of"]

logger = logging.getLogger("thunder")

AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
"""The types of device whose autocast state a program depends on."""

_AFTER_CLAIMING = ("finishing", "late")

Result = TypeVar("Result")


class Compilation:
    """Takes traces through the stages. A transform that has a parameter `compilation` is given this.

    It outlives the first call, because some code is compiled only when it is needed: see `resume`.
    """

    def __init__(self, data: CompileData) -> None:
        self.data = data.without_function()  # a kernel that other functions share must not keep this one alive
        self.executors = data.executors_list
        installed = [(member.stage, member) for member in registry().all("thunder_transforms")]
        self.transforms = schedule([*installed, *own_transforms(data)])
        # The guards give every call of the program the modes of the call that it is compiled for.
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast_device_types = tuple(filter(torch.is_autocast_enabled, AUTOCAST_DEVICE_TYPES))
        self.declines: Declines = collections.defaultdict(dict)
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.on_growth: Callable[[], None] = lambda: None  # to call when one of the `DeferredTraces` is compiled
        self._verifies = verifies_traces()

    def run_stage(self, stage: str, trace: Trace) -> list[Trace]:
        """The traces that a stage's transforms make. One that returns its argument adds none."""
        members = [member for member in self.transforms[stage] if member.applies_to(trace, stage)]
        if members and stage not in _AFTER_CLAIMING:
            trace = apply_size_equalities(trace)
        traces: list[Trace] = []
        for member in members:
            with self.running(member, trace):
                result = member.apply(trace, self)
            if result is not trace:
                trace = self.accept(result, trace, member)
                self.verify(stage, trace)
                traces.append(trace)
        return traces

    @contextlib.contextmanager
    def running(self, member: Transform, trace: Trace) -> Iterator[None]:
        """Time a transform, let it call symbols, and have the verifier see that it leaves its trace alone."""
        snapshot = verifier.snapshot_of(trace) if self._verifies else []
        with self.timed(member.name), trace.recording():
            yield
        if self._verifies:
            verifier.check_unchanged(trace, snapshot, member.name)

    def accept(self, result: object, source: Trace | None, member: Transform) -> Trace:
        """Check a transform's new trace, and put the transform's name on it."""
        if not isinstance(result, Trace):
            raise TypeError(f"The transform {member.name} returned {result!r} instead of a trace")
        if source is None or result.provenance == source.provenance:
            result.provenance = member.name
        result.lint()
        logger.debug("%s", result)
        return result

    def verify(self, stage: str, trace: Trace) -> None:
        if self._verifies:
            verifier.check(stage, trace)

    def claim(self, trace: Trace, executors: Sequence[Executor] | None = None) -> Trace:
        """The trace with an executor for every line."""
        executors = self.executors if executors is None else executors
        with self.timed("transform_for_execution"):
            claimed = transform_for_execution(apply_size_equalities(trace), executors, self)
        self.verify("claiming", claimed)
        return claimed

    def finish(self, trace: Trace, complete: Callable[[Trace], Trace] = lambda claimed: claimed) -> list[Trace]:
        """The stages that follow autodiff, for a forward or a backward trace. `complete` may add to the claimed one."""
        traces = [trace, *self.run_stage("passes", trace)]
        traces.append(complete(self.claim(traces[-1])))
        for stage in _AFTER_CLAIMING:
            traces += self.run_stage(stage, traces[-1])
        return traces[1:]

    def resume(self, reason: str, work: Callable[[], Result]) -> Result:
        """Do more compiling while the program runs. This is the only way back into the compiler.

        `work` sees the program's options, and nothing of whatever its caller may be tracing.
        """

        def run() -> Result:
            with self.timed(reason), compiling(self.data), tracectx(None):
                return work()

        logger.debug("Compiling at run time: %s", reason)
        return contextvars.copy_context().run(run)

    def recompile(self, reason: str, region: Region, executors: Sequence[Executor]) -> Callable[..., Any]:
        """A region as other executors run it, for a call that its own fusion turns out not to suit."""

        def work() -> Callable[..., Any]:
            claimed = self.claim(attrs.evolve(region.as_trace(), annotations=(region,)), executors)
            trace = [claimed, *self.run_stage("finishing", claimed)][-1]
            function = trace.python_callable()
            return lambda *args: (watched(function, trace) if is_watched() else function)(*args)

        return self.resume(reason, work)

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Add a block's time to `seconds`, less that of the timed blocks inside it."""
        started = time.perf_counter() - sum(self.seconds.values())
        yield
        self.seconds[name] += time.perf_counter() - sum(self.seconds.values()) - started


def compilation_of(region: Region) -> Compilation:
    """The compilation that found a region. For a region that was made by hand, one with the default options."""
    return region.compilation or Compilation(CompileData(None))
