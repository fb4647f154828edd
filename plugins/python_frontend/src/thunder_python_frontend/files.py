"""Tells the user's files from those of libraries."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

import thunder_torch_ops
from thunder_python_frontend import libraries

__all__ = ["is_library_file"]

_LIBRARY_FOLDERS = tuple(
    os.path.dirname(file) + os.sep for file in (torch.__file__, thunder_torch_ops.__file__, __file__)
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@functools.lru_cache(maxsize=4096)
def is_library_file(filename: str) -> bool:
    """Whether it is part of Python, PyTorch, the tracer or a stand-in, where the user would not look for a cause."""
    is_standard = filename.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in filename
    return is_standard or filename.startswith(_LIBRARY_FOLDERS + libraries.folders())


def is_installed_file(filename: str) -> bool:
    """Whether it belongs to a library or to any installed package."""
    return "-packages" in filename or is_library_file(filename)


def is_script_namespace(mapping: Any) -> bool:
    """Whether it is the globals of one of the user's own modules, which change as often as a loop variable does."""
    return "__builtins__" in mapping and not is_installed_file(str(mapping.get("__file__")))
