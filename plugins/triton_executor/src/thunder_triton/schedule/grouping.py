"""Puts kernels that do not depend on each other into one launch, since a launch takes longer than a small kernel."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Sequence

from thunder_triton.schedule.kernels import Kernel
from thunder_triton.schedule.schedules import WARP, Schedule

# In a launch. Triton's time to compile one grows faster than either.
MAX_KERNELS = 12
MAX_BUFFERS = 48

TINY_KERNEL = 1 << 15  # elements
SHORT_KERNEL = 16  # blocks for each multiprocessor, which take about as long as launching


def group_into_launches(kernels: Sequence[Kernel], schedule: Schedule) -> list[list[Kernel]]:
    """The kernels of each launch. The launches are in a valid order."""
    waves: dict[tuple[int, Hashable], list[Kernel]] = collections.defaultdict(list)
    last_read: dict[Hashable, int] = {}
    last_written: dict[Hashable, int] = {}
    for kernel in kernels:
        read = {access.buffer.storage for access in kernel.reads}
        written = {access.buffer for access in kernel.writes}
        # Each element of a fresh buffer is written once, so only writes to the caller's memory wait for others.
        awaited = [*read, *(buffer.storage for buffer in written if buffer.is_input)]
        earlier = [last_written.get(storage, -1) for storage in awaited]
        wave = 1 + max([*earlier, *(last_read.get(buffer.storage, -1) for buffer in written)], default=-1)
        last_read.update((storage, max(wave, last_read.get(storage, -1))) for storage in read)
        last_written.update((buffer.storage, max(wave, last_written.get(buffer.storage, -1))) for buffer in written)
        waves[wave, None if _can_share(kernel, schedule) else kernel].append(kernel)
    for (wave, long), members in list(waves.items()):
        short = waves.get((wave, None), [])
        if (
            isinstance(long, Kernel)
            and long.loops
            and long.grid is not None
            and all(_can_join(each, long) for each in short)
        ):
            members += (dataclasses.replace(each, warps=long.warps) for each in waves.pop((wave, None), []))
    launches: list[list[Kernel]] = []
    for key in sorted(waves, key=lambda key: key[0]):
        launches.append([])
        # Kernels of one shape come together, so that the launches for a model's equal weights are equal too.
        for kernel in sorted(waves[key], key=lambda kernel: [loop.iterations for loop in kernel.loops]):
            buffers = {access.buffer for each in (*launches[-1], kernel) for access in each.reads + each.writes}
            if launches[-1] and (len(launches[-1]) == MAX_KERNELS or len(buffers) > MAX_BUFFERS):
                launches.append([])
            launches[-1].append(kernel)
    return launches


def _can_join(short: Kernel, long: Kernel) -> bool:
    """Whether a tiny kernel, such as a weight's copy, can join a long one's launch without raising its registers."""
    is_tiny = max(loop.iterations for loop in short.loops) <= TINY_KERNEL
    is_pointwise = not any(store.combine for loop in short.loops for store in loop.stores)
    return is_tiny and is_pointwise and short.row_block * max(short.column_blocks) <= 32 * WARP * long.warps


def _can_share(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether a kernel is short enough to share a launch, which has the most warps of any of its kernels."""
    if not kernel.loops:
        return False  # attention has its own registers and shared memory
    work = max(loop.iterations for loop in kernel.loops)
    blocks = SHORT_KERNEL if kernel.warps == schedule.warps else 1
    is_short = work <= blocks * schedule.multiprocessors * schedule.block
    return is_short and kernel.grid is not None and kernel.warps <= schedule.warps
