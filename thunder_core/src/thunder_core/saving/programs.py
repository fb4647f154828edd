"""A lowered program as bytes.

It has three sections, each loaded only when it is needed: the prologue, to see whether the program holds for a call;
the other functions, to run it; and the traces, to look at it. The first two are bytecode, so loading compiles nothing.
"""

from __future__ import annotations

import functools
import hashlib
import pickle
import sys
import threading
import types
import zlib
from collections.abc import Callable
from typing import Any

import attrs
import torch

from thunder_core import store
from thunder_core.errors import CannotLoad, CannotSave
from thunder_core.fingerprints import digest_of_package
from thunder_core.options import CompileData
from thunder_core.pipeline.compilation import Compilation
from thunder_core.pipeline.executable import Executable
from thunder_core.pipeline.frontends import Program
from thunder_core.pipeline.lowering import Lowered
from thunder_core.plugins import registry
from thunder_core.saving.pickling import Reader, Writer

_MAGIC = b"thunder program\n"
_FASTEST = 1  # of zlib's levels


def environment_key(data: CompileData) -> str:
    """The digest of all that a program depends on and its guards do not check. It raises if that cannot be told."""
    compilation = Compilation(data)
    transforms = [member for members in compilation.transforms.values() for member in members]
    members: list[Any] = [*compilation.executors, *transforms]
    for member in members:
        if not registry().has_contributed(member):
            raise CannotSave(f"{member.name} is not part of an installed plugin, so a change to it would go unseen")
    for name, plugin in registry().manager.list_name_plugin():
        if not isinstance(plugin, types.ModuleType):
            raise CannotSave(f"the plugin {name} is no module, so a change to it would go unseen")
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    parts = {
        "python": sys.version,
        "torch": [torch.__version__, torch.version.git_version],
        "packages": {name: digest_of_package(name) for name in registry().packages()},
        "options": {name: _plain(name, value) for name, value in data.compile_options.items() if name != "executors"},
        "may skip compiling": data.may_skip_compiling,
        "executors and transforms": [[member.name, member.cache_key()] for member in members],
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
    }
    return store.key_of(parts)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_plain(name, item) for item in value]
    if value is not None and not isinstance(value, (str, int, float)):
        raise CannotSave(f"the option {name} is no plain data, so a change to it would go unseen")
    return value


def dump(program: Program, executable: Executable, writer: Writer, key: str, knowledge: Any) -> bytes:
    """Save a program with its `environment_key` and what its tracer has learnt.

    It raises `CannotSave` if another process could not load it.
    """
    if program.unsaveable_because is not None:
        raise CannotSave(program.unsaveable_because)
    lowered = executable.lowered
    sections = [
        writer.write(executable.prologue),
        writer.write((executable.printed_computation, executable.epilogue, executable.takes_a_journal, knowledge)),
        writer.write((program, lowered, dict(lowered.compilation.declines))),
    ]
    compressed = [zlib.compress(section, _FASTEST) for section in sections]
    contents = pickle.dumps((writer.references, compressed))
    return _MAGIC + key.encode() + hashlib.sha256(contents).digest() + contents


@attrs.frozen
class Loaded:
    """A saved program that is ready to run, with what the tracer that made it had learnt."""

    executable: Executable
    get_program: Callable[[], Program]
    knowledge: Any


class SavedProgram:
    """What `dump` gave, for a function with these settings. Each step may raise `CannotLoad`."""

    def __init__(self, saved: bytes, data: CompileData, key: str) -> None:
        if not saved.startswith(_MAGIC):
            raise CannotLoad("it is no program that Thunder has saved")
        if not saved.startswith(_MAGIC + key.encode()):
            raise CannotLoad("it was saved under other options, plugins or versions")
        start = len(_MAGIC) + len(key) + hashlib.sha256().digest_size
        if not saved[:start].endswith(hashlib.sha256(saved[start:]).digest()):
            raise CannotLoad("it is damaged")
        references, self._sections = pickle.loads(saved[start:])
        self._data = data
        self._reader: Reader | None = Reader(data.fn, references)
        self._lock = threading.Lock()
        self._traces: tuple[Program, Lowered] | None = None
        self.prologue: Callable[..., Any] = self._read(None)

    def load(self) -> Loaded:
        """Load the rest of what runs. Call it once, under the modes of a call that the prologue accepts."""
        assert self._reader is not None
        compilation = Compilation(self._data)
        self._reader.resolve_all()
        computation, epilogue, takes_a_journal, knowledge = self._read(compilation)
        traces = functools.partial(self._load_traces, compilation)
        executable = Executable(self.prologue, computation, epilogue, takes_a_journal, lambda: traces()[1])
        return Loaded(executable, lambda: traces()[0], knowledge)

    def _load_traces(self, compilation: Compilation) -> tuple[Program, Lowered]:
        with self._lock:
            if self._traces is None:
                program, lowered, declines = self._read(compilation)
                compilation.declines.update(declines)
                self._traces = program, lowered
                self._reader = None
        return self._traces

    def _read(self, compilation: Compilation | None) -> Any:
        assert self._reader is not None
        return self._reader.read(zlib.decompress(self._sections.pop(0)), compilation)
