"""A run of lines that is replayed as a CUDA graph, one for each set of shapes and numbers.

The first call with a set runs the lines as they are, which compiles their kernels and has nothing to undo. The second
captures them. From then on a call copies its arguments in, replays, and copies the results out.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from thunder_cudagraphs import device
from thunder_cudagraphs.copying import Copier, empty_like

MAX_GRAPHS = 8  # each holds the memory of all its temporaries
MAX_WARM_KEYS = 64


@attrs.frozen
class Roles:
    """Positions among the arguments."""

    tensors: tuple[int, ...]
    numbers: tuple[int, ...]
    written: tuple[int, ...]
    resident: frozenset[int]  # likely to stay where they are, such as parameters, so not copied until they move
    aliased: tuple[int, ...]  # written through another argument too, so never copied


class _Graph:
    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], roles: Roles, in_place: frozenset[int],
        where: torch.device,
    ) -> None:  # fmt: skip
        self.addresses = {position: args[position].data_ptr() for position in in_place}
        self._copied = [position for position in roles.tensors if position not in in_place]
        self._static = {position: empty_like(args[position]) for position in self._copied}
        self._written = roles.written
        self._copied_back = [position for position in roles.written if position in self._static]
        self._copy_in = Copier(list(self._static.values()))
        self._copy_back = Copier([self._static[position] for position in self._copied_back])
        fixed = [self._static.get(position, arg) for position, arg in enumerate(args)]
        self._replay, self._outputs = device.capture(lambda: function(*fixed), where)
        self._copy_out = Copier(self._outputs)

    def moved(self, args: Sequence[Any]) -> set[int]:
        return {position for position, address in self.addresses.items() if args[position].data_ptr() != address}

    def __call__(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        self._copy_in(list(self._static.values()), [args[position] for position in self._copied])
        self._replay()
        if self._written:
            self._copy_back([args[i] for i in self._copied_back], [self._static[i] for i in self._copied_back])
            torch.autograd.graph.increment_version([args[position] for position in self._written])
        results = tuple(map(empty_like, self._outputs))  # the next replay overwrites the graph's own
        self._copy_out(results, self._outputs)
        return results


class Replayer:
    """`report` is told why the lines cannot be captured. They then run as they are."""

    def __init__(
        self, function: Callable[..., Any], source: str, where: torch.device, roles: Roles,
        report: Callable[[Exception], None],
    ) -> None:  # fmt: skip
        self.source, self.captures, self.replays = source, 0, 0
        self._function, self._device, self._roles, self._report = function, where, roles, report
        self._resident = roles.resident
        self._graphs: dict[Hashable, _Graph] = {}
        self._warm: set[Hashable] = set()
        self._is_capturable = True
        self._lock = threading.Lock()  # the fixed buffers are one call's at a time

    def __call__(self, *args: Any) -> Any:
        stream = device.current_stream(self._device) if self._is_capturable else None
        if stream is None:
            return self._function(*args)
        key = self._key(args, stream)
        with self._lock, torch.no_grad():
            graph = self._graphs.get(key)
            if graph is not None and (moved := graph.moved(args)):
                # After a second move nothing more is taken to stay, so capturing comes to an end.
                self._resident = self._resident - moved if self._resident == self._roles.resident else frozenset()
                del self._graphs[key]
                graph = None
            if graph is None and len(self._graphs) < MAX_GRAPHS:
                if key not in self._warm:
                    return self._warm_up(key, args)
                graph = self._capture(key, args)
            if graph is None:
                return self._function(*args)
            self.replays += 1
            return graph(args)

    def _key(self, args: Sequence[Any], stream: Hashable) -> Hashable:
        """The trace fixes dtypes and devices. Of numbers, 1 == 1.0 and 0.0 == -0.0, so their text is taken."""
        roles = self._roles
        layouts = [(args[i].shape, args[i].stride()) for i in roles.tensors]
        return stream, *layouts, *[repr(args[i]) for i in roles.numbers], *[args[i].data_ptr() for i in roles.aliased]

    def _warm_up(self, key: Hashable, args: Sequence[Any]) -> Any:
        if len(self._warm) >= MAX_WARM_KEYS:
            self._warm.clear()
        result, has_waited = device.warm_up(lambda: self._function(*args), self._device)
        self._warm.add(key)
        if has_waited:
            self._give_up(RuntimeError("an operator makes the host wait for the device"))
        return result

    def _capture(self, key: Hashable, args: Sequence[Any]) -> _Graph | None:
        in_place = self._resident.union(self._roles.aliased)
        try:
            self._graphs[key] = _Graph(self._function, args, self._roles, in_place, self._device)
        except Exception as error:
            self._give_up(error)
            return None
        self.captures += 1
        return self._graphs[key]

    def _give_up(self, error: Exception) -> None:
        self._is_capturable = False
        self._graphs.clear()
        self._report(error)
