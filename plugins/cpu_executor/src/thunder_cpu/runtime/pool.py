"""Keeps the memory of large outputs between calls, because touching fresh pages can cost more than the kernel.

The outputs are ordinary tensors. Their storage is used again only when nothing else refers to it, in any way.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterator

import torch

from thunder_cpu import private
from thunder_cpu.settings import pool_bytes

MIN_BYTES = 256 << 10  # the C library keeps smaller blocks itself
SPARE_BYTES = 64 << 20  # that it may keep beyond the most that has been in use at once
STALE_AFTER = 8  # sizes that it had never met. Where sizes keep changing, as a growing cache's do, old ones are useless
MAX_SIZES = 4096
PROBES = 16  # blocks that one request looks at, at either end of a queue. So its cost does not grow with the pool


_Size = tuple[int, torch.dtype]  # a count of elements, and their type


class _Block:
    """One allocation of the pool."""

    def __init__(self, count: int, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.tensor = private.empty_strided((count,), (1,), dtype)
        self.storage = self.tensor.untyped_storage()
        self.size = self.storage.nbytes()
        self._when_new = self._state()
        self._when_unused = private.storage_references(self.storage)

    def is_unused(self) -> bool:
        return private.storage_references(self.storage) == self._when_unused

    def is_intact(self) -> bool:
        """Whether the storage is as it was made. A caller may have resized it, shared it, or cloned it lazily."""
        return not private.is_copy_on_write(self.tensor) and self._state() == self._when_new

    def _state(self) -> tuple[int, int, bool]:
        return self.storage.data_ptr(), self.storage.nbytes(), self.storage.resizable()


def _take_unused(blocks: collections.deque[_Block]) -> _Block | None:
    """Remove an unused block from a queue whose latest block is last, if one is near either end."""
    for age, block in enumerate(itertools.islice(reversed(blocks), PROBES)):  # the latest may still be in cache
        if block.is_unused():
            del blocks[-1 - age]
            return block
    for _ in range(min(PROBES, len(blocks) - PROBES)):
        block = blocks.popleft()
        if block.is_unused():
            return block
        blocks.insert(-PROBES, block)  # so that the next request looks at others
    return None


class Pool:
    """Hands out tensors, and reuses their memory once nothing refers to it. It holds at most `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._blocks: collections.OrderedDict[_Size, collections.deque[_Block]] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._most_in_use = 0
        self._sizes_met = 0
        self._blocks_until_review = 0
        self._last_asked: dict[_Size, int] = {}  # as a value of `_sizes_met`

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, count: int) -> torch.Tensor:
        """Allocate a tensor. `count` is the number of elements that its strides span.

        A block has exactly that size, since a larger one would show an earlier call's data.
        """
        # Not waiting for the lock keeps a forked child, or a finalizer that runs in here, from waiting forever.
        if not MIN_BYTES <= count * dtype.itemsize <= self.capacity or not self._lock.acquire(blocking=False):
            return private.empty_strided(shape, strides, dtype)
        try:
            block = self._reuse((count, dtype)) or self._add((count, dtype))
            self._last_asked[count, dtype] = self._sizes_met
            return private.view_of(block.tensor, shape, strides)
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Allocate each tensor afresh meanwhile, as `empty` does whenever the lock is taken."""
        with self._lock:
            yield

    def _reuse(self, key: _Size) -> _Block | None:
        blocks = self._blocks.get(key)
        block = None if blocks is None else _take_unused(blocks)
        if blocks is None or block is None:
            return None
        if not block.is_intact():
            self.size -= block.size
            return None
        blocks.append(block)
        self._blocks.move_to_end(key)
        return block

    def _add(self, key: _Size) -> _Block:
        self._make_room(key)
        block = _Block(*key)
        self._blocks.setdefault(key, collections.deque()).append(block)
        self._blocks.move_to_end(key)
        self.size += block.size
        while self.size > self.capacity:  # to forget a block is all it takes: its users keep it alive
            oldest = next(iter(self._blocks))
            if self._blocks[oldest]:
                self.size -= self._blocks[oldest].popleft().size
            else:
                del self._blocks[oldest]
        return block

    def _make_room(self, new: _Size) -> None:
        """Free the unused blocks that are stale, and the oldest of those that would raise the peak of memory."""
        if len(self._last_asked) > MAX_SIZES:
            self._last_asked.clear()
        is_new_size = new not in self._last_asked
        self._sizes_met += is_new_size
        self._blocks_until_review -= 1
        if self._blocks_until_review > 0 and not is_new_size:
            return
        self._blocks_until_review = len(self._blocks.get(new, ())) // PROBES  # this looks at every block
        unused = {key: [block for block in blocks if block.is_unused()] for key, blocks in self._blocks.items()}
        size = new[0] * new[1].itemsize
        in_use = size + self.size - sum(block.size for blocks in unused.values() for block in blocks)
        self._most_in_use = max(self._most_in_use, in_use)
        for key, blocks in unused.items():
            is_stale = self._sizes_met - self._last_asked.get(key, 0) > STALE_AFTER
            if is_stale or self.size + size > self._most_in_use + SPARE_BYTES:
                self._forget(key, blocks)

    def _forget(self, key: _Size, blocks: list[_Block]) -> None:
        self.size -= sum(block.size for block in blocks)
        forgotten = set(blocks)
        self._blocks[key] = collections.deque(block for block in self._blocks[key] if block not in forgotten)
        if not self._blocks[key]:
            del self._blocks[key]


pool = Pool(pool_bytes())
