"""The programs of one jitted function that are kept on disk, so that a new process need not trace them again."""

from __future__ import annotations

import atexit
import functools
import hashlib
import logging
import weakref
from collections.abc import Iterator
from typing import Any

from thunder_core import store
from thunder_core.config import saves_programs
from thunder_core.errors import CannotLoad, CannotSave
from thunder_core.fingerprints import fingerprint
from thunder_core.options import CACHE_OPTIONS, CompileData
from thunder_core.pipeline.frontends import Tracer
from thunder_core.runtime.collector import collecting_rarely
from thunder_core.runtime.entries import Entry, inputs_for
from thunder_core.runtime.signals import comes_from_a_signal
from thunder_core.saving.pickling import Writer
from thunder_core.saving.programs import SavedProgram, dump, environment_key
from thunder_core.saving.references import Path

logger = logging.getLogger("thunder")

FEWEST_LINES = 40  # a shorter program is traced about as fast as it is saved
MAX_PROGRAMS = 64  # that one function looks at

_PART = 16  # characters of a file's name for the function, and as many for its environment


class DiskCache:
    """Finds and writes the saved programs of one function.

    Whatever goes wrong here is only a miss. The logger `thunder` says why, at `INFO`.
    """

    def __init__(self, name: str, data: CompileData, tracer: Tracer) -> None:
        self._tracer = tracer
        self._name = name
        self._data = data
        self._is_on = saves_programs() and data.cache_option not in (CACHE_OPTIONS.NO_CACHING, CACHE_OPTIONS.SAME_INPUT)
        # Each with its environment's key, which may have changed by the time that it is written.
        self._unwritten: weakref.WeakKeyDictionary[Entry, str] = weakref.WeakKeyDictionary()
        self._seen: set[str] = set()
        self._paths: dict[int, Path] = {}  # to the objects that its saved programs refer to
        self._candidates: list[tuple[SavedProgram, str]] = []  # each with the environment that it is for

    @functools.cached_property
    def _function_key(self) -> str:
        return store.key_of(self._name, fingerprint(self._data.fn))[:_PART]

    def add(self, saved: bytes) -> None:
        """Offer a program from elsewhere. It raises `CannotLoad` if that is stale."""
        key = environment_key(self._data)
        self._candidates.insert(0, (SavedProgram(saved, self._data, key), key))

    def find(self, args: Any, kwargs: Any) -> Entry | None:
        """Load a program whose guards accept the call. None is given twice."""
        for candidate in self._candidates_now():
            if inputs_for(candidate[0].prologue, args, kwargs) is not None:
                self._candidates.remove(candidate)
                with _Attempt(f"Not loading a saved program of {self._name}"):
                    loaded = candidate[0].load()
                    self._tracer.learn(loaded.knowledge)
                    return Entry.of_executable(loaded.executable, loaded.get_program, was_loaded=True)
        return None

    def _candidates_now(self) -> Iterator[tuple[SavedProgram, str]]:
        names = store.keys(store.PROGRAMS, self._function_key) if self._is_on else []
        names = [name for name in names if name not in self._seen]
        key = None
        if names or self._candidates:
            with _Attempt(f"Not looking for saved programs of {self._name}"):
                key = environment_key(self._data)
        if key is None:
            return
        yield from (candidate for candidate in list(self._candidates) if candidate[1] == key)
        # The newest come first. They tend to have more symbolic sizes, and so to serve more calls.
        for name in [name for name in names if name[_PART:].startswith(key[:_PART])][:MAX_PROGRAMS]:
            self._seen.add(name)
            candidate = None
            with _Attempt(f"Not loading a saved program of {self._name}"):
                candidate = SavedProgram(store.read(store.PROGRAMS, name) or b"", self._data, key), key
            if candidate is not None:
                self._candidates.append(candidate)
                yield candidate

    def dump(self, entry: Entry) -> bytes:
        """An entry's program as bytes. It raises `CannotSave` if another process could not load it."""
        return self._dump(entry, environment_key(self._data))

    def _dump(self, entry: Entry, key: str) -> bytes:
        if entry.executable is None:
            raise CannotSave("it runs as Python")
        if entry.was_loaded:
            raise CannotSave("it was loaded from a saved program")
        if self._data.failed_executors:
            raise CannotSave("an executor has failed, and may not in another process")
        writer = Writer(self._data.fn, entry.executable.lowered.compiled_traces, self._paths)
        return dump(entry.program, entry.executable, writer, key, self._tracer.knowledge())

    def keep(self, entry: Entry) -> None:
        """Write a new entry to disk. One with backward passes waits until those are compiled, or until the exit."""
        lowered = entry.lowered
        if not self._is_on or lowered is None or len(lowered.computation[0].bound_symbols) < FEWEST_LINES:
            return
        # Kernels that other functions share hold the compilation, and must not keep this function alive.
        write_if_ready = functools.partial(_write_if_ready, weakref.ref(self), weakref.ref(entry))
        with _Attempt(f"Not saving a program of {self._name}"):
            self._unwritten[entry] = environment_key(self._data)
        _with_unwritten.add(self)
        lowered.compilation.on_growth = write_if_ready
        write_if_ready()

    def _write(self, entry: Entry) -> None:
        key = self._unwritten.pop(entry, None)
        with _Attempt(f"Not saving a program of {self._name}"), collecting_rarely():
            if not store.is_writable(store.PROGRAMS):
                raise CannotSave("the cache's folder cannot be written")
            if key != environment_key(self._data):
                raise CannotSave("its plugins have been changed since it was compiled")
            saved = self._dump(entry, key)
            name = self._function_key + key[:_PART] + hashlib.sha256(saved).hexdigest()[:32]
            self._seen.add(name)
            store.write(store.PROGRAMS, name, saved)


def _write_if_ready(weak_cache: weakref.ref[DiskCache], weak_entry: weakref.ref[Entry]) -> None:
    cache = weak_cache()
    entry = weak_entry()
    if cache is not None and entry is not None and entry.lowered is not None and entry in cache._unwritten:
        deferred = entry.lowered.deferred
        if deferred is None or deferred.are_compiled():
            cache._write(entry)


_with_unwritten: weakref.WeakSet[DiskCache] = weakref.WeakSet()


@atexit.register
def _write_the_rest() -> None:
    for cache in list(_with_unwritten):
        for entry in list(cache._unwritten):
            cache._write(entry)


class _Attempt:
    """Logs an exception and goes on. A saved program meets the user's live objects, so anything may be raised."""

    def __init__(self, outcome: str) -> None:
        self._outcome = outcome

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if not isinstance(error, Exception) or comes_from_a_signal(error):
            return False
        is_expected = isinstance(error, (CannotLoad, CannotSave))
        logger.info("%s: %s", self._outcome, error, exc_info=not is_expected)
        return True
