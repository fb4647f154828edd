"""All that this package asks of CUDA."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

DEVICE_TYPE = "cuda"

_side_stream_lock = threading.RLock()  # a process can make only one capture at a time


def why_unavailable() -> str | None:
    if not torch.cuda.is_available():
        return "there is no CUDA device: it needs an NVIDIA GPU, its driver and a CUDA build of PyTorch"
    return None


def current_stream(device: torch.device) -> Hashable | None:
    """`None` while the caller is capturing a graph of its own."""
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device).cuda_stream


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def warm_up(function: Callable[[], Any], device: torch.device) -> tuple[Any, bool]:
    """Run the function on the stream that will capture it, where libraries then have their workspaces.

    It gives the result, and whether the host had to wait for the device, which a capture cannot do.
    """
    current, side = torch.cuda.current_stream(device), _side_stream(device)
    with _side_stream_lock:
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side), _noting_waits() as waits:
                result = function()
        finally:
            current.wait_stream(side)
    return result, bool(waits)


@contextlib.contextmanager
def _noting_waits() -> Iterator[list[warnings.WarningMessage]]:
    waits: list[warnings.WarningMessage] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode(max(mode, 1))
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for warning in caught:
        if "called a synchronizing CUDA operation" in str(warning.message):
            waits.append(warning)
        elif "Synchronization debug mode" not in str(warning.message):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def capture(function: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """What replays the function's kernels, and the tensors that each replay fills. Nothing runs yet."""
    graph = torch.cuda.CUDAGraph()
    # In the global mode, a data loader that pins memory on another thread would break the capture.
    capturing = torch.cuda.graph(graph, stream=_side_stream(device), capture_error_mode="thread_local")
    # The outer block restores the caller's stream even if ending the capture raises.
    with _side_stream_lock, torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream(device)), capturing:
        outputs = function()
    return graph.replay, outputs
