"""Takes CUDA's place on the CPU: a capture records operators with their tensors, and a replay repeats just those.

It checks our own logic of regions, keys and copies. It proves nothing about CUDA graphs.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from thunder_core.pytree import tree_leaves, tree_map
from thunder_cudagraphs import device

WAITING = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs or {})
        for parameter, argument in zip(operator._schema.arguments, args):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(argument)]
        result = operator(*args, **kwargs or {})
        aliases = tree_map(lambda x: x.data if isinstance(x, torch.Tensor) else x, (args, kwargs or {}, result))
        self.calls.append((operator, *aliases))
        return result

    @property
    def has_waited(self):
        return any(call[0] in WAITING for call in self.calls)

    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            for fixed, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs))):
                if isinstance(fixed, torch.Tensor) and fixed is not new:
                    fixed.data.copy_(new)


def warm_up(function, where):
    with Recording() as recording:
        return function(), recording.has_waited


def capture(function, where):
    """As on a GPU, it leaves no effect, and the outputs hold nothing yet."""
    with torch.random.fork_rng(devices=[]), Recording() as recording:
        outputs = function()
    for tensor, old in reversed(recording.overwritten):
        tensor.data.copy_(old)
    for output in outputs:
        output.data.fill_(1)
    return recording.replay, outputs


@contextlib.contextmanager
def on_the_cpu():
    with mock.patch.multiple(
        device, DEVICE_TYPE="cpu", current_stream=lambda where: 0, warm_up=warm_up, capture=capture
    ):
        yield
