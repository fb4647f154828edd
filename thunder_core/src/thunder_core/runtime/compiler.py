"""The driver: finds a call's entry in the cache, or compiles one."""

from __future__ import annotations

import contextvars
import functools
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import attrs
import torch

from thunder_core.errors import TOO_DEEP, CannotCompile, CheckFailed, FallbackError, FallbackWarning
from thunder_core.ir.journal import Journal
from thunder_core.ir.watching import current_watcher, is_watched, watchers
from thunder_core.locks import ForkSafeLock
from thunder_core.options import CACHE_OPTIONS, FALLBACK_OPTIONS, CompileData, compiling
from thunder_core.pipeline.compilation import Compilation
from thunder_core.pipeline.executable import Executable
from thunder_core.pipeline.frontends import Fallback, Frontend, Program
from thunder_core.pipeline.lowering import lower
from thunder_core.plugins import registry
from thunder_core.private import (
    IS_PROFILING,
    ends_a_recomputation,
    hidden_from_dynamo,
    open_to_export,
    profiler_state,
    top_saved_tensor_hooks,
)
from thunder_core.runtime.budget import Budget
from thunder_core.runtime.collector import collecting_rarely
from thunder_core.runtime.disk_cache import DiskCache
from thunder_core.runtime.entries import Entry, inputs_for, raise_unless_a_miss
from thunder_core.runtime.progress import progress
from thunder_core.runtime.signals import comes_from_a_signal
from thunder_core.runtime.stats import CompileStats

__all__ = ["MAX_ENTRIES", "Compiler"]

logger = logging.getLogger("thunder")

_is_replaying = contextvars.ContextVar("thunder_is_replaying", default=False)
"""Whether Python is running a call again. The jitted functions that it calls must then run as Python too."""

MAX_ENTRIES = 32
"""How many entries one function's cache holds."""

MAX_COMPILATIONS_IN_A_CALL = 4
_PATH_AFTER_A_WRITE = "its data took another path after it had written to a large tensor"
_TOO_VARIED = "few of its calls are alike, so that for now compiling it again would not pay"


@attrs.frozen
class _Stopped:
    """A computation has met data for another path, after it did what `journal` records."""

    journal: Journal | None


class Compiler:
    """Runs the calls of one jitted function: it finds an entry for each, or loads or compiles one."""

    def __init__(self, data: CompileData, frontend: Frontend) -> None:
        self.data = data
        self.stats = CompileStats()
        self.tracer = frontend.tracer(data.fn, data)
        data.fn = frontend.uncompiled(data.fn, data)
        self.entries: tuple[Entry, ...] = ()  # replaced whole, never changed, so that a hit needs no lock
        self._oldest_first: tuple[Entry, ...] = ()
        self._set_aside: tuple[Entry, ...] = ()  # until one more has been compiled
        self._budget = Budget() if data.may_skip_compiling else None
        self._lock = ForkSafeLock()
        self.disk = DiskCache(self.name, data, self.tracer)

    def function(self) -> Callable[..., Any]:
        """The jitted function itself."""
        stats = self.stats

        @hidden_from_dynamo
        def jitted(*args: Any, **kwargs: Any) -> Any:
            if watchers or profiler_state[IS_PROFILING]:  # `is_watched`, inlined
                return self._watched_call(args, kwargs)
            entries = self.entries
            if len(self._oldest_first) > 1 and top_saved_tensor_hooks(True) is not None:
                entries = self._in_order_of_trial()
            for entry in entries:
                prologue = entry.prologue
                try:
                    inputs = prologue(args, kwargs)
                except Exception as error:
                    raise_unless_a_miss(error)
                    continue
                if inputs is None:
                    continue
                computation = entry.computation
                if computation is None:
                    return self._hit(entry, inputs, entries, args, kwargs)
                # What follows is `_run` without a journal, inlined: most calls take it, and a Python call costs 5%.
                try:
                    result = computation(*inputs[0])
                except CheckFailed:
                    continue
                except Exception as error:
                    failure = error
                else:
                    stats.cache_hits += 1
                    if stats.last_entry is not entry:
                        self._promote(entry)
                    return result if entry.epilogue is None else entry.epilogue(result, *inputs[1])
                stats.cache_hits += 1
                return self._recover(entry, failure, None, args, kwargs)
            return self._search(set(entries), None, args, kwargs)

        return open_to_export(jitted, self.data.fn)

    def _watched_call(self, args: Any, kwargs: Any) -> Any:
        """A call while a profiler is on."""
        watcher = current_watcher()
        if watcher is None:
            return self._call(args, kwargs)
        if watcher.bypasses():
            return self.data.fn(*args, **kwargs)
        return watcher.run_function(self, functools.partial(self._call, args, kwargs))

    def _call(self, args: Any, kwargs: Any) -> Any:
        """What the jitted function does, with nothing inlined."""
        entries = self._in_order_of_trial()
        for entry in entries:
            if (inputs := inputs_for(entry.prologue, args, kwargs)) is not None:
                return self._hit(entry, inputs, entries, args, kwargs)
        return self._search(set(entries), None, args, kwargs)

    def _hit(self, entry: Entry, inputs: Any, entries: tuple[Entry, ...], args: Any, kwargs: Any) -> Any:
        """Run the first of `entries` whose prologue has accepted the call."""
        if (fallback := entry.fallback) is not None:
            self.stats.cache_hits += 1
            self.stats.last_entry = entry
            return fallback.run(*args, **kwargs)
        outcome = self._run(entry, inputs, None, args, kwargs, is_hit=True)
        if type(outcome) is not _Stopped:
            return outcome
        return self._search(set(entries[: entries.index(entry) + 1]), outcome.journal, args, kwargs)

    def _run(self, entry: Entry, inputs: Any, journal: Journal | None, args: Any, kwargs: Any, is_hit: bool) -> Any:
        """The call's result from one executable, or else `_Stopped`."""
        executable = entry.executable
        assert executable is not None
        keywords = {}
        if executable.takes_a_journal:
            journal = keywords["journal"] = self.tracer.new_journal() if journal is None else journal
            journal.start(inputs[0])
        computation = executable.watched_computation() if is_watched() else executable.computation
        try:
            result = computation(*inputs[0], **keywords)
        except CheckFailed:
            return _Stopped(journal)
        except Exception as error:
            failure = error  # handled outside this block, so that it does not become the context of eager's own
        else:
            self.stats.cache_hits += is_hit
            if not is_hit or self.stats.last_entry is not entry:
                self._promote(entry)
            return result if executable.epilogue is None else executable.epilogue(result, *inputs[1])
        self.stats.cache_hits += is_hit
        return self._recover(entry, failure, journal, args, kwargs)

    def _in_order_of_trial(self) -> tuple[Entry, ...]:
        """The entries in the order in which to try them.

        A checkpoint makes the call twice, and needs the same tensors saved whatever was called in between. So under
        one, the order does not follow use.
        """
        return self.entries if top_saved_tensor_hooks(True) is None else self._oldest_first

    def _promote(self, entry: Entry) -> None:
        """Make an entry the first that the next call tries."""
        self.stats.last_entry = entry
        if self._lock.held.acquire(blocking=False):
            # A fallback stays behind compiled entries: it holds under fewer guards, and would hide them.
            if entry.executable is not None and entry in self.entries:
                self.entries = (entry, *(other for other in self.entries if other is not entry))
            self._lock.held.release()

    def _search(self, tried: set[Entry], journal: Journal | None, args: Any, kwargs: Any) -> Any:
        """Go on with the entries that have not been tried, and then compile one."""
        if _is_replaying.get() or torch.compiler.is_exporting():  # an export is to record the original
            return self.data.fn(*args, **kwargs)
        if journal is not None and journal.has_writes:
            return self._finish_in_python(tried, journal, args, kwargs)
        if tried.issuperset(self.entries) and not self._can_afford(args, kwargs):
            return self._without_compiling(journal, args, kwargs)
        compilations = 0
        while compilations < MAX_COMPILATIONS_IN_A_CALL:
            entry, is_miss = self._next_entry(tried, journal, args, kwargs)
            is_new = is_miss and not entry.was_loaded
            tried.add(entry)
            compilations += is_new
            fallback = entry.fallback
            inputs: Any = inputs_for(entry.prologue, args, kwargs) if fallback is None or not is_new else ()
            if inputs is None:
                if is_new:  # tracing itself has changed what it read, as a lazy import does
                    self._discard(entry)
                continue
            if fallback is not None:
                self.stats.cache_hits += not is_new
                self.stats.last_entry = entry
                result = self._as_python(journal, args, kwargs) if journal else fallback.run(*args, **kwargs)
                if is_new and fallback.unless_it_raises:
                    self._keep(entry)
                return result
            if is_new:
                self.disk.keep(entry)
            outcome = self._run(entry, inputs, journal, args, kwargs, is_hit=not is_miss)
            if type(outcome) is not _Stopped:
                return outcome
            journal = outcome.journal
            if journal is not None and journal.has_writes:
                return self._finish_in_python(tried, journal, args, kwargs)
            if is_new and not journal:  # with one, another thread has drawn first, and tracing now sees the numbers
                break
        self._report(Fallback(self.name, "it took another path than it had while traced", None, self.data.fn))
        return self._as_python(journal, args, kwargs)

    def _finish_in_python(self, tried: set[Entry], journal: Journal, args: Any, kwargs: Any) -> Any:
        """End a call as Python, because it has written and then met a check that failed.

        The next call may well take the same path, so it tries other entries first, or is compiled afresh.
        """
        self.stats.cache_misses += 1
        self._report(Fallback(self.name, _PATH_AFTER_A_WRITE, None, self.data.fn))
        with self._lock.held:
            has_others = not tried.issuperset(self.entries)
            self.entries = tuple(sorted(self.entries, key=tried.__contains__))
            if not has_others and not self._set_aside and len(self._oldest_first) < MAX_ENTRIES // 4:
                self._set_aside = self.entries
                self.entries = ()
        return self._as_python(journal, args, kwargs)

    def _can_afford(self, args: Any, kwargs: Any) -> bool:
        if self._budget is None or top_saved_tensor_hooks(True) is not None:  # a checkpoint must go one way twice
            return True
        stats = self.stats
        hit_rate = stats.cache_hits / max(stats.calls, 1)
        return self._budget.allows(len(self._oldest_first), stats.compile_seconds, hit_rate, args, kwargs)

    def _without_compiling(self, journal: Journal | None, args: Any, kwargs: Any) -> Any:
        assert self._budget is not None
        self.stats.cache_misses += 1
        self._report(Fallback(self.name, _TOO_VARIED, None, self.data.fn))
        started = time.perf_counter()
        try:
            return self._as_python(journal, args, kwargs)
        finally:
            self._budget.debt -= time.perf_counter() - started

    def _next_entry(self, tried: set[Entry], journal: Journal | None, args: Any, kwargs: Any) -> tuple[Entry, bool]:
        """An entry to try, and whether it has been loaded or compiled for this call."""
        entry = next((entry for entry in self._in_order_of_trial() if entry not in tried), None)
        if entry is not None:
            return entry, False
        with self._lock.held:
            entry = next((entry for entry in self._in_order_of_trial() if entry not in tried), None)
            if entry is not None:  # another thread has compiled in the meantime
                return entry, False
            self.stats.cache_misses += 1
            # In a context of its own, so that no interrupt can leave the caller tracing.
            context = contextvars.copy_context()
            with collecting_rarely():
                entry = context.run(self._load, args, kwargs) or context.run(self._compile, journal, args, kwargs)
            self.stats.last_entry = entry
            return entry, True

    def _discard(self, entry: Entry) -> None:
        with self._lock.held:
            self.entries = tuple(other for other in self.entries if other is not entry)
            self._oldest_first = tuple(other for other in self._oldest_first if other is not entry)
            self.stats.cache_misses -= 1

    def _as_python(self, journal: Journal | None, args: Any, kwargs: Any) -> Any:
        """Run a call uncompiled, without repeating what the journal records."""
        if not journal:
            return self.data.fn(*args, **kwargs)
        journal.start(())
        token = _is_replaying.set(True)
        try:
            return self.tracer.replay(self.data.fn, journal, args, kwargs)
        finally:
            _is_replaying.reset(token)

    @property
    def name(self) -> str:
        return getattr(self.data.fn, "__qualname__", type(self.data.fn).__name__)

    def _load(self, args: Any, kwargs: Any) -> Entry | None:
        started = time.perf_counter()
        entry = self.disk.find(args, kwargs)
        seconds = time.perf_counter() - started
        self.stats.compile_seconds += seconds
        if entry is None:
            return None
        self.stats.loading_seconds += seconds
        self.stats.loads += 1
        self._keep(entry)
        return entry

    def _compile(self, journal: Journal | None, args: Any, kwargs: Any) -> Entry:
        started = time.perf_counter()
        with compiling(self.data), progress(self.name):
            tracer = self.tracer
            program = tracer.acquire(args, kwargs) if journal is None else tracer.acquire_again(journal, args, kwargs)
            self.stats.tracing_seconds += time.perf_counter() - started
            entry = self._entry(program)
        seconds = time.perf_counter() - started
        self.stats.compile_seconds += seconds
        if self._budget is not None:
            self._budget.charge(program, seconds)
        fallback = entry.fallback
        if fallback is None or not fallback.unless_it_raises:
            self._keep(entry)
        return entry

    def _keep(self, entry: Entry) -> None:
        """Put a new entry into the cache, and note why the others did not serve."""
        fallback = entry.fallback
        if fallback is not None:
            self._report(fallback)
        with self._lock.held:
            if self.entries and not entry.was_loaded:
                reason = self.tracer.why_miss(self.entries[0].program, entry.program)
                self.stats.recompilations.append(reason or "a check on data or on symbolic sizes had another outcome")
                logger.info("Compiled %s again: %s", self.name, self.stats.recompilations[-1])
            if self.data.cache_option is not CACHE_OPTIONS.NO_CACHING:
                kept = (*self.entries, *self._set_aside)[: MAX_ENTRIES - 1]
                self._set_aside = ()
                if fallback is not None and fallback.replaces is not None:
                    kept = tuple(other for other in kept if not fallback.replaces(other.program))
                self.entries = (*kept, entry) if entry.executable is None else (entry, *kept)
                self._oldest_first = (*self._oldest_first, entry)

    def _entry(self, program: Program) -> Entry:
        if program.fallback is None:
            try:
                compilation = Compilation(self.data)
                with compilation.timed("checking and printing"):
                    return Entry.of_executable(Executable.of(lower(program, compilation)), lambda: program)
            except CannotCompile as refusal:
                program = self.tracer.give_up(program, refusal.reason, refusal.location)
            except RecursionError:
                program = self.tracer.give_up(program, TOO_DEEP, None)
        return Entry.of_fallback(program)

    def _report(self, fallback: Fallback) -> None:
        if self.data.fallback is FALLBACK_OPTIONS.ERROR:
            start = "Or" if fallback.remedy else "Move that out of the jitted function, or"
            raise FallbackError(f'{fallback}\n{start} pass fallback="eager" to compile the rest around it.')
        if all(str(fallback) != str(known) for known in self.stats.fallbacks):
            self.stats.fallbacks.append(fallback)
            logger.info("%s", fallback)
            if self.data.fallback is FALLBACK_OPTIONS.WARN:
                warnings.warn(str(fallback), FallbackWarning, stacklevel=6)

    def _recover(self, entry: Entry, error: Exception, journal: Journal | None, args: Any, kwargs: Any) -> Any:
        """Run a call again as Python after its computation raised.

        Only Python knows which effects precede an exception, and who catches it.
        """
        if ends_a_recomputation(error) or comes_from_a_signal(error):
            raise error
        assert entry.executable is not None
        repeatable, location = entry.executable.failure(error, journal)
        if not repeatable:
            if location is not None:
                error.add_note(f"  {location}")
            raise error
        result = self._as_python(journal, args, kwargs)
        culprit = entry.executable.culprit(error)
        who = "its computation" if culprit is None else registry().describe(culprit)
        fallback = Fallback(self.name, f"{who} raised {error!r}", location, self.data.fn)
        is_known = culprit is not None and any(known.reason.startswith(who) for known in self.stats.fallbacks)
        try:
            if not is_known:
                self._report(fallback)
        except FallbackError as refusal:
            raise refusal from error
        if culprit is not None and not is_known and self.data.fallback is FALLBACK_OPTIONS.EAGER:
            warnings.warn(str(fallback), FallbackWarning, stacklevel=4)  # a plugin's fault is never passed over
        return result
