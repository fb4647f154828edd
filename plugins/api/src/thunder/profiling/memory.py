"""Follows each block of PyTorch's allocator through a run, and finds who holds what at the peak."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from thunder.profiling.recording import Call, Known, Recorder, tensors_in
from thunder.profiling.results import Holder, Memory, without_numbers
from thunder.profiling.state import Snapshot, storage_of
from thunder.profiling.timeline import Timeline
from thunder_core import SourceLocation, TensorProxy
from thunder_core.pytree import tree_leaves

SAVED = "saved for backward"
_MARK = "thunder::end of a span"
_DEVICE_TYPES = {"cpu": 0, "cuda": 1}  # as PyTorch numbers them


@attrs.define(eq=False)
class Block:
    """An allocation, and what is known of the tensor in it."""

    bytes: int
    kind: str
    location: SourceLocation | None = None
    tensor: str = ""


def _describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _address(tensor: torch.Tensor) -> int | None:
    storage = storage_of(tensor)
    return None if storage is None else storage.data_ptr()


class MemoryRecorder(Recorder):
    """Marks the end of each span in PyTorch's profile, and notes the addresses that each line gives and saves."""

    def __init__(self, known: Known) -> None:
        super().__init__(known)
        self.results: dict[int, dict[int | None, tuple[TensorProxy, str]]] = {}  # by span, and then by address
        self.saved: dict[int, list[int | None]] = {}

    def end_span(self) -> None:
        super().end_span()
        with torch.profiler.record_function(_MARK):
            pass

    def note_result(self, call: Call, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        assert call.site is not None
        line = call.site.line
        span = len(self.spans) - 1
        if call.attaches_a_node:
            self.saved[span] = list(map(_address, tensors_in(kwargs.get("saved", ()))))
            return
        self.saved[span] = [
            _address(tensor)
            for proxy, tensor in zip(line.flat_args, tree_leaves((args, kwargs)))
            if isinstance(proxy, TensorProxy) and proxy.name in call.site.read_by_backward and tensors_in(tensor)
        ]
        self.results[span] = {
            _address(tensor): (proxy, f"{proxy.name} {_describe(tensor)}")
            for proxy, tensor in zip(line.flat_outs, tree_leaves(result))
            if isinstance(proxy, TensorProxy) and tensors_in(tensor)
        }


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Drop what PyTorch's profiler writes to the standard error as it starts and stops."""
    with open(os.devnull, "wb") as nowhere, warnings.catch_warnings(action="ignore"):
        original = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)


def allocations(run: Callable[[], object], device: torch.device) -> list[list[tuple[int, int]]]:
    """For each span of a run, the address and the size of each allocation. Freeing has a negative size."""
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with _quietly():
        profiler.start()
    try:
        run()
    finally:
        with _quietly():
            profiler.stop()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.json")
        profiler.export_chrome_trace(str(path))  # the only public form of the events that has addresses
        events = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)["traceEvents"]
    spans: list[list[tuple[int, int]]] = [[]]
    for event in sorted((each for each in events if each.get("name") in (_MARK, "[memory]")), key=lambda e: e["ts"]):
        if event["name"] == _MARK:
            spans.append([])
        elif event["args"]["Device Type"] == _DEVICE_TYPES.get(device.type):
            spans[-1].append((event["args"]["Addr"], event["args"]["Bytes"]))
    return spans


def blocks_before(snapshot: Snapshot, device: torch.device) -> list[Block]:
    """The memory that a run has used and has not made."""
    found = [
        (tensor, "optimizer's state")
        for each in snapshot.optimizers
        for tensor in tensors_in(list(each.state.values()))
    ]
    for tensor, grad in snapshot.tensors.values():
        found.append((tensor, "parameter" if isinstance(tensor, torch.nn.Parameter) else "input or buffer"))
        if grad is not None and tensor.grad is grad:
            found.append((grad, "gradient"))
    blocks: dict[int, Block] = {}
    for tensor, kind in found:
        if (storage := storage_of(tensor)) is not None and tensor.device.type == device.type:
            description = f"{snapshot.names.get(id(tensor), '')} {_describe(tensor)}".lstrip()
            blocks.setdefault(storage.data_ptr(), Block(storage.nbytes(), kind, None, description))
    return list(blocks.values())


def peak_of(spans: Sequence[Sequence[tuple[int, int]]]) -> int:
    """The most bytes that a run's own allocations have at once."""
    live: dict[int, int] = {}
    total = peak = 0
    for address, size in (event for events in spans for event in events):
        total -= live.pop(address, 0)
        if size > 0:
            total += live.setdefault(address, size)
        peak = max(peak, total)
    return peak


def _lifetimes(
    recorder: MemoryRecorder, spans: Sequence[Sequence[tuple[int, int]]]
) -> Iterator[tuple[int, Block, bool]]:
    """Each block with the span in which it is made, and again with that in which it is freed.

    A block learns its tensor and its purpose later than it is made.
    """
    live: dict[int | None, Block] = {}
    gradients: dict[Any, set[Any]] = {}  # the results of each backward trace
    for span, ((call, _), events) in enumerate(zip(recorder.spans, spans)):
        site = call.site if call else None
        location = site.resolve(site.line.location) if site else call and call.fallback and call.fallback.location
        arena = Block(max((part.temporary_bytes for part in call.parts), default=0) if call else 0, "kernel's scratch")
        arena.location = location or None
        yield span, arena, True
        for address, size in events:
            if address in live:
                yield span, live.pop(address), False
            if size > 0:
                live[address] = Block(size, "kernel's scratch" if site else "made by Python", location or None)
                yield span, live[address], True
        yield span, arena, False
        for found, (proxy, description) in recorder.results.get(span, {}).items():
            block = live.get(found)
            if block is None or site is None:
                continue
            if not block.tensor:
                block.kind, block.location, block.tensor = "intermediate", site.maker_of(proxy), description
            if site.is_in_backward and site.outer is None:
                if site.trace not in gradients:
                    gradients[site.trace] = {
                        t.storage for t in tree_leaves(site.trace.output) if isinstance(t, TensorProxy)
                    }
                block.kind = "gradient" if proxy.storage in gradients[site.trace] else block.kind
        for block in filter(None, map(live.get, recorder.saved.get(span, ()))):
            if block.kind == "intermediate" and block.location is not None and not block.location.is_backward:
                block.kind = SAVED


def memory_of(
    recorder: MemoryRecorder,
    spans: Sequence[Sequence[tuple[int, int]]],
    before: Sequence[Block],
    eager_peak: int,
    timeline: Timeline,
    device: torch.device,
) -> Memory:
    """The curve and the peak of a run, on the timeline of the timed runs."""
    changes = list(_lifetimes(recorder, spans))
    total = peak = start = sum(block.bytes for block in before)
    until_peak = 0
    kinds: collections.Counter[str] = collections.Counter()
    for block in before:
        kinds[block.kind] += block.bytes
    highest: dict[int, tuple[int, dict[str, int]]] = {}  # of each span
    for position, (span, block, is_made) in enumerate(changes):
        change = block.bytes if is_made else -block.bytes
        total += change
        kinds[block.kind] += change
        if span not in highest or total > highest[span][0]:
            highest[span] = total, dict(kinds)
        if total > peak:
            peak, until_peak = total, position + 1
    live = dict.fromkeys(before)
    for _, block, is_made in changes[:until_peak]:
        if is_made:
            live[block] = None
        else:
            del live[block]
    steps = [timeline.steps[first] for first in timeline.first_steps]
    peak_step = timeline.longest_step(changes[until_peak - 1][0]) if until_peak else None
    curve = tuple((step.start, highest[span][1]) for span, step in enumerate(steps) if span in highest)
    return Memory(device.type, peak, eager_peak, start, peak_step, _holders(list(live)), curve)


def _holders(blocks: Sequence[Block]) -> tuple[Holder, ...]:
    groups: dict[tuple[str, SourceLocation | None, str], list[Block]] = collections.defaultdict(list)
    for block in blocks:
        if block.bytes:
            groups[block.kind, block.location, without_numbers(block.location.module if block.location else "")].append(
                block
            )
    holders = (
        Holder(*key, sum(block.bytes for block in group), len(group), max(group, key=lambda block: block.bytes).tensor)
        for key, group in groups.items()
    )
    return tuple(sorted(holders, key=lambda holder: -holder.bytes))
