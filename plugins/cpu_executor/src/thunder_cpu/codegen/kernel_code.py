"""Writes a kernel: the function that allocates temporaries and runs the phases on PyTorch's threads."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from thunder_cpu.codegen.matmul_tiling import tile_matmul_nest
from thunder_cpu.codegen.matmuls import tile_matmul
from thunder_cpu.codegen.phases import BLOCK_HEIGHT, BLOCK_LENGTH, CHUNK, WORTH_THREADS, Phase, task_name
from thunder_cpu.codegen.routines import STATUS, Callee, Job, Routines, evaluate
from thunder_cpu.codegen.sweeps import tile_sweep
from thunder_cpu.codegen.temporaries import bytes_of, share_memory
from thunder_cpu.codegen.tiling import tile_nest
from thunder_cpu.llvm.builder import Function, Module, Value
from thunder_cpu.llvm.linking import torch_function
from thunder_cpu.processor import Processor
from thunder_cpu.runtime import guard_zones
from thunder_cpu.runtime.launcher import Status, slot_of
from thunder_loops import Buffer, Extent, MatmulNest, Nest, Plan, Sweep
from thunder_loops.ir.extents import estimate

MAX_STACK_BYTES = 64 << 10
CLOCKS = "clocks"
CLAIMS = "claims"  # a byte for each lot of tasks, which the thread that runs the lot sets
MAX_LOTS = 256
SLICE = "slice"
SLICES = "slices"
THREADS = "threads"
WORK_DONE = "work done"  # since signals were last handled
WORK_BETWEEN_SIGNALS = 1 << 29  # it takes a core between 20 ms and half a second


class KernelCode(NamedTuple):
    """A kernel's LLVM modules, and whether it runs long enough to be worth releasing the GIL."""

    sources: list[str]
    runs_long: bool
    temporary_bytes: int  # for the traced sizes


def write_kernel(plan: Plan, arguments: Sequence[Hashable], processor: Processor) -> KernelCode:
    """Write the LLVM IR of a plan. `arguments` are its numbers and buffers, in the order of their slots.

    If `CLOCKS` is among them, it is the address of a `timespec` for the start of each part, and one for the end.
    """
    parts = _tile(plan, processor)
    phases = [phase for part in parts for phase in part]
    starts = list(itertools.accumulate(map(len, parts), initial=0)) if CLOCKS in arguments else []
    function = Function(Module())
    slots = function.parameter("slots", "ptr")
    frame = _Frame(function, slots, Routines(function.module))
    frame.slot_numbers = {key: slot_of(position) for position, key in enumerate(arguments)}
    frame.local[STATUS] = slots
    workers = {number: _write_worker(phase, frame.routines) for number, phase in enumerate(phases) if phase.grid}
    interruptible = _count_interruptible(phases)
    if interruptible:
        frame.local[THREADS] = _count_threads(function)
        frame.local[WORK_DONE] = function.assign("ptr", 1, "alloca i64")
        frame.local[WORK_DONE].store(function.constant(0))
    may_have_failed = False
    groups = share_memory(phases)
    with frame.memory_for(groups):
        for number, phase in enumerate(phases):
            _read_clock(frame, starts, number)
            with frame.unless_failed() if may_have_failed else contextlib.nullcontext():
                if phase.grid:
                    frame.call(_write_launch(phase, workers[number], frame.routines, number < interruptible))
                else:
                    frame.run(phase.jobs)
            may_fail = bool(phase.scratch) or any(job.may_raise for job in phase.jobs) or number < interruptible
            may_have_failed |= may_fail
        _read_clock(frame, starts, len(phases))
    function.module.define(function, "kernel", exported=True)
    runs_long = bool(workers) or sum(estimate(phase.work) for phase in phases) > WORTH_THREADS
    return KernelCode(function.module.sources(), runs_long, sum(estimate(bytes_of(first)) for first, *_ in groups))


def _read_clock(frame: _Frame, starts: Sequence[int], phase: int) -> None:
    for part in (part for part, start in enumerate(starts) if start == phase):
        clock = frame.function.constant(time.CLOCK_MONOTONIC, "i32")
        frame.function.call("clock_gettime", [clock, frame.lookup(CLOCKS, "ptr").offset(2 * part, "i64")], "i32")


def _tile(plan: Plan, processor: Processor) -> list[list[Phase]]:
    """The phases of each part."""
    touched = [dict.fromkeys(access.buffer for access in part.reads + part.writes) for part in plan.parts]
    users = collections.Counter(buffer for buffers in touched for buffer in buffers)
    phases: list[list[Phase]] = []
    for part, buffers in zip(plan.parts, touched):
        private = [buffer for buffer in buffers if users[buffer] == 1]
        if isinstance(part, Nest):
            phases.append(tile_nest(part, private, processor))
        elif isinstance(part, Sweep):
            phases.append(tile_sweep(part, processor))
        elif isinstance(part, MatmulNest):
            phases.append(tile_matmul_nest(part, private, processor))
        else:
            phases.append(tile_matmul(part, processor))
    return phases


class _Frame:
    """The values that a function can pass to routines: its own, and those that its caller gives it.

    Those come in `slots`, or without that as parameters.
    """

    def __init__(self, function: Function, slots: Value | None, routines: Routines) -> None:
        self.function = function
        self.slots = slots
        self.routines = routines
        self.local: dict[Hashable, Value] = {}
        self.slot_numbers: dict[Hashable, int] = {}
        self.needs: dict[Hashable, str] = {}  # the type of each value that it has asked its caller for

    def lookup(self, key: Hashable, type: str) -> Value:
        if key in self.local:
            return self.local[key]
        self.needs[key] = type
        if self.slots is None:
            return self.function.parameter(key, type)
        return self.slots.offset(self.slot_numbers.setdefault(key, len(self.slot_numbers)), "i64").load(type)

    def index(self, extent: Extent) -> Value:
        number = evaluate(extent, self.lookup)
        return self.function.constant(number) if isinstance(number, int) else number

    def run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self.call(self.routines.define(job))

    def call(self, callee: Callee) -> None:
        self.function.call_own(callee.name, [self.lookup(*need) for need in callee.needs.items()])

    def unless_failed(self) -> contextlib.AbstractContextManager[None]:
        return self.function.only_if(self.lookup(STATUS, "ptr").load("i64").equals(Status.DONE))

    def fail(self, status: Status) -> None:
        self.lookup(STATUS, "ptr").store(self.function.constant(status))

    @contextlib.contextmanager
    def memory_for(self, groups: Sequence[Sequence[Buffer]]) -> Iterator[None]:
        """Allocate one address for each group of buffers. The block is skipped if there is no memory."""
        function = self.function
        zone = guard_zones.ZONE_BYTES if guard_zones.are_enabled() else 0
        sizes = [evaluate(bytes_of(first), self.lookup) for first, *_ in groups]
        offsets: list[int | Value] = [zone]
        for size in sizes:
            offsets.append(offsets[-1] + ((size + zone + 63) & -64))
        total = offsets.pop()

        @contextlib.contextmanager
        def placed_in(memory: Value) -> Iterator[None]:
            for group, offset in zip(groups, offsets):
                self.local.update(dict.fromkeys(group, memory.offset(offset)))
            ends = [offset + size for offset, size in zip(offsets, sizes)]
            zones = [memory.offset(start) for start in (0, *ends)] if zone else []
            filler = function.constant(guard_zones.FILLER, "i8", guard_zones.ZONE_BYTES)
            for start in zones:
                start.store(filler)
            yield
            for start in zones:
                with function.only_if(start.load("i8", zone).differs(filler).any()):
                    self.fail(Status.STRAY_WRITE)

        if isinstance(total, int) and total <= MAX_STACK_BYTES:
            with placed_in(function.assign("ptr", 1, f"alloca [{total} x i8], align 64")):
                yield
            return
        memory = function.call("thunder_borrow", [function.constant(total) if isinstance(total, int) else total], "ptr")
        has_failed = function.pure("i1", 1, f"icmp eq {memory}, null")
        with function.only_if(has_failed):
            self.fail(Status.OUT_OF_MEMORY)
        with function.only_if(~has_failed):
            with placed_in(memory):
                yield
            function.call("thunder_give_back", [memory], "void")


def _count_interruptible(phases: Sequence[Phase]) -> int:
    """Count the first phases, during which Python handles signals such as Ctrl-C. A write to an argument ends them."""
    if _is_short(sum(phase.work for phase in phases)):
        return 0
    writes = (number for number, phase in enumerate(phases) if any(job.writes_input for job in phase.jobs))
    return next(writes, len(phases))


def _handle_signals_if_due(work: Value, frame: _Frame) -> None:
    function = frame.function
    counter = frame.lookup(WORK_DONE, "ptr")
    done = counter.load("i64") + work
    is_due = done > WORK_BETWEEN_SIGNALS // 2
    counter.store(is_due.select(0, done))
    with function.only_if(is_due), function.only_if(function.call("thunder_handle_signals", [], "i32").differs(0)):
        frame.fail(Status.INTERRUPTED)


def _is_short(work: Extent) -> bool:
    return isinstance(work, int) and work < WORK_BETWEEN_SIGNALS


def _count_tasks(phase: Phase, frame: _Frame) -> list[Value]:
    """Count the tasks along each axis of the grid."""
    sizes = zip(map(frame.index, phase.grid), phase.blocks)
    return [size if block == 1 else (size + (block - 1)).binary("udiv", block) for size, block in sizes]


def _write_launch(phase: Phase, worker: Callee, routines: Routines, handles_signals: bool) -> Callee:
    """Write the function that runs a phase in slices of its tasks, and handles signals between them.

    Slicing changes no order of summation. Equal phases share the function, so a kernel for a whole model stays small.
    """
    function = Function(routines.module)
    frame = _Frame(function, None, routines)
    context = function.assign("ptr", 1, f"alloca [{len(worker.needs)} x i64]")
    if phase.is_balanced:
        frame.local[CLAIMS] = function.assign("ptr", 1, f"alloca [{MAX_LOTS} x i8], align 64")
    zero = frame.function.constant(0)
    tasks = functools.reduce(operator.mul, _count_tasks(phase, frame))
    work = frame.index(phase.work)
    slices = function.constant(1)
    is_whole = not handles_signals or _is_short(phase.work)
    if not is_whole:
        threads = frame.lookup(THREADS, "i64")
        most = tasks.binary("udiv", phase.chunks or threads * 2)  # so that every thread has some
        slices = work.binary("udiv", threads * WORK_BETWEEN_SIGNALS).intrinsic("umin", most) + 1

    def run_slice(number: Value, carried: list[Value]) -> None:
        frame.local[SLICE] = number
        frame.local[SLICES] = slices
        with contextlib.nullcontext() if is_whole else frame.unless_failed():
            begin, end = _share(zero, tasks, frame) if phase.chunks is None else (zero, function.constant(phase.chunks))
            if phase.is_balanced:
                frame.local[CLAIMS].store(function.constant(0, "i8", MAX_LOTS))
                begin, end = zero, (end - begin).intrinsic("umin", MAX_LOTS)
            _run_tasks(phase, worker, frame, context, begin, end)
            if handles_signals:
                _handle_signals_if_due(work.binary("udiv", slices), frame)

    function.loop(0, 1 if is_whole else slices, run_slice)
    return Callee(function.module.define(function, "launch", is_hot=False), frame.needs)


def _count_threads(function: Function) -> Value:
    if not torch_function("torch_get_num_threads"):
        return function.constant(1)
    count = function.assign("ptr", 1, "alloca i32")
    function.call("torch_get_num_threads", [count], "i32")
    return count.load("i32").convert("zext", "i64")


def _share(first: Value, last: Value, frame: _Frame) -> tuple[Value, Value]:
    """The current slice's part of a range."""
    number = frame.lookup(SLICE, "i64")
    slices = frame.lookup(SLICES, "i64")
    begin, end = (first + ((last - first) * part).binary("udiv", slices) for part in (number, number + 1))
    return begin, end


def _run_tasks(phase: Phase, worker: Callee, frame: _Frame, context: Value, begin: Value, end: Value) -> None:
    function = frame.function
    for slot, need in enumerate(worker.needs.items()):
        context.offset(slot, "i64").store(frame.lookup(*need))
    if torch_function("torch_parallel_for"):
        grain = (frame.index(phase.work) < WORTH_THREADS).select(end - begin, 0)
        address = Value(function, "ptr", 1, f"@{worker.name}")
        function.call("torch_parallel_for", [begin, end, grain, address, context], "i32")
    else:
        function.call_own(worker.name, [begin, end, context])


def _write_worker(phase: Phase, routines: Routines) -> Callee:
    """The function that a thread calls with its range of tasks, chunks or lots. What it needs comes in slots."""
    function = Function(routines.module)
    begin = function.parameter("begin", "i64")
    end = function.parameter("end", "i64")
    frame = _Frame(function, function.parameter("context", "ptr"), routines)
    counts = _count_tasks(phase, frame)

    def run_task(task: Value, carried: list[Value]) -> None:
        for axis in reversed(range(1, len(counts))):
            frame.local[task_name(axis)], task = task.binary("urem", counts[axis]), task.binary("udiv", counts[axis])
        frame.local[task_name(0)] = task
        for name, axis in zip((BLOCK_LENGTH, BLOCK_HEIGHT), reversed(range(len(counts)))):
            remaining = frame.index(phase.grid[axis]) - frame.local[task_name(axis)] * phase.blocks[axis]
            frame.local[name] = remaining.intrinsic("smin", phase.blocks[axis])
        frame.run(phase.jobs)

    def run_chunk(chunk: Value, carried: list[Value]) -> None:
        frame.local[CHUNK] = chunk
        with function.only_if(frame.lookup(SLICE, "i64").equals(0)):
            frame.run(phase.before_each_chunk)
        tasks = functools.reduce(operator.mul, counts)
        first, last = ((tasks * number).binary("udiv", phase.chunks or 1) for number in (chunk, chunk + 1))
        function.loop(*_share(first, last, frame), run_task)

    def run_unclaimed_lots() -> None:
        """Take the thread's own lots in order, and then the others backwards, which is toward their owners."""
        first, last = _share(function.constant(0), functools.reduce(operator.mul, counts), frame)
        lots = (last - first).intrinsic("umin", MAX_LOTS)

        def try_lot(turn: Value, carried: list[Value]) -> None:
            lot = (begin + turn < end).select(begin + turn, (lots + end - 1 - turn).binary("urem", lots))
            claim = frame.lookup(CLAIMS, "ptr").offset(lot)
            looks_free = function.assign("i8", 1, f"load atomic i8, {claim} monotonic, align 1").equals(0)
            with function.only_if(looks_free):  # a load leaves the cache line to the other threads
                is_free = function.assign("i8", 1, f"atomicrmw xchg {claim}, i8 1 monotonic").equals(0)
                with function.only_if(is_free):
                    start, stop = (first + ((last - first) * n).binary("udiv", lots) for n in (lot, lot + 1))
                    function.loop(start, stop, run_task)

        function.loop(0, lots, try_lot)

    frame.local[BLOCK_LENGTH] = function.constant(phase.block)  # scratch is sized for the longest block
    frame.local[BLOCK_HEIGHT] = function.constant(phase.outer_block)
    with frame.memory_for([[buffer] for buffer in phase.scratch]):
        if phase.is_balanced:
            run_unclaimed_lots()
        else:
            function.loop(begin, end, run_task if phase.chunks is None else run_chunk)
    if phase.needs_fence:
        function.call("llvm.x86.sse.sfence", [], "void")
    return Callee(function.module.define(function, "worker", is_hot=False), frame.needs)
