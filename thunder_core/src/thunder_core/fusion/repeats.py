"""Cuts a long region into equal pieces where it repeats itself, as a model's layers and an unrolled loop do.

Equal regions share their kernels, so the repeated part is planned and compiled once.
"""

from __future__ import annotations

import collections
import itertools
import math
import statistics
from collections.abc import Hashable, Iterable, Sequence

from thunder_core.ir.proxies import size_in_bytes
from thunder_core.ir.symbol import BoundSymbol, Tag, tensors_among

FEWEST_LINES = 200  # of a region that is cut. A shorter one compiles quickly, and has little work to hide launches
FEWEST_REPEATS = 6  # the first and the last piece differ from the others, so fewer would save little
SHORTEST_PIECE = 24  # lines, which pay for one launch
MOST_CROSSING = 0.25  # the bytes that pass from piece to piece, as a share of those that a piece has to read anyway


def cuts_at_repeats(lines: Sequence[BoundSymbol], members: Sequence[int]) -> list[int]:
    """The positions among `members` at which a new piece begins. `members` are the indexes of a region's lines."""
    if len(members) < FEWEST_LINES:
        return []
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_kind_of(lines[index]), len(numbers)) for index in members]
    start, stop, period = _longest_repetition(kinds)
    length = period * math.ceil(SHORTEST_PIECE / period)
    if stop - start < FEWEST_REPEATS * length:
        return []
    crossing = _bytes_in_flight(lines, members)
    middle = start + (stop - start) // length // 2 * length
    phase = min(range(period), key=lambda phase: crossing[middle + phase])
    piece = (leaf for index in members[middle : middle + length] for leaf in lines[index].leaves())
    if crossing[middle + phase] > MOST_CROSSING * _bytes_read_from_memory(piece):
        return []
    return [position for position in range(start + phase, stop + 1, length) if 0 < position < len(members)]


def _bytes_read_from_memory(leaves: Iterable[BoundSymbol]) -> int:
    """What matmuls and reductions read, which no fusion would have kept in registers."""
    reading = (leaf for leaf in leaves if not leaf.tags.isdisjoint((Tag.MATMUL, Tag.REDUCTION)))
    return sum(size_in_bytes(arg) for leaf in reading for arg in tensors_among(leaf.flat_proxy_args))


def _kind_of(line: BoundSymbol) -> Hashable:
    return line.sym.id, *((out.dtype, str(out.shape)) for out in tensors_among(line.flat_proxy_outs))


def _longest_repetition(kinds: Sequence[int]) -> tuple[int, int, int]:
    """The start, stop and period of the longest stretch that repeats itself often enough."""
    places = collections.defaultdict(list)
    for position, kind in enumerate(kinds):
        places[kind].append(position)
    # A kind that comes n times in a period gives that period as the distance to its n-th next occurrence.
    periods = {
        statistics.mode(later - earlier for earlier, later in zip(found, found[count:]))
        for found in places.values()
        for count in range(1, min(len(found) // FEWEST_REPEATS, 4) + 1)
    }
    best = 0, 0, 1
    for period in sorted(periods):
        position = 0
        for repeats, run in itertools.groupby(a == b for a, b in zip(kinds, kinds[period:])):
            count = len(list(run))
            if repeats and count >= (FEWEST_REPEATS - 1) * period and count + period > best[1] - best[0]:
                best = position, position + count + period, period
            position += count
    return best


def _bytes_in_flight(lines: Sequence[BoundSymbol], members: Sequence[int]) -> list[int]:
    """For each position, the bytes that the region makes before it and reads from there on."""
    positions = {index: position for position, index in enumerate(members)}
    makers: dict[object, tuple[int, int]] = {}  # by storage, so that reading a view counts as reading its base
    last_reads: dict[object, int] = {}
    for index, position in positions.items():
        for arg in tensors_among(lines[index].flat_proxy_args):
            last_reads[arg.storage] = position
        for out in tensors_among(lines[index].flat_proxy_outs):
            makers.setdefault(out.storage, (position, size_in_bytes(out)))
    changes = [0] * (len(members) + 1)
    for storage, (made, size) in makers.items():
        if last_reads.get(storage, made) > made:
            changes[made + 1] += size
            changes[last_reads[storage] + 1] -= size
    return list(itertools.accumulate(changes))
