"""One capture of a run of lines. A call copies its arguments in, replays, and copies out the results that need it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from thunder_cudagraphs import device
from thunder_cudagraphs.copying import Copier, empty_like, stand_in_for, unowned
from thunder_cudagraphs.pools import Pool, StaticOutputs


@attrs.frozen
class Run:
    """A function that gives a tuple of tensors. The other fields hold positions among its arguments or results."""

    function: Callable[..., Any]
    device: torch.device
    tensors: tuple[int, ...]
    numbers: tuple[int, ...]
    written: tuple[int, ...]
    lasting: frozenset[int]  # likely to stay where they are: parameters, and inputs that are written
    aliased: frozenset[int]  # written through another argument too, so never copied
    hidden: frozenset[int]  # the results that only compiled code will see


class Graph:
    """A captured run, with its buffers.

    The arguments at `in_place` are used where they are. With `keeps_outputs`, the hidden results are not copied out.
    """

    def __init__(
        self, run: Run, args: Sequence[Any], in_place: Collection[int], pool: Pool, keeps_outputs: bool
    ) -> None:
        self._pool, self._written = pool, run.written
        self._addresses = {position: args[position].data_ptr() for position in in_place}
        self._copied = [position for position in run.tensors if position not in in_place]

        def record() -> tuple[dict[int, Tensor], Sequence[Tensor]]:
            buffers = {position: stand_in_for(args[position]) for position in self._copied}
            return buffers, run.function(*(buffers.get(position, arg) for position, arg in enumerate(args)))

        self._avoided = pool.make_room()
        self._recording, (buffers, results) = device.capture(record, run.device, pool.handle)

        self._buffers = [unowned(buffer) for buffer in buffers.values()]
        self._copy_in = Copier(self._buffers)
        self._copied_back = [position for position in run.written if position in buffers]
        self._written_buffers = [unowned(buffers[position]) for position in self._copied_back]
        self._copy_back = Copier(self._written_buffers)

        # A kernel with nothing to do may return its argument, and the caller's memory is no static output.
        callers = {_memory(args[position]) for position in in_place}
        static = [i for i in sorted(run.hidden) if _memory(results[i]) not in callers] if keeps_outputs else []
        shown = sorted(set(range(len(results))) - set(static))
        self.outputs = StaticOutputs([results[i] for i in static], self._recording) if static else None
        self._shown = [unowned(results[i]) for i in shown]
        self._copy_out = Copier(self._shown)
        self._order = sorted(range(len(results)), key=[*shown, *static].__getitem__)
        pool.add(self._recording, self.outputs)

    def takes(self, args: Sequence[Any]) -> bool:
        """Whether the arguments that are used in place are still at their captured addresses."""
        return all(args[position].data_ptr() == address for position, address in self._addresses.items())

    def has_outputs_in_use(self) -> bool:
        """Whether someone still holds static outputs from an earlier replay."""
        return self.outputs is not None and self.outputs.is_in_use()

    def can_replay(self) -> bool:
        """Whether a replay would overwrite nothing that is in use."""
        return not self.has_outputs_in_use() and self._pool.outputs_in_use() <= self._avoided

    def __call__(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        results = [empty_like(result) for result in self._shown]  # first, since memory may run out
        self._copy_in(self._buffers, [args[position] for position in self._copied])
        self._recording.replay()
        if self._written:
            self._copy_back([args[position] for position in self._copied_back], self._written_buffers)
            torch.autograd.graph.increment_version([args[position] for position in self._written])
        self._copy_out(results, self._shown)
        if self.outputs is not None:
            results += self._pool.hand_out(self.outputs)
        return tuple([results[index] for index in self._order])


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
