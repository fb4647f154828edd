"""Runs a call as often as a profile needs: eagerly, compiled, with clocks, and with the allocator watched."""

from __future__ import annotations

import collections
import contextlib
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from thunder.profiling import memory
from thunder.profiling.eager import Eager, LineTimer
from thunder.profiling.machine import seconds_of
from thunder.profiling.recording import Known, Recorder
from thunder.profiling.results import Memory, Profile
from thunder.profiling.state import Snapshot
from thunder.profiling.timeline import Spans, Timeline, timeline_of
from thunder_core import is_tracing
from thunder_core.ir.watching import Watcher, is_watched, watching
from thunder_core.pytree import tree_leaves, tree_map
from thunder_core.runtime.compiler import Compiler
from thunder_core.runtime.jit import jit

_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 15
_SECONDS_FOR_ROUNDS = 1.0
_MOST_WARM_UPS = 6
_STAGES = {"transform_for_execution": "claiming and building kernels", "backward": "deriving backward"}


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Measure where the time and the memory of `fn(*args, **kwargs)` go, forward and backward, beside eager.

    `fn` is jitted unless it is already, or calls something that is. It is called many times, and then its tensors,
    their gradients, its optimizers and the random generators are put back as they were.
    """
    if not callable(fn):
        raise TypeError(f"profile takes a function or a module, not {type(fn).__name__}")
    if is_tracing() or is_watched():
        raise RuntimeError("thunder.profile cannot run inside a jitted function or under another profiler")
    runs = _Runs(fn, *tree_map(_without_history, (args, kwargs)))
    try:
        return runs.profile()
    finally:
        runs.snapshot.restore(is_last=True)


def _without_history(value: Any) -> Any:
    """A backward pass is to stop at the arguments, and leave the graph that made them alone."""
    return value.detach().requires_grad_() if isinstance(value, torch.Tensor) and value.grad_fn is not None else value


def _has_other_ranks() -> bool:
    """Whether the call may communicate. Every rank must then make it equally often, however long it takes there."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class _Runs:
    """The runs of one profile."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._original = self._compiled = fn
        self._args = args
        self._kwargs = kwargs
        self._known = Known()
        self.snapshot = Snapshot((args, kwargs))

    def profile(self) -> Profile:
        eager = Eager()
        with watching(eager), self.snapshot.noting():
            self._step(self._original)
        if not eager.has_met_one:
            self._compiled = jit(self._original)
        self._warm_up()
        eager_times: list[float] = []
        times: list[float] = []
        recordings: list[Spans] = []
        deadline = time.perf_counter() + (0 if _has_other_ranks() else _SECONDS_FOR_ROUNDS)
        # In turns, so that a noisy machine slows them alike.
        while len(times) < _FEWEST_ROUNDS or (len(times) < _MOST_ROUNDS and time.perf_counter() < deadline):
            eager_times.append(self._run(self._original, eager))
            times.append(self._run(self._compiled))
            recordings.append(self._record())
        devices = [tensor.device for tensor, _ in self.snapshot.tensors.values() if tensor.is_cuda]
        device = devices[0] if devices else torch.device("cpu")
        with torch.autocast(device.type, enabled=False):
            timeline = timeline_of(recordings, device)
        return Profile(
            getattr(self._original, "__qualname__", type(self._original).__name__),
            statistics.median(times),
            statistics.median(eager_times),
            timeline.steps,
            self._memory(timeline, device),
            timeline.uncompiled,
            _compile_times(self._known.compilers),
            timeline.machine,
            self._eager_lines(),
        )

    def _step(self, fn: Callable[..., Any]) -> None:
        """Make the call, and then a backward pass if it has made none and gives something that requires grad."""
        result = fn(*self._args, **self._kwargs)
        if self.snapshot.has_run_backward:
            return
        loss = result.get("loss") if isinstance(result, Mapping) else None
        results = tree_leaves(loss if loss is not None else dict(result) if isinstance(result, Mapping) else result)
        roots = [root for root in results if isinstance(root, torch.Tensor) and root.grad_fn is not None]
        del result, results
        if roots:
            torch.autograd.backward(roots, [root.detach() if root.ndim else torch.ones_like(root) for root in roots])
            self.snapshot.has_run_backward = False

    def _run(self, fn: Callable[..., Any], watcher: Watcher | None = None) -> float:
        self.snapshot.restore()
        with contextlib.nullcontext() if watcher is None else watching(watcher):
            return seconds_of(lambda: self._step(fn))

    def _record(self) -> Spans:
        self.snapshot.restore()
        return self._recorded(Recorder(self._known)).spans

    def _recorded(self, recorder: Recorder) -> Recorder:
        with watching(recorder):
            recorder.run(self._step, (self._compiled,), {})
        return recorder

    def _warm_up(self) -> None:
        """Run until nothing more is compiled: programs, their backward passes, and the kernels with clocks."""
        self._run(self._compiled)
        for _ in range(_MOST_WARM_UPS):
            before = self._progress()
            self._record()
            if self._progress() == before and not _has_other_ranks():
                return

    def _progress(self) -> tuple[int, ...]:
        known = self._known
        return len(known.sites), len(known.flops), sum(compiler.stats.cache_misses for compiler in known.compilers)

    def _eager_lines(self) -> dict[tuple[str, int], float]:
        timers = [LineTimer() for _ in range(_FEWEST_ROUNDS)]
        for timer in timers:
            self.snapshot.restore()
            with watching(Eager()), timer:
                self._step(self._original)
        return {line: statistics.median(timer.seconds[line] for timer in timers) for line in list(timers[0].seconds)}

    def _memory(self, timeline: Timeline, device: torch.device) -> Memory:
        self.snapshot.restore()
        with watching(Eager()):
            eager = memory.peak_of(memory.allocations(lambda: self._step(self._original), device))
        self.snapshot.restore()
        recorder = memory.MemoryRecorder(self._known)
        with contextlib.ExitStack() as stack:
            for executor in {each for compiler in self._known.compilers for each in compiler.data.executors_list}:
                stack.enter_context(executor.without_pools())
            spans = memory.allocations(lambda: self._recorded(recorder), device)
        before = memory.blocks_before(self.snapshot, device)
        eager += sum(block.bytes for block in before)
        return memory.memory_of(recorder, spans, before, eager, timeline, device)


def _compile_times(compilers: Iterable[Compiler]) -> dict[str, float]:
    """The seconds of each stage, the slowest first."""
    totals: dict[str, float] = collections.defaultdict(float)
    for compiler in compilers:
        totals["tracing"] += compiler.stats.tracing_seconds
        totals["loading from disk"] += compiler.stats.loading_seconds
        for lowered in filter(None, (entry.lowered for entry in compiler.entries)):
            for stage, seconds in lowered.compilation.seconds.items():
                totals[_STAGES.get(stage, stage)] += seconds
    return {stage: seconds for stage, seconds in sorted(totals.items(), key=lambda item: -item[1]) if seconds}
