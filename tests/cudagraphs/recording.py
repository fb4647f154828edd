"""Takes CUDA's place on the CPU: a capture records operators with their addresses, and a replay repeats just those.

A pool hands out again whatever has been freed, as PyTorch's does, so graphs that share one overwrite each other.
It checks our own logic of regions, keys, copies and static outputs. It proves nothing about CUDA graphs.
"""

import contextlib
import weakref
from unittest import mock

import torch

from thunder_core.pytree import tree_leaves, tree_map
from thunder_cudagraphs import device, private
from thunder_cudagraphs.copying import unowned

BLOCK = 64


class Pool:
    def __init__(self):
        self.memory, self.taken, self.peak = torch.empty(1 << 24, dtype=torch.uint8), {}, 0

    def like(self, tensor):
        """An uninitialized tensor in the first gap that is large enough."""
        size, start = -(-max(tensor.untyped_storage().nbytes(), 1) // BLOCK) * BLOCK, 0
        for begin, end in sorted(self.taken.items()):
            if begin - start >= size:
                break
            start = end
        self.taken[start], self.peak = start + size, max(self.peak, start + size)
        assert self.peak <= len(self.memory)
        storage = private.storage_at(self.memory.data_ptr() + start, tensor.device, size)
        weakref.finalize(storage, self.taken.pop, start)
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class Recording:
    def __init__(self, pool):
        self.pool, self.calls = pool, []

    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            for fixed, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs))):
                if isinstance(fixed, torch.Tensor) and fixed.data_ptr() != new.data_ptr():
                    fixed.copy_(new)


class Capturing(private.OperatorWatcher):
    """Operators run on zeros, only for the shapes of their results."""

    def __init__(self, recording):
        super().__init__(None)
        self.recording = recording

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            result = kwargs.get("out", args[0])
        else:
            zeros = on_tensors(
                lambda x: x.new_zeros(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride()), args
            )
            result = on_tensors(self.recording.pool.like, operator(*zeros, **kwargs))
        if "empty" not in str(operator):
            self.recording.calls.append((operator, *on_tensors(self.at_its_address, (args, kwargs, result))))
        return result

    @staticmethod
    def at_its_address(tensor):
        return unowned(tensor) if tensor.ndim or not tensor.untyped_storage().resizable() else tensor


def on_tensors(function, tree):
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def capture(function, where, pool):
    recording = Recording(pool)
    with torch.random.fork_rng(devices=[]), Capturing(recording):
        return recording, function()


@contextlib.contextmanager
def on_the_cpu():
    """It gives the list of the pools that have been made."""
    pools, stream = [], object()

    def new_pool():
        pools.append(Pool())
        return pools[-1]

    with mock.patch.multiple(
        device, DEVICE_TYPE="cpu", current_stream=lambda where: stream, new_pool=new_pool, capture=capture
    ):
        yield pools
