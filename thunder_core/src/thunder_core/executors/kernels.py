"""Executors that compile in three steps: lower a region to a spec, build its kernels to bytes, and load those.

The core runs the builds in one pool of threads, while it lowers the next regions, and keeps their bytes on disk.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import attrs

from thunder_core import store
from thunder_core.executors.base import Decline, FusionExecutor
from thunder_core.fusion.partition import Region

MAX_THREADS = 16  # builders hold the GIL for part of their work, so more would only wait


@attrs.frozen
class KernelSpec:
    """The source of one kernel, with all else that its bytes depend on, as data that JSON can hold."""

    source: str
    options: Mapping[str, Any] = attrs.Factory(dict)


@attrs.frozen(eq=False)
class FusionSpec:
    """A lowered region: its kernels, and what `load` needs to launch them, as data that JSON can hold."""

    kernels: tuple[KernelSpec, ...]
    launch: Mapping[str, Any] = attrs.Factory(dict)


class KernelExecutor(FusionExecutor):
    """A fusion executor whose kernels the core builds in parallel and caches. Override `lower`, `build` and `load`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._started: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._loaded: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._specs: weakref.WeakKeyDictionary[Any, FusionSpec] = weakref.WeakKeyDictionary()

    def region_key(self, region: Region) -> Hashable:
        """Regions with equal keys, such as the layers of a model, share one fusion. By default none do."""
        return object()

    def lower(self, region: Region) -> FusionSpec | Decline:
        """Write the region's code."""
        raise NotImplementedError

    def build(self, kernel: KernelSpec) -> bytes:
        """Compile one kernel. It runs on another thread, and not at all if the disk has the result."""
        raise NotImplementedError

    def load(self, spec: FusionSpec, binaries: Sequence[bytes], region: Region) -> Callable[..., Any]:
        """A function from the region's inputs to a tuple of its outputs. There is a binary for each kernel."""
        raise NotImplementedError

    def start_region(self, region: Region) -> Callable[[], Callable[..., Any]] | Decline:
        key = self.region_key(region)
        if (loaded := self._loaded.get(key)) is not None:
            return lambda: loaded
        if (started := self._started.get(key)) is not None:
            return started
        spec = self.lower(region)
        if isinstance(spec, Decline):
            return spec
        builds = self.start_builds(spec.kernels)

        @functools.cache
        def finish() -> Callable[..., Any]:
            fusion = self._loaded[key] = self._load(spec, builds, region)
            return fusion

        self._started[key] = finish
        return finish

    def compile_region(self, region: Region) -> Callable[..., Any] | Decline:
        finish = self.start_region(region)
        return finish if isinstance(finish, Decline) else finish()

    def compile_spec(self, spec: FusionSpec, region: Region) -> Callable[..., Any]:
        """Build and load at once, as for a variant that a call turns out to need."""
        return self._load(spec, self.start_builds(spec.kernels), region)

    def restore(self, region: Region, spec: FusionSpec | None) -> Callable[..., Any] | Decline:
        return self.compile_region(region) if spec is None else self.compile_spec(spec, region)

    def spec_of(self, compiled: Callable[..., Any]) -> FusionSpec | None:
        return self._specs.get(compiled)

    def _load(self, spec: FusionSpec, builds: Sequence[Future[bytes]], region: Region) -> Callable[..., Any]:
        compiled = self.load(spec, [build.result() for build in builds], region)
        self._specs[compiled] = spec
        return compiled

    def start_builds(self, kernels: Sequence[KernelSpec]) -> list[Future[bytes]]:
        """Each kernel's bytes: from the disk, from an equal build that is under way, or from a new one."""
        return [_pool.start(self, kernel) for kernel in kernels]


class _Pool:
    """Builds kernels in parallel. It has threads only while it has work, so that the process can still fork safely."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._threads: ThreadPoolExecutor | None = None
        self._running: dict[str, Future[bytes]] = {}

    def start(self, executor: KernelExecutor, kernel: KernelSpec) -> Future[bytes]:
        key = store.key_of(executor.name, str(executor.version), kernel.source, dict(kernel.options))
        if (running := self._running.get(key)) is not None:
            return running
        finished: Future[bytes] = Future()
        if (binary := store.read(executor.name, key)) is not None:
            finished.set_result(binary)
            return finished
        try:
            with self._lock:
                if key not in self._running:
                    self._threads = self._threads or ThreadPoolExecutor(_thread_count(), "thunder-build")
                    self._running[key] = self._threads.submit(self._build, executor, kernel, key)
                return self._running[key]
        except RuntimeError:  # no thread can start, as after the main thread has ended
            finished.set_result(self._build(executor, kernel, key))
            return finished

    def _build(self, executor: KernelExecutor, kernel: KernelSpec, key: str) -> bytes:
        try:
            binary = executor.build(kernel)
            store.write(executor.name, key, binary)
            return binary
        finally:
            with self._lock:
                self._running.pop(key, None)
                if not self._running and self._threads is not None:
                    self._threads.shutdown(wait=False)
                    self._threads = None


def _thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MAX_THREADS)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # the child has none of the threads
