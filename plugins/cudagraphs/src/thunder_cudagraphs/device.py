"""All that this package asks of CUDA: captures that leave nothing behind, and a safe end for their graphs."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from thunder_cudagraphs import private

DEVICE_TYPE = "cuda"

_capturing = threading.Lock()  # a process can make only one capture at a time
_dropped: list[torch.cuda.CUDAGraph] = []  # to be destroyed when no capture is under way
_failed: list[torch.cuda.CUDAGraph] = []  # kept for ever, since PyTorch's allocators may still point to them


def why_unavailable() -> str | None:
    """Why no graph can be captured in this process, if none can."""
    if not torch.cuda.is_available():
        return "there is no CUDA device: it needs an NVIDIA GPU, its driver and a CUDA build of PyTorch"
    return None


def current_stream(device: torch.device) -> Hashable | None:
    """The device's current stream, or `None` while the caller is capturing a graph of its own."""
    return None if torch.cuda.is_current_stream_capturing() else private.raw_stream(device)


def new_pool() -> Any:
    """A name for memory that captures share. It is valid until the last of their graphs has gone."""
    return torch.cuda.graph_pool_handle()


class Recording:
    """Captured kernels. Their pool's memory stays reserved for as long as this lives."""

    def __init__(self, graph: torch.cuda.CUDAGraph) -> None:
        self._graph = graph
        weakref.finalize(self, _drop, graph).atexit = False

    def replay(self) -> None:
        """Launch the captured kernels on the current stream."""
        self._graph.replay()


def _drop(graph: torch.cuda.CUDAGraph) -> None:
    """Destroy a graph once no capture is under way, which that would invalidate.

    The collector may call this at any time.
    """
    _dropped.append(graph)
    if not torch.cuda.is_current_stream_capturing() and _capturing.acquire(blocking=False):
        try:
            _destroy_dropped()
        finally:
            _capturing.release()


def _destroy_dropped() -> None:
    while _dropped:
        _dropped.pop().reset()


def capture(function: Callable[[], Any], device: torch.device, pool: Any) -> tuple[Recording, Any]:
    """Record the function's kernels, and run none. All that it allocates comes from the pool.

    If it raises, PyTorch works as before, but the pool must take no further capture.
    """
    graph = torch.cuda.CUDAGraph()
    with _capturing, torch.cuda.device(device), _collector_paused(), _own_cublas_workspace():
        try:
            result = _record(graph, function, device, pool)
        except BaseException:
            _failed.append(graph)
            _leave_failed_capture(device, pool)
            raise
        _destroy_dropped()
    return Recording(graph), result


def _record(graph: torch.cuda.CUDAGraph, function: Callable[[], Any], device: torch.device, pool: Any) -> Any:
    is_inference = torch.is_inference_mode_enabled()
    is_grad_enabled = torch.is_grad_enabled()
    current = torch.cuda.current_stream(device)
    side = _side_stream(device)
    # In the global mode, a data loader that pins memory on another thread would break the capture.
    capturing = torch.cuda.graph(graph, pool=pool, stream=side, capture_error_mode="thread_local")
    try:
        with (
            torch.cuda.stream(current),  # restores the caller's stream even if ending the capture raises
            torch.inference_mode(False),  # beginning makes tensors for the generator, which later captures write to
            capturing,
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(is_grad_enabled),
        ):
            return function()
    finally:
        current.wait_stream(side)  # for the writes to those tensors


def _leave_failed_capture(device: torch.device, pool: Any) -> None:
    """Take PyTorch's allocator and generator out of a failed capture, in which they stay before 2.13."""
    with contextlib.suppress(RuntimeError):  # it has stopped already
        private.stop_allocating_to(pool, device)
    graph = torch.cuda.CUDAGraph()  # only the end of a capture brings the generator out
    _failed.append(graph)
    _record(graph, lambda: torch.zeros(1, device=device), device, new_pool())


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Have cuBLAS take its workspace from the pool, as a temporary of this graph alone.

    A workspace that PyTorch keeps for the stream would be shared by all graphs, and freed when any of them goes.
    """
    private.clear_cublas_workspaces()
    try:
        yield
    finally:
        private.clear_cublas_workspaces()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which could destroy someone else's graph during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
