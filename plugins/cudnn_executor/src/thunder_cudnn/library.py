"""Finds cuDNN's frontend. The calls that need a device are all here."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import threading
from typing import Any

import torch

_REMEDY = "pip install nvidia-cudnn-frontend==1.23.0"
_OLDEST_BACKEND = 90000


class _Handles(threading.local):
    """A handle must not be used by two threads at once, and backward runs on a thread of its own."""

    def __init__(self) -> None:
        self.by_device: dict[torch.device, Any] = {}


_handles = _Handles()


def cudnn() -> Any:
    """Import cuDNN's frontend."""
    return importlib.import_module("cudnn")


def backend_version() -> int:
    """The version of the cuDNN library, such as 91501."""
    return int(cudnn().backend_version())


@functools.cache
def why_unavailable() -> str | None:
    """Why cuDNN cannot run in this process, if it cannot."""
    if importlib.util.find_spec("cudnn") is None:
        return f"cuDNN's frontend is missing: {_REMEDY}"
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "there is no CUDA device: it needs an NVIDIA GPU, its driver and a CUDA build of PyTorch"
    try:
        version = backend_version()
    except Exception as error:
        return f"cuDNN does not load ({error}): {_REMEDY}"
    return f"it needs cuDNN 9, and found {version}: upgrade PyTorch" if version < _OLDEST_BACKEND else None


def handle_on_current_stream(device: torch.device) -> Any:
    """This thread's handle for a device, set to the current stream."""
    if device not in _handles.by_device:
        with torch.cuda.device(device):
            _handles.by_device[device] = cudnn().create_handle()
    handle = _handles.by_device[device]
    cudnn().set_stream(handle=handle, stream=torch.cuda.current_stream(device).cuda_stream)
    return handle


def plan(graph: Any, device: torch.device) -> int:
    """Choose and compile a kernel, and give the bytes of workspace that it needs."""
    with torch.cuda.device(device):
        graph.create_execution_plans([cudnn().heur_mode.A, cudnn().heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
        return int(graph.get_workspace_size())


def execute(graph: Any, data: dict[Any, torch.Tensor], workspace: torch.Tensor) -> None:
    """Execute a built graph on the current stream."""
    with torch.cuda.device(workspace.device):
        graph.execute(data, workspace, handle=handle_on_current_stream(workspace.device))
