"""Chooses how each call of a run of lines is served: by a graph that it has, by a new one, or as the lines are.

The first call of a kind runs the lines as they are, which compiles their kernels and has nothing to undo. The second
captures them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import torch

from thunder_cudagraphs import device, private
from thunder_cudagraphs.copying import ALIGNMENT
from thunder_cudagraphs.graph import Graph, Run
from thunder_cudagraphs.pools import StreamPools, pools_of
from thunder_cudagraphs.waits import run_noting_waits

MAX_GRAPHS = 128  # of one run; a block that is jitted once may serve every layer of a model
MAX_KINDS = 256  # that are remembered without a graph
MAX_FAILURES = 3  # another thread can make a sound capture fail
LARGE = 1 << 20  # bytes; copying less costs less than capturing again when it moves

_thread = threading.local()


@attrs.define
class _Kind:
    """Calls that need the same kernels at the same lasting addresses."""

    unmoved: dict[int, int]  # the addresses of the large arguments that have been the same in every call
    warm_threads: set[object] = attrs.Factory(set)  # libraries make a handle for each thread, which no capture can
    graphs: list[Graph] = attrs.Factory(list)


class Replayer:
    """Runs a run of lines through graphs.

    If they cannot be captured, `report` is told why, and they run as they are.
    """

    def __init__(self, run: Run, source: str, report: Callable[[Exception], None]) -> None:
        self.source = source
        self.captures = 0
        self.replays = 0
        self._run = run
        self._report = report
        self._lasting = sorted(run.lasting | run.aliased)
        self._kinds: dict[Hashable, _Kind] = {}
        self._failures = 0
        self._is_capturable = True
        self._is_watched = False

    def __call__(self, *args: Any) -> Any:
        stream = device.current_stream(self._run.device) if self._is_capturable else None
        if stream is None:
            return self._run.function(*args)
        # Hooks show saved tensors to the caller, who may use them on another stream.
        keeps_outputs = bool(self._run.hidden) and not private.has_saved_tensor_hooks()
        key = self._key(args, stream, keeps_outputs)
        pools = pools_of(self._run.device, stream)
        with pools.lock, torch.no_grad():
            kind = self._kinds.get(key) or self._new_kind(key, args)
            graph = next((graph for graph in kind.graphs if graph.takes(args) and graph.can_replay()), None)
            if graph is None and _this_thread() in kind.warm_threads:
                graph = self._capture(kind, args, pools, keeps_outputs)
            if graph is not None:
                self.replays += 1
                return graph(args)
        result = self._run.function(*args) if self._is_watched else self._run_watched(args)
        kind.warm_threads.add(_this_thread())
        return result

    def _key(self, args: Sequence[Any], stream: Hashable, keeps_outputs: bool) -> Hashable:
        """The kind of a call. Numbers go by their text, since 1 == 1.0 and 0.0 == -0.0."""
        layouts = [(args[i].shape, args[i].stride(), args[i].data_ptr() % ALIGNMENT) for i in self._run.tensors]
        numbers = [repr(args[i]) for i in self._run.numbers]
        addresses = [args[i].data_ptr() for i in self._lasting]
        return stream, keeps_outputs, private.kernel_settings(), *layouts, *numbers, *addresses

    def _new_kind(self, key: Hashable, args: Sequence[Any]) -> _Kind:
        if len(self._kinds) >= MAX_KINDS + self.captures:
            self._forget_kinds()
        unmoved = {i: args[i].data_ptr() for i in self._run.tensors if args[i].nbytes >= LARGE}
        return self._kinds.setdefault(key, _Kind(unmoved))

    def _forget_kinds(self) -> None:
        """Drop the kinds that have no graph.

        If none has one, copy the lasting arguments from now on: they may be what changes.
        """
        self._kinds = {key: kind for key, kind in list(self._kinds.items()) if kind.graphs}
        if not self._kinds:
            self._lasting = sorted(self._run.aliased)

    def _run_watched(self, args: Sequence[Any]) -> Any:
        result, waiting = run_noting_waits(lambda: self._run.function(*args))
        self._is_watched = True
        if waiting:
            self._give_up(RuntimeError(f"{waiting[0]} makes the host wait for the device"))
        return result

    def _capture(self, kind: _Kind, args: Sequence[Any], pools: StreamPools, keeps_outputs: bool) -> Graph | None:
        pool = pools.pool_for_capture() if self.captures < MAX_GRAPHS else None
        if pool is None:
            return None
        kind.unmoved = {i: address for i, address in kind.unmoved.items() if args[i].data_ptr() == address}
        static = pools.addresses_in_use()
        of_other_graphs = [i for i in self._run.tensors if args[i].untyped_storage().data_ptr() in static]
        # If each call comes while the last one's outputs are in use, more static outputs would block every replay.
        blocked = [
            graph for graph in kind.graphs if graph.outputs and graph.takes(args) and not graph.has_outputs_in_use()
        ]
        try:
            graph = Graph(
                self._run,
                args,
                {*self._lasting, *kind.unmoved, *of_other_graphs},
                pool,
                keeps_outputs and len(blocked) < 2,
            )
        except BaseException as error:
            pool.is_open = False
            if not isinstance(error, Exception):
                raise
            self._failures += 1
            if self._failures >= MAX_FAILURES:
                self._give_up(error)
            return None
        self.captures += 1
        kind.graphs.append(graph)
        return graph

    def _give_up(self, error: Exception) -> None:
        self._is_capturable = False
        self._kinds = {}
        self._report(error)


def _this_thread() -> object:
    """A token for this thread. Its id would not do, since that is given to another when it ends."""
    return vars(_thread).setdefault("token", object())
