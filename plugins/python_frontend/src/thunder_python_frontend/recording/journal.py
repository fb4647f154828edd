"""The journal of a call, kept in terms of ATen's operators: those are what every way of running a call has in common.

Writes are matched by counting: the first few to each argument's memory have been made. Until an attempt has passed
them, it works on an overlay of that memory, which holds the values that were overwritten.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from thunder_core.ir.journal import Journal
from thunder_core.pytree import tree_map
from thunder_python_frontend import private
from thunder_python_frontend.recording.direct_reads import printing_like, reads_directly
from thunder_torch_ops.dispatch.calls import AtenCall, Selection, has_plain_memory
from thunder_torch_ops.dispatch.draws import Draws, dropout_in_steps
from thunder_torch_ops.dispatch.overlay import Geometry, Overlay
from thunder_torch_ops.private import AtenWatcher, storage_identity

_Memory = tuple[int, int, int]
"""A storage, and the range of bytes in it that one argument covers, or several that overlap."""


@attrs.frozen
class _OldValues:
    """The elements that a write has overwritten, and where they lie."""

    geometry: Geometry
    selection: Selection | None
    values: torch.Tensor

    @staticmethod
    def of(tensor: torch.Tensor, selection: Selection | None = None) -> _OldValues:
        """Copy the elements of a tensor, or the selected ones."""
        if selection is not None:
            with contextlib.suppress(IndexError, RuntimeError):  # the write itself reports a bad index
                return _OldValues(Geometry.of(tensor), selection, selection(tensor))
        return _OldValues(Geometry.of(tensor), None, tensor.clone())

    def put_into(self, overlay: Overlay) -> None:
        """Write the elements back, into an overlay of their storage."""
        geometry = self.geometry
        overlay.fetch(geometry, self.selection)
        if self.selection is None:
            geometry.on(overlay.storage).copy_(self.values)
            return
        length = overlay.storage.nbytes() // geometry.dtype.itemsize
        memory = geometry._replace(shape=(length,), strides=(1,), offset=0).on(overlay.storage)
        memory[geometry.addresses(memory.device, self.selection)] = self.values


@attrs.define
class _Write:
    """One of eager's writes. Without `old` values nothing has read what it overwrote, and a later attempt skips it."""

    old: Sequence[_OldValues] | None
    error: Exception | None = None


class AtenJournal(Journal):
    """Records a call's writes, draws and effects, so that the call can start again without repeating them."""

    def __init__(self) -> None:
        self.draws = Draws()
        self.results: list[tuple[Any, Any]] = []  # of Python functions, each after the function and its arguments
        self._writes: dict[_Memory, list[_Write]] = {}
        self._last_write: _Write | None = None
        self._effects = 0
        self._memories: dict[int, list[_Memory]] = {}  # by storage
        self.start(())

    def __bool__(self) -> bool:
        return bool(self._writes or len(self.draws) or self._effects or self.results)

    @property
    def has_writes(self) -> bool:
        """Whether any write has been recorded."""
        return bool(self._writes)

    def start(self, arguments: Sequence[Any]) -> None:
        """Begin another attempt at the call, from its first recorded step."""
        self._arguments = arguments
        self._passed_writes = dict.fromkeys(self._writes, 0)  # only of the storages that have not caught up
        self._passed_draws = self._passed_effects = self._passed_results = 0
        self._overlays: dict[_Memory, Overlay | None] = {}
        self._is_recording = False

    # Recording

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Give a context in which the writes, draws and effects of ATen's operators are recorded."""
        self._is_recording = True
        try:
            with AtenWatcher(self._handle):
                yield
        finally:
            self._is_recording = False

    def once(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a Python function, or give its recorded result if an earlier attempt has called it."""
        if self._passed_results == len(self.results):
            self.results.append(((function, args), function(*args)))
        called, result = self.results[self._passed_results]
        if called != (function, args):  # Python has made the recorded call where it could not be seen
            return function(*args)
        self._passed_results += 1
        return result

    @property
    def has_results_ahead(self) -> bool:
        """Whether an earlier attempt has made draws in Python that this one has yet to reach."""
        return self._passed_results < len(self.results)

    def note_writes(self, tensor: torch.Tensor, count: int, overwritten: Sequence[torch.Tensor] | None) -> None:
        """Record that compiled code is about to make `count` of eager's writes to a tensor."""
        old = None if overwritten is None else [_OldValues.of(view.detach()) for view in overwritten]
        for _ in range(count):
            self._add_write(tensor, old)
            old = old and []

    def _memory_of(self, tensor: torch.Tensor) -> _Memory | None:
        if not has_plain_memory(tensor):
            return None
        storage = storage_identity(tensor)
        start = tensor.storage_offset() * tensor.itemsize
        if storage not in self._memories and self._arguments:
            self._memories[storage] = _ranges_in(storage, self._arguments)
        return next((memory for memory in self._memories.get(storage, ()) if memory[1] <= start < memory[2]), None)

    def _add_write(self, tensor: torch.Tensor, old: Sequence[_OldValues] | None) -> None:
        self._last_write = _Write(old)
        if (memory := self._memory_of(tensor)) is not None:
            self._writes.setdefault(memory, []).append(self._last_write)

    def note_error(self, error: Exception) -> None:
        """Record that the last write has raised, so that a later attempt raises there too."""
        if self._last_write is not None:
            self._last_write.error = error

    def _record_write(self, call: AtenCall, tensor: torch.Tensor) -> bool:
        if self._memory_of(tensor) is None:
            return False
        if call.selection(tensor) is not None:  # an index may be overwritten later
            call = call.map(lambda other: other if other is tensor or other.is_floating_point() else other.clone())
        self._add_write(tensor, [_OldValues.of(tensor, call.selection(tensor))])
        return True

    # Replaying

    def replaying(self) -> contextlib.AbstractContextManager[Any]:
        """Give a context in which PyTorch's functions skip what the journal records."""
        return private.FunctionWatcher(self._call) if self._is_behind else contextlib.nullcontext()

    def _rewound(self, memory: _Memory, storage: torch.UntypedStorage) -> Overlay | None:
        """A private copy of a storage as the call found it, in all that the call has read. `None` if it still is."""
        old = [values for write in self._writes[memory] for values in write.old or ()]
        if not old:
            return None
        overlay = Overlay(storage)
        for values in reversed(old):
            values.put_into(overlay)
        return overlay

    @property
    def _is_behind(self) -> bool:
        return bool(self._passed_writes) or self._passed_draws < len(self.draws) or self._passed_effects < self._effects

    def _call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_recording or not self._is_behind:
            return function(*args, **kwargs)
        if self._passed_writes and reads_directly(function):
            args, kwargs = tree_map(self._readable, (args, kwargs))
        with AtenWatcher(self._handle):
            return function(*args, **kwargs)

    def _readable(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor) or (past := self._as_it_was(value, None)) is value:
            return value
        return printing_like(past, value)

    def _as_it_was(self, tensor: torch.Tensor, selection: Selection | None) -> torch.Tensor:
        memory = self._memory_of(tensor)
        if memory is None or memory not in self._passed_writes:
            return tensor
        if memory not in self._overlays:
            self._overlays[memory] = self._rewound(memory, tensor.untyped_storage())
        overlay = self._overlays[memory]
        if overlay is None:
            return tensor
        overlay.fetch(Geometry.of(tensor), selection)
        return Geometry.of(tensor).on(overlay.storage)

    def _handle(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = AtenCall.of(operator, args, kwargs)
        if call.schema.is_view:
            return operator(*args, **kwargs)
        if call.schema.name == "native_dropout":
            with AtenWatcher(self._handle):
                return dropout_in_steps(*args, **kwargs)
        stand_ins = self._stand_ins(call) if self._passed_writes else {}
        is_recorded = is_needed = False
        written = list(filter(has_plain_memory, call.written))
        for tensor in written:
            write = self._pass_write(tensor)
            if write is None:
                stand_ins.pop(id(tensor), None)
                is_recorded |= self._is_recording and self._record_write(call, tensor)
            elif write.error is not None:
                raise write.error
            elif write.old is None:
                stand_ins[id(tensor)] = torch.empty_like(tensor)
                continue
            is_needed = True
        if written and not (is_needed or call.is_random):
            if not call.schema.has_results:
                return None
            return written[0] if len(written) == 1 else tuple(written)
        try:
            result = self._run(call.map(lambda tensor: stand_ins.get(id(tensor), tensor)) if stand_ins else call)
        except Exception as error:
            if is_recorded:
                self.note_error(error)
            raise
        originals = {id(stand_ins[id(tensor)]): tensor for tensor in call.tensors if id(tensor) in stand_ins}
        return tree_map(lambda leaf: originals.get(id(leaf), leaf), result) if originals else result

    def _stand_ins(self, call: AtenCall) -> dict[int, torch.Tensor]:
        """The arguments that have not caught up, on their overlays. An index is needed first, to apply it."""
        found = {id(t): self._as_it_was(t, None) for t in call.tensors if call.selection(t) is None}
        indexing = call.map(lambda tensor: found.get(id(tensor), tensor))
        found |= {id(t): self._as_it_was(t, indexing.selection(t)) for t in call.tensors if id(t) not in found}
        return {id(tensor): found[id(tensor)] for tensor in call.tensors if found[id(tensor)] is not tensor}

    def _pass_write(self, tensor: torch.Tensor) -> _Write | None:
        """The record of the next write to a tensor's memory, if it has been made."""
        memory = self._memory_of(tensor)
        if memory is None or memory not in self._passed_writes:
            return None
        writes = self._writes[memory]
        write = writes[self._passed_writes[memory]]
        self._passed_writes[memory] += 1
        if self._passed_writes[memory] == len(writes):
            del self._passed_writes[memory]
            self._overlays.pop(memory, None)
        return write

    def _run(self, call: AtenCall) -> Any:
        if call.is_random and self._passed_draws < len(self.draws):
            self._passed_draws += 1
            return self.draws.repeat(self._passed_draws - 1, call)
        if call.is_random and self._is_recording:
            result = self.draws.make(call)
            self._passed_draws += 1
            return result
        if call.is_effect and self._passed_effects < self._effects:
            self._passed_effects += 1
            return None
        result = call.run()
        if call.is_effect and self._is_recording:
            self._effects += 1
            self._passed_effects += 1
        return result


def _ranges_in(storage: int, arguments: Sequence[Any]) -> list[_Memory]:
    tensors = [each for each in arguments if isinstance(each, torch.Tensor) and storage_identity(each) == storage]
    ranges: list[_Memory] = []
    for start, end in sorted((int(t.storage_offset()) * t.itemsize, Geometry.of(t).nbytes) for t in tensors):
        if ranges and start < ranges[-1][2]:
            start = ranges[-1][1]
            end = max(end, ranges.pop()[2])
        ranges.append((storage, start, end))
    return ranges
