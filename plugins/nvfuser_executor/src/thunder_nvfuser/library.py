"""Finds nvFuser. Importing it needs no driver, so an import alone does not show that it can run."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import Any

import torch

__all__ = ["nvfuser_version"]

_MODULE = "nvfuser_direct"
_REMEDY = "on Python 3.12, pip install torch==2.10.0 nvfuser-cu128-torch210==0.2.36.dev20260301"


def nvfuser() -> Any:
    """Import nvFuser."""
    return importlib.import_module(_MODULE)


@functools.cache
def why_unavailable() -> str | None:
    """Why nvFuser cannot run in this process, if it cannot."""
    if importlib.util.find_spec(_MODULE) is None:
        return f"nvFuser is missing: {_REMEDY}"
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "there is no CUDA device: it needs an NVIDIA GPU, its driver and a CUDA build of PyTorch"
    try:
        nvfuser()
    except (ImportError, OSError) as error:
        return f"nvFuser does not load beside PyTorch {torch.__version__} ({error}): {_REMEDY}"
    return None


def nvfuser_version() -> str | None:
    """The version of the installed nvFuser, or `None` if there is none that loads."""
    try:
        return str(nvfuser().__version__)
    except (ImportError, OSError):
        return None
