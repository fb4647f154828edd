"""Puts kernels that do not depend on each other into one launch, since a launch takes longer than a small kernel."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

from thunder_triton.scheduling import Kernel

MAX_KERNELS = 12  # in a launch; each adds arguments, and time to compile
USUAL_WARPS = 4


def group_into_launches(kernels: Sequence[Kernel]) -> list[list[int]]:
    """The positions of the kernels in each launch. The launches are in a valid order."""
    waves: dict[tuple[int, Hashable], list[int]] = collections.defaultdict(list)
    last_read: dict[Hashable, int] = {}
    last_written: dict[Hashable, int] = {}
    for position, kernel in enumerate(kernels):
        read = {access.buffer.storage for loop in kernel.loops for access in loop.reads}
        written = {access.buffer for loop in kernel.loops for access in loop.writes}
        # Each element of a fresh buffer is written once, so only writes to the caller's memory wait for others.
        awaited = [*read, *(buffer.storage for buffer in written if buffer.is_input)]
        earlier = [last_written.get(storage, -1) for storage in awaited]
        wave = 1 + max([*earlier, *(last_read.get(buffer.storage, -1) for buffer in written)], default=-1)
        last_read.update((storage, max(wave, last_read.get(storage, -1))) for storage in read)
        last_written.update((buffer.storage, max(wave, last_written.get(buffer.storage, -1))) for buffer in written)
        can_share = kernel.grid is not None and kernel.warps <= USUAL_WARPS
        waves[wave, None if can_share else position].append(position)
    ordered = (waves[key] for key in sorted(waves, key=lambda key: key[0]))
    return [some[start : start + MAX_KERNELS] for some in ordered for start in range(0, len(some), MAX_KERNELS)]
