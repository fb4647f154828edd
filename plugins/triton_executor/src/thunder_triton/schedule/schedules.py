"""Schedules: the numbers that decide the shape of a region's kernels, chosen from the device's properties.

The defaults follow from how GPUs are built and from published kernels. None has been tuned by measurement.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from thunder_loops import Target
from thunder_triton.attention import attend
from thunder_triton.schedule.attention import attention_rule
from thunder_triton.transforms import APPROXIMATED

WARP = 32  # threads
MAX_REGISTERS = 255  # of a thread
VECTOR_BYTES = 16  # the most that a thread loads with one instruction
LINE_BYTES = 128  # neighbouring bytes, which are enough to read memory at full speed
SECTOR_BYTES = 32  # the least that is read from memory
FEW_ROWS = 4  # of a matmul. With more, a reduction would spend longer on instructions than on reading


@dataclass(frozen=True)
class Device:
    """The properties of a GPU that schedules depend on."""

    name: str
    capability: int  # such as 90 for sm_90
    multiprocessors: int
    threads_per_multiprocessor: int
    registers_per_multiprocessor: int


def device_of(device: torch.device) -> Device:
    """Read a CUDA device's properties."""
    properties = torch.cuda.get_device_properties(device)
    return Device(
        properties.name,
        10 * properties.major + properties.minor,
        properties.multi_processor_count,
        properties.max_threads_per_multi_processor,
        properties.regs_per_multiprocessor,  # type: ignore[attr-defined]
    )


@dataclass(frozen=True)
class Schedule:
    """The numbers from which the blocks and the programs of kernels are chosen."""

    multiprocessors: int
    registers: int  # that a program may spend on the rows that it holds
    warps: int = 4  # of a program that holds no long row
    elements_per_thread: int = 16  # that it works on at a time
    registers_per_thread: int = 64  # for the values that it holds, unless a row is too long for that
    threads_per_multiprocessor: int = 1024  # to aim for where work is split among programs
    longest_held_row: int = 16384
    few_steps: int = 16  # over the blocks of a row, which take less time than another launch

    @property
    def block(self) -> int:
        """The elements that a program works on at a time."""
        return self.warps * WARP * self.elements_per_thread

    def programs_to_fill_device(self, warps: int) -> int:
        """How many programs with this many warps keep the whole device busy."""
        return self.multiprocessors * max(self.threads_per_multiprocessor // (warps * WARP), 1)


def default_schedule(device: Device) -> Schedule:
    """The schedule that is used without `autotune=True`."""
    return Schedule(
        device.multiprocessors,
        registers=device.registers_per_multiprocessor * 5 // 8,  # the rest is for addresses and intermediate values
        threads_per_multiprocessor=device.threads_per_multiprocessor // 2,  # as many as have registers enough
    )


def candidate_schedules(device: Device) -> list[Schedule]:
    """What `autotune=True` times, the default first."""
    default = default_schedule(device)
    threads = default.threads_per_multiprocessor
    changes: list[dict[str, int]] = [
        {},
        {"elements_per_thread": 8, "registers_per_thread": 32, "threads_per_multiprocessor": 2 * threads},
        {"elements_per_thread": 32, "registers_per_thread": 128, "threads_per_multiprocessor": threads // 2},
        {"warps": 8, "threads_per_multiprocessor": threads // 2},
        {"warps": 8, "elements_per_thread": 8, "longest_held_row": 2048},
    ]
    return [dataclasses.replace(default, **change) for change in changes]


# In instructions a thread.
_COSTS = {"div": 8, "reciprocal": 6, "sqrt": 8, "rsqrt": 4, "exp": 8, "exp2": 4, "uniform_philox": 60}
_COSTS |= {
    "approximate_exp": 3,
    "approximate_tanh": 7,
    "approximate_erf": 11,
    "approximate_div": 6,
    "approximate_reciprocal": 5,
}
_LIBRARY_CALLS = """expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc
    erfinv lgamma fmod remainder pow atan2 nextafter"""
_COSTS |= dict.fromkeys(_LIBRARY_CALLS.split(), 24)


def target_for(schedule: Schedule) -> Target:
    """The GPU as a target of the loop planner."""
    return Target(
        costs=_COSTS,
        storing_cost=40,  # 8 bytes take as long as 80 instructions, and a kernel should use half of those
        free_cost=12,
        loop_cost=20_000_000,  # what a large GPU issues in the time of a launch
        max_loads=24,  # Triton's time to compile a kernel grows faster than the square of its parameters
        max_instructions=400,
        max_stores=12,
        enough_rows=8,
        reduces_whole_rows=True,
        short_column=32,
        long_run=64,
        walks_columns=True,
        has_online_reductions=True,
        longest_cached_row=schedule.longest_held_row,
        longest_cached_column=1 << 10,
        cached_elements=1 << 18,
        approximated=APPROXIMATED,
        is_reduction=lambda rows, right: rows <= FEW_ROWS,
        repeats_norms=True,
        unrolled_terms=8,
        rules={attend.id: attention_rule},
    )
